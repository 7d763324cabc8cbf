"""A micro-batch as the model sees it: one flat run of tokens, cut into documents.

`batch_builder.py` makes one, `batch_forest.py` merges the prefixes that its documents share, and `batch_shares.py` cuts
it for context parallelism and into tiles. A batch never changes. What a forward pass accumulates is in
`layers/passes.py`.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from packtrain_models.context.routes import Routes
from packtrain_models.devices.backend import to_device
from packtrain_models.devices.segments import Segments

PADDING = -1  # takes the place of a token's sample
IN_AN_ANSWER = "in an answer"  # where a pair's prompt is trained too, the field that is false for its tokens


class PreferencePairs(NamedTuple):
    """How a batch's documents form pairs."""

    bounds: Tensor  # [2 x pairs + 1], where each answer's tokens begin among `trained`
    sources: Tensor  # [pairs], numbered as for the tokens
    reference: Tensor  # [pairs, 2], the answers' scores under the initial model, or NaN
    last_tokens: Tensor  # [2 x pairs], the index of each side's last token


class SharedPrefixes(NamedTuple):
    """What a batch has in addition if it is a forest. `packtrain_models/forest.py` explains the terms."""

    lengths: tuple[int, ...]  # for each document that shares a prefix, the tokens that it does not compute itself
    depths: tuple[int, ...]  # for each branch, the tokens of its document that come before it
    paths: Tensor  # for each branch in turn, the indices of its whole document's tokens. Empty in a rank's share.
    path_bounds: Tensor  # [branches + 1], where each branch's path begins, in int32
    uses: Tensor  # [2, the documents' tokens]: the index of the token that stands for each, and its sample


class LookAhead(NamedTuple):
    """The tokens that see later tokens of their image. `layers/look_ahead.py` explains the order."""

    queries: Tensor  # the indices of each run's tokens but the last, from the back to the front
    runs: Segments

    def map(self, change: Callable[[Tensor], Tensor]) -> LookAhead:
        bounds = change(self.runs.query_bounds)
        return LookAhead(change(self.queries), self.runs._replace(query_bounds=bounds, key_bounds=bounds))


class BatchImages(NamedTuple):
    """What a batch has in addition if its model has a vision tower. It may hold no image at all."""

    pixels: tuple[Mapping[str, Tensor], ...]  # of each distinct image. They stay on the host until the tower's turn.
    counts: tuple[int, ...]  # the tokens of each
    rows: Tensor  # [tokens], each one's row among the features of all images, or -1 for text
    positions: Tensor | None  # [tokens, 3], where the model counts positions in time, height and width
    look_ahead: LookAhead | None

    def map(self, change: Callable[[Tensor], Tensor]) -> BatchImages:
        positions = None if self.positions is None else change(self.positions)
        look_ahead = self.look_ahead and self.look_ahead.map(change)
        return self._replace(rows=change(self.rows), positions=positions, look_ahead=look_ahead)


class Tile(NamedTuple):
    """Where one tile lies in a rank's share of a micro-batch."""

    routes: Routes
    number: int
    tokens: slice
    trained: slice
    keys: slice  # among the rank's tokens without the tiles' padding
    uses: slice  # among `SharedPrefixes.uses`


class WholeBatch(NamedTuple):
    """The micro-batch that a share was cut from, for an objective that reads all of it."""

    batch: TokenBatch
    token_indices: Tensor  # of the share's tokens in `batch`, or one past the last for a token that `batch` lacks
    trained_indices: Tensor  # the same among the trained tokens


class BatchShare(NamedTuple):
    """What a batch has in addition if it is one rank's share of a micro-batch, or one tile of such a share."""

    tiles: tuple[Tile, ...]
    document_lengths: Tensor  # [tokens], the length of each token's whole document
    whole: WholeBatch | None = None


