"""What a saved state consists of. A snapshot and a checkpoint differ only in where their shards lie."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from packtrain_models.hf_folder import safetensors_header
from packtrain_models.parameters import ParameterTable
from packtrain_models.sharding import Box, Slice

WIDTH = 4  # bytes; every kind is saved in fp32


class DamagedState(Exception):
    """A saved state is incomplete, or does not match its checksums."""


@dataclass(frozen=True)
class Progress:
    """The state that is not tensors."""

    iteration: int = 0
    consumed_samples: int = 0
    skipped_iterations: int = 0
    nan_iterations: int = 0
    loss_scale: float = 1.0  # used in fp16 only
    good_streak: int = 0  # iterations since the loss scale last changed
    skipped_in_a_row: int = 0  # for a gradient that was not finite
    recent: tuple[tuple[float, float], ...] = ()  # losses and gradient norms, which spikes are told by
    validation_loss: float | None = None  # if this iteration ended with a validation
    best_losses: tuple[float, ...] = ()  # the lowest validation losses so far

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Progress:
        recent, best = tuple(map(tuple, stored.get("recent", ()))), tuple(stored.get("best_losses", ()))
        return replace(cls(**stored), recent=recent, best_losses=best)


class Piece(NamedTuple):
    """A slice in a shard: from `offset` on lie its values of each kind in turn."""

    name: str
    box: Box
    offset: int
    kinds: tuple[str, ...]  # the weights, then the optimiser's slots
    checksums: tuple[int, ...] = ()  # one a kind; none in a snapshot

    @property
    def length(self) -> int:
        """Of one kind, in bytes."""
        return self.box.size * WIDTH

    def offset_of(self, kind: str) -> int:
        return self.offset + self.kinds.index(kind) * self.length


@dataclass(frozen=True)
class Shard:
    """One rank's part of a state, as a safetensors file."""

    location: str  # a file's name, or a snapshot's key
    size: int
    pieces: tuple[Piece, ...]


@dataclass(frozen=True)
class SavedState:
    progress: Progress
    shards: tuple[Shard, ...]
    folder: str | None  # the checkpoint's; None for a snapshot


def shard_header(pieces: Sequence[Piece]) -> bytes:
    shapes: dict[str, tuple[int, ...]] = {
        f"{kind}/{each.name}[{each.box.top}:{each.box.bottom},{each.box.left}:{each.box.right}]": each.box.shape
        for each in pieces
        for kind in each.kinds
    }
    return safetensors_header(shapes, "F32")


def plan_shard(slices: Sequence[Slice], table: ParameterTable) -> Shard:
    pieces = [Piece(name, box, 0, table[name].kinds) for name, box in slices]
    offset = len(shard_header(pieces))
    for number, piece in enumerate(pieces):
        pieces[number] = piece._replace(offset=offset)
        offset += len(piece.kinds) * piece.length
    return Shard("", offset, tuple(pieces))


def state_bytes(table: ParameterTable) -> int:
    """Of one snapshot or checkpoint, over all ranks."""
    return sum(WIDTH * spec.size * len(spec.kinds) for spec in table.values())
