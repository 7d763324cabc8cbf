"""What a saved state consists of. A snapshot and a checkpoint differ only in where their shards lie."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from packtrain_models.boxes import Box, Slice
from packtrain_models.files.hf_folder import safetensors_header
from packtrain_models.parameters import ParameterTable, saved_tensors

WIDTH = 4  # bytes; every kind is saved in fp32
CHECKSUM_WIDTH = 8
_ANY_LAYER = ".layers.*."


class DamagedState(Exception):
    """A saved state is incomplete, or does not match its checksums."""


@dataclass(frozen=True)
class Progress:
    """The part of a run's training state that is not tensors."""

    iteration: int = 0
    consumed_samples: int = 0
    skipped_iterations: int = 0
    nan_iterations: int = 0
    loss_scale: float = 1.0  # used in fp16 only
    good_streak: int = 0  # iterations since the loss scale last changed
    skipped_in_a_row: int = 0  # for a gradient that was not finite
    recent: tuple[tuple[float, float], ...] = ()  # losses and gradient norms, which spikes are told by
    validation_loss: float | None = None  # if this iteration ended with a validation
    best_losses: tuple[float, ...] = ()  # the lowest values of `ranking` so far, on the same data
    accuracies: tuple[tuple[str, float | None], ...] = ()  # of that validation's tasks, as `best_by` names them
    best_by: str | None = None  # the recipe's `checkpoint.best_by` at the last validation
    scored_on: str | None = None  # a hash of what that validation ranked by; None before manifest version 6
    best_iteration: int = 0  # the first that had the lowest of `best_losses`
    validations_since_best: int = 0
    grid_exponent: int = 56  # an exact run sums its next gradients in units of 2 to the minus this
    agreed: int = 0  # in an exact run, the last iteration after which all replicas were found to compute alike

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Progress:
        recent = tuple(map(tuple, stored.get("recent", ())))
        best = tuple(stored.get("best_losses", ()))
        accuracies = tuple(map(tuple, stored.get("accuracies", ())))
        return replace(cls(**stored), recent=recent, best_losses=best, accuracies=accuracies)

    def is_out_of_patience(self, patience: int | None) -> bool:
        """Return whether `train.patience` ends the run here."""
        return patience is not None and self.validations_since_best >= patience

    def ranking(self, best_by: str | None) -> float | None:
        """Return the figure that ranks checkpoints, of which lower is better.

        It is the validation loss, or the share of a task's items that were answered wrongly.
        """
        if best_by is None:
            return self.validation_loss
        accuracy = dict(self.accuracies).get(best_by)
        return None if accuracy is None else 1 - accuracy


class Piece(NamedTuple):
    """A slice in a shard: from `offset` on lie its values of each kind in turn.

    The same slice of that tensor in the next layers may follow. So a shard's description does not grow with the depth.
    """

    name: str
    box: Box
    offset: int
    kinds: tuple[str, ...]  # the weights, then the optimiser's slots
    layers: int = 1
    checksums: tuple[int, ...] = ()  # one a kind, in a manifest before format 3

    @property
    def length(self) -> int:
        """The size in bytes of the slice's values of one kind."""
        return self.box.size * WIDTH

    def offset_of(self, kind: str) -> int:
        return self.offset + self.kinds.index(kind) * self.length

    def in_layer(self, step: int) -> Piece:
        """Return the piece for the single layer that lies `step` layers after this piece's first."""
        family, layer = family_of(self.name)
        name = family.replace(_ANY_LAYER, f".layers.{layer + step}.", 1)
        return self._replace(name=name, offset=self.offset + step * len(self.kinds) * self.length, layers=1)


@functools.lru_cache(1 << 14)
def family_of(name: str) -> tuple[str, int]:
    """Split a tensor's name into the name without its layer's number, and that number."""
    found = re.search(r"\.layers\.(0|[1-9][0-9]*)\.", name)
    return (name.replace(found[0], _ANY_LAYER, 1), int(found[1])) if found else (name, 0)


@dataclass(frozen=True)
class Shard:
    """One rank's part of a state, as a safetensors file. In a checkpoint it ends with each slice's checksums."""

    location: str  # a file's name, or a snapshot's key
    size: int
    pieces: tuple[Piece, ...]
    checksum: int | None = None  # of those checksums
    digest: int | None = None  # in an exact run, its term of the whole state's digest; 0 until it is written
    part_bytes: int | None = None  # where it is too large for one object, it is cut into files of this size

    @property
    def files(self) -> dict[str, int]:
        """The size of each of the shard's files, by name and in order."""
        return files_of_shard(self.location, self.size, self.part_bytes)

    def slices(self) -> list[Piece]:
        return [piece.in_layer(step) for piece in self.pieces for step in range(piece.layers)]

    @property
    def checksum_bytes(self) -> int:
        return CHECKSUM_WIDTH * sum(piece.layers * len(piece.kinds) for piece in self.pieces)


def files_of_shard(location: str, size: int, part_bytes: int | None) -> dict[str, int]:
    if not part_bytes:
        return {location: size}
    starts = enumerate(range(0, size, part_bytes))
    return {f"part-{number:03d}-{location}": min(part_bytes, size - start) for number, start in starts}


@dataclass(frozen=True)
class SavedState:
    progress: Progress
    shards: tuple[Shard, ...]
    folder: str | None  # the checkpoint's; None for a snapshot


def shard_header(slices: Sequence[Piece]) -> bytes:
    shapes: dict[str, tuple[int, ...]] = {
        f"{kind}/{each.name}[{each.box.top}:{each.box.bottom},{each.box.left}:{each.box.right}]": each.box.shape
        for each in slices
        for kind in each.kinds
    }
    return safetensors_header(shapes | {"checksums": (len(shapes),)}, "F32", {"checksums": "U64"})


def plan_shard(slices: Sequence[Slice], table: ParameterTable) -> Shard:
    """Work out where each of a rank's slices lies in its shard. `Shard.slices` gives their order."""
    saved = saved_tensors(table)
    alike: dict[tuple[str, Box], list[Piece]] = {}
    for name, box in slices:
        family, layer = family_of(name)
        pieces = alike.setdefault((family, box), [])
        if pieces and family_of(pieces[-1].name)[1] + pieces[-1].layers == layer:
            pieces[-1] = pieces[-1]._replace(layers=pieces[-1].layers + 1)
        else:
            pieces.append(Piece(name, box, 0, saved[name].kinds))
    unplaced = Shard("", 0, tuple(piece for pieces in alike.values() for piece in pieces))
    placed = []
    offset = len(shard_header(unplaced.slices()))
    for piece in unplaced.pieces:
        placed.append(piece._replace(offset=offset))
        offset += piece.layers * len(piece.kinds) * piece.length
    return Shard("", offset + unplaced.checksum_bytes, tuple(placed))


def state_bytes(table: ParameterTable) -> int:
    """Return the size of one snapshot or checkpoint, summed over all ranks."""
    return sum(WIDTH * math.prod(shape) * len(kinds) for shape, kinds in saved_tensors(table).values())
