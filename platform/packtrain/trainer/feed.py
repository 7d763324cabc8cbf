"""A replica's rows of each global batch, read ahead of the iteration that needs them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch

from packtrain.data.samples import Rows, Samples
from packtrain.layout.ranks import micro_batches
from packtrain.node.messages import Launch, RankSpec
from packtrain.trainer.mesh import Mesh
from packtrain_models.batch import TokenBatch


@dataclass(frozen=True)
class Work:
    batches: list[TokenBatch]
    tokens: int
    trained_tokens: int
    flops: int


def replica_micro_batches(launch: Launch, replica: int, global_size: int) -> list[range]:
    """Empty ones are left out, except from ZeRO-2 on, where every micro-batch is a collective of all replicas."""
    shares = micro_batches(global_size, launch.layout.dp, replica, launch.micro_size)
    return shares if launch.recipe.parallel.zero > 1 else [share for share in shares if share] or shares[:1]


class Feed:
    def __init__(self, launch: Launch, spec: RankSpec, mesh: Mesh) -> None:
        self._launch, self._mesh = launch, mesh
        self._samples = Samples(launch.data, spec.tokens_root)

    def training(self, consumed: int) -> Iterator[Work]:
        size = self._launch.recipe.batch.global_size
        return self._ahead(self._samples.train, (range(at, at + size) for at in range(consumed, 1 << 63, size)))

    def validation(self) -> Iterator[Work]:
        size, samples = self._launch.recipe.batch.global_size, range(self._launch.data.validation_samples)
        return self._ahead(self._samples.validation, (samples[at : at + size] for at in samples[::size]))

    def _ahead(self, read: Callable[[range], Rows], global_batches: Iterable[range]) -> Iterator[Work]:
        with self._mesh.helper_thread() as thread:
            current = None
            for samples in global_batches:
                following = thread.submit(self._work, read, samples)
                if current:
                    yield current.result()
                current = following
            if current:
                yield current.result()

    def _work(self, read: Callable[[range], Rows], samples: range) -> Work:
        launch = self._launch
        batches, lengths = [], []
        for share in replica_micro_batches(launch, self._mesh.data.index, len(samples)):
            rows = read(samples[share.start : share.stop])
            arrays = rows.input_ids, rows.labels, rows.position_ids
            input_ids, labels, position_ids = map(torch.from_numpy, arrays)
            batch = TokenBatch.from_rows(input_ids, labels, position_ids, launch.token_multiple)
            batches.append(batch.to(self._mesh.device))
            lengths += [document.length for row in rows.documents for document in row]
        trained = sum(len(batch.trained) for batch in batches)
        return Work(batches, sum(lengths), trained, launch.config.flops(lengths, trained))