@dataclass(frozen=True)
class TokenBatch:
    """A micro-batch as one flat run of tokens, with its documents' boundaries and its targets.

    In a forest, `bounds` and `lengths` describe the branches. `trained` then still has an entry for each trained token
    of each document, in the documents' order, so it may name a token several times. In a rank's share of a micro-batch,
    and in a tile, `bounds` and `lengths` still describe the whole micro-batch.
    """

    tokens: Tensor  # [tokens]
    positions: Tensor  # [tokens], 0 at each document's start
    samples: Tensor  # [tokens], the number of each token's sample within the micro-batch
    sample_count: int
    bounds: Tensor  # [documents + 1], where each document begins, in int32
    lengths: tuple[int, ...]  # of the documents, on the host, so that no step waits for the device
    trained: Tensor  # [trained], the indices of the tokens that have a target
    targets: Tensor  # [trained]
    sources: Tensor  # [trained], the number of each one's source among those that have a name, else -1
    sequence_bounds: Tensor  # [sequences + 1], where each document that has a trained token begins among `trained`
    fields: Mapping[str, Tensor] = field(default_factory=dict)  # by name, [trained] or [trained, any]
    pairs: PreferencePairs | None = None
    prefixes: SharedPrefixes | None = None
    dropout_keys: Tensor | None = None  # [tokens], if the batch is trained with LoRA's dropout
    share: BatchShare | None = None
    images: BatchImages | None = None  # a tile has those of its whole share

    @property
    def segments(self) -> Segments:
        """The documents as attention takes them, where each one's queries see its own keys."""
        if prefixes := self.prefixes:
            return Segments(self.lengths, self.whole_lengths, self.bounds, prefixes.path_bounds, prefixes.paths)
        return Segments(self.lengths, self.lengths, self.bounds, self.bounds)

    @functools.cached_property
    def whole_lengths(self) -> tuple[int, ...]:
        """The same as `lengths`, but with the prefix that comes before each branch of a forest."""
        return tuple(map(operator.add, self.lengths, self.prefixes.depths)) if self.prefixes else self.lengths

    def document_lengths(self) -> Tensor:
        """Return the length of each token's document. A shared token has that of the first document that uses it."""
        if self.share:
            return self.share.document_lengths
        whole = self.segments.key_bounds.diff().long()
        return whole.repeat_interleave(self.bounds.diff().long(), output_size=sum(self.lengths))

    @property
    def tiles(self) -> Sequence[TokenBatch]:
        """The batches that a layer computes one after the other. Most micro-batches are their own only tile."""
        return self._tiles if self.share else [self]

    @property
    def whole(self) -> TokenBatch:
        """The whole micro-batch, if this is a share that refers to it, and otherwise this batch itself."""
        return self.share.whole.batch if self.share and self.share.whole else self

    @property
    def tile(self) -> Tile | None:
        """Where this tile lies in the rank's share, or None if the micro-batch was not cut."""
        return self.share.tiles[0] if self.share else None

    @functools.cached_property
    def _tiles(self) -> list[TokenBatch]:
        assert self.share is not None
        return [
            replace(
                self,
                tokens=self.tokens[tile.tokens],
                positions=self.positions[tile.tokens],
                samples=self.samples[tile.tokens],
                trained=self.trained[tile.trained] - tile.tokens.start,
                targets=self.targets[tile.trained],
                sources=self.sources[tile.trained],
                fields={name: values[tile.trained] for name, values in self.fields.items()},
                prefixes=self._prefixes_of(tile),
                dropout_keys=None if self.dropout_keys is None else self.dropout_keys[tile.tokens],
                share=BatchShare((tile,), self.share.document_lengths[tile.tokens]),
            )
            for tile in self.share.tiles
        ]

    def _prefixes_of(self, tile: Tile) -> SharedPrefixes | None:
        if self.prefixes is None:
            return None
        tokens, samples = self.prefixes.uses[:, tile.uses]
        return self.prefixes._replace(uses=torch.stack((tokens - tile.tokens.start, samples)))

    def map(self, change: Callable[[Tensor], Tensor]) -> TokenBatch:
        """Return a batch in which `change` has been applied to every tensor."""
        changed: dict[str, Any] = {
            name: change(value) for name, value in vars(self).items() if isinstance(value, Tensor)
        }
        changed["fields"] = {name: change(values) for name, values in self.fields.items()}
        changed["pairs"] = self.pairs and PreferencePairs(*map(change, self.pairs))
        changed["images"] = self.images and self.images.map(change)
        if self.prefixes:
            changed["prefixes"] = SharedPrefixes(*self.prefixes[:2], *map(change, self.prefixes[2:]))
        if self.share:
            tiles, document_lengths, whole = self.share
            if whole:
                whole = WholeBatch(whole.batch.map(change), change(whole.token_indices), change(whole.trained_indices))
            changed["share"] = BatchShare(tiles, change(document_lengths), whole)
        return replace(self, **changed)

    def to(self, device: torch.device) -> TokenBatch:
        return self if device.type == "cpu" else self.map(lambda x: to_device(x, device))
