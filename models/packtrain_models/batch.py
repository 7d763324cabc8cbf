"""A micro-batch as the model sees it: one flat run of tokens, cut into documents."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from packtrain_models.config import IGNORE


@dataclass(frozen=True)
class TokenBatch:
    tokens: Tensor  # [tokens]
    positions: Tensor  # [tokens], 0 at each document's start
    trained: Tensor  # [trained], the indices of the tokens that have a target
    targets: Tensor  # [trained]
    sources: Tensor  # [trained], the number of each one's source among those that have a name, else -1
    bounds: Tensor  # [documents + 1], int32
    lengths: tuple[int, ...]  # the same, on the host, so that no step waits for the device

    @classmethod
    def from_rows(
        cls, input_ids: Tensor, labels: Tensor, position_ids: Tensor, multiple: int = 1, sources: Sequence[int] = ()
    ) -> TokenBatch:
        """Flatten host rows, padded with untrained tokens to a multiple of `multiple`. No rows is allowed."""
        count = input_ids.numel()
        padding = -count % multiple if count else multiple
        positions = torch.cat((position_ids.flatten(), torch.arange(padding)))
        bounds = F.pad((positions == 0).nonzero()[:, 0], (0, 1), value=count + padding)
        trained = (labels.flatten() != IGNORE).nonzero()[:, 0]
        tokens = F.pad(input_ids.flatten(), (0, padding))
        of_rows = torch.tensor(sources or [-1] * len(labels), dtype=torch.int64)
        return cls(
            tokens=tokens,
            positions=positions,
            trained=trained,
            targets=labels.flatten()[trained],
            sources=of_rows[trained // max(labels.shape[1], 1)],
            bounds=bounds.int(),
            lengths=tuple(bounds.diff().tolist()),
        )

    def map(self, change: Callable[[Tensor], Tensor]) -> TokenBatch:
        changed = {name: change(value) for name, value in vars(self).items() if isinstance(value, Tensor)}
        return replace(self, lengths=self.lengths, **changed)

    def to(self, device: torch.device) -> TokenBatch:
        return self if device.type == "cpu" else self.map(lambda x: x.pin_memory().to(device, non_blocking=True))
