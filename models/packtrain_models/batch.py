"""A micro-batch as the model sees it: one flat run of tokens, cut into documents."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from packtrain_models.config import IGNORE

if TYPE_CHECKING:
    from packtrain_models.context.routes import Routes
    from packtrain_models.layers.context_attention import KeyStore
    from packtrain_models.layers.routers import Routing

# In the place of a token's sample.
PADDING = -1
REPEATED = -2  # it is computed, but another token counts for it


class Side(NamedTuple):
    """One of a preference pair's two documents."""

    tokens: Tensor
    labels: Tensor
    source: int
    sample: int = 0  # its row among the micro-batch's


class Pairs(NamedTuple):
    """Preference pairs. Only attention sees each document whole; all else has a shared beginning once."""

    bounds: Tensor  # [2 x pairs + 1], of each answer's tokens among `trained`
    sources: Tensor  # [pairs], numbered as for the tokens
    reference: Tensor  # [pairs, 2], the answers' scores under the initial model, or NaN
    spread: Tensor  # for each token of the whole documents, its place in the batch's `tokens`
    own: Tensor  # for each of the batch's `tokens`, its place in the whole documents


class Tile(NamedTuple):
    """Where one lies in a rank's share of a micro-batch."""

    routes: Routes
    number: int
    tokens: slice
    trained: slice
    keys: slice  # among the rank's tokens without the tiles' padding


class Whole(NamedTuple):
    batch: TokenBatch
    places: Tensor  # of each token of the share among the batch's, or one past them for a token that it lacks
    trained_places: Tensor  # likewise among its trained tokens


class Share(NamedTuple):
    tiles: tuple[Tile, ...]
    whole: Whole | None


def to_device(values: Tensor, device: torch.device) -> Tensor:
    """A copy from memory that is not pinned would make the host wait for the device."""
    return values if device.type == "cpu" else values.pin_memory().to(device, non_blocking=True)


@dataclass(frozen=True)
class TokenBatch:
    """Where it is a rank's share of a micro-batch, or a tile of that, `bounds` and `lengths` are still the whole's."""

    tokens: Tensor  # [tokens]
    positions: Tensor  # [tokens], 0 at each document's start
    trained: Tensor  # [trained], the indices of the tokens that have a target
    targets: Tensor  # [trained]
    sources: Tensor  # [trained], the number of each one's source among those that have a name, else -1
    bounds: Tensor  # [documents + 1], int32
    lengths: tuple[int, ...]  # the same, on the host, so that no step waits for the device
    samples: Tensor  # [tokens], each one's row among the micro-batch's
    sample_count: int
    pairs: Pairs | None = None
    routing: Routing | None = None  # of the pass in hand through a model with experts
    share: Share | None = None
    of_documents: Tensor | None = None  # [tokens], in a share or a tile: the length of each one's document
    tile: Tile | None = None
    key_store: KeyStore | None = None  # of the layer in hand, where there are several tiles
    fields: Mapping[str, Tensor] = field(default_factory=dict)  # by name, [trained] or [trained, any]

    @classmethod
    def from_rows(
        cls,
        input_ids: Tensor,
        labels: Tensor,
        position_ids: Tensor,
        multiple: int = 1,
        sources: Sequence[int] = (),
        filled: Sequence[int] = (),
    ) -> TokenBatch:
        """Flatten host rows, padded with untrained tokens to a multiple of `multiple`. No rows is allowed.

        `filled` has the tokens of each row that come before its padding, if there is any.
        """
        count = input_ids.numel()
        padding = -count % multiple if count else multiple
        positions = torch.cat((position_ids.flatten(), torch.arange(padding)))
        bounds = F.pad((positions == 0).nonzero()[:, 0], (0, 1), value=count + padding)
        trained = (labels.flatten() != IGNORE).nonzero()[:, 0]
        tokens = F.pad(input_ids.flatten(), (0, padding))
        of_rows = torch.tensor(sources or [-1] * len(labels), dtype=torch.int64)
        rows, length = labels.shape
        is_real = torch.arange(length) < torch.tensor(filled or [length] * rows)[:, None]
        samples = torch.arange(rows)[:, None].where(is_real, PADDING)
        return cls(
            tokens=tokens,
            positions=positions,
            trained=trained,
            targets=labels.flatten()[trained],
            sources=of_rows[trained // max(labels.shape[1], 1)],
            bounds=bounds.int(),
            lengths=tuple(bounds.diff().tolist()),
            samples=F.pad(samples.flatten(), (0, padding), value=PADDING),
            sample_count=rows,
        )

    @classmethod
    def from_pairs(
        cls, sides: Sequence[Side], multiple: int = 1, reference: Tensor | None = None, short_length: int = 0
    ) -> TokenBatch:
        """From each pair's chosen and then its rejected document. The beginning that they share is computed once,
        unless only one of the two is longer than `short_length`, past which the model treats a document otherwise."""
        shared = [0] * len(sides)
        for number in range(1, len(sides), 2):
            chosen, rejected = sides[number - 1 : number + 1]
            if (len(chosen.tokens) > short_length) != (len(rejected.tokens) > short_length):
                continue
            common = min(len(chosen.tokens), len(rejected.tokens))
            own = (chosen.tokens[:common] != rejected.tokens[:common]) | (rejected.labels[:common] != IGNORE)
            shared[number] = int(F.pad(own, (0, 1), value=True).nonzero()[0])
        count = sum(len(side.tokens) for side in sides) - sum(shared)
        if padding := (-count % multiple if count else multiple):
            zeros = torch.zeros(padding, dtype=torch.int64)
            documents = [*sides, Side(zeros, zeros + IGNORE, source=-1, sample=PADDING)]
            shared = [*shared, 0]
        else:
            documents = list(sides)
        lengths = torch.tensor([len(each.tokens) for each in documents])
        bounds = F.pad(lengths.cumsum(0), (1, 0))
        document = torch.arange(len(documents)).repeat_interleave(lengths)
        positions = torch.arange(len(document)) - bounds[document]
        is_own = positions >= torch.tensor(shared)[document]
        own = is_own.nonzero()[:, 0]
        place = is_own.cumsum(0) - 1
        labels = torch.cat([each.labels for each in documents])[own]
        trained = (labels != IGNORE).nonzero()[:, 0]
        sources = torch.tensor([each.source for each in documents])
        pairs = Pairs(
            bounds=torch.searchsorted(own[trained], bounds[: len(sides) + 1]),
            sources=sources[: len(sides) : 2].clone(),
            reference=torch.full((len(sides) // 2, 2), torch.nan) if reference is None else reference,
            spread=place[torch.arange(len(document)).where(is_own, bounds[(document - 1).clamp(0)] + positions)],
            own=own,
        )
        return cls(
            tokens=torch.cat([each.tokens for each in documents])[own],
            positions=positions[own],
            trained=trained,
            targets=labels[trained],
            sources=sources[document[own[trained]]],
            bounds=bounds.int(),
            lengths=tuple(lengths.tolist()),
            samples=torch.tensor([each.sample for each in documents])[document[own]],
            sample_count=max(each.sample for each in documents) + 1,
            pairs=pairs,
        )

    def document_lengths(self) -> Tensor:
        """[tokens], the length of each one's document."""
        if self.of_documents is not None:
            return self.of_documents
        lengths = self.bounds.diff().long()
        spread = lengths.repeat_interleave(lengths, output_size=sum(self.lengths))
        return spread[self.pairs.own] if self.pairs else spread

    def without_sharing(self) -> TokenBatch:
        """With each of a pair's documents whole."""
        if (pairs := self.pairs) is None:
            return self
        return replace(
            self,
            tokens=self.tokens[pairs.spread],
            positions=self.positions[pairs.spread],
            trained=pairs.own[self.trained],
            samples=torch.full_like(pairs.spread, REPEATED).index_copy_(0, pairs.own, self.samples),
            pairs=None,
        )

    @property
    def tiles(self) -> Sequence[TokenBatch]:
        """What the layers compute on. A micro-batch that is not shared is its own one tile."""
        return self._tiles if self.share else [self]

    @functools.cached_property
    def _tiles(self) -> list[TokenBatch]:
        assert self.share is not None and self.of_documents is not None
        return [
            replace(
                self,
                tokens=self.tokens[tile.tokens],
                positions=self.positions[tile.tokens],
                trained=self.trained[tile.trained] - tile.tokens.start,
                targets=self.targets[tile.trained],
                sources=self.sources[tile.trained],
                fields={name: values[tile.trained] for name, values in self.fields.items()},
                samples=self.samples[tile.tokens],
                of_documents=self.of_documents[tile.tokens],
                routing=self.routing and self.routing.of_tile(tile.tokens, is_last=tile is self.share.tiles[-1]),
                share=None,
                tile=tile,
            )
            for tile in self.share.tiles
        ]

    def map(self, change: Callable[[Tensor], Tensor]) -> TokenBatch:
        changed: dict[str, Any] = {
            name: change(value) for name, value in vars(self).items() if isinstance(value, Tensor)
        }
        changed["fields"] = {name: change(values) for name, values in self.fields.items()}
        changed["pairs"] = self.pairs and Pairs(*map(change, self.pairs))
        if self.share and (whole := self.share.whole):
            whole = Whole(whole.batch.map(change), change(whole.places), change(whole.trained_places))
            changed["share"] = self.share._replace(whole=whole)
        return replace(self, **changed)

    def to(self, device: torch.device) -> TokenBatch:
        return self if device.type == "cpu" else self.map(lambda x: to_device(x, device))
