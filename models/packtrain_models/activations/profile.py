"""What one block's forward and backward pass need in memory. Imports no torch."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from packtrain_models.sharding import ParameterKind


class Bytes(NamedTuple):
    """An amount of memory, of which one part grows with the tokens of a micro-batch."""

    per_token: float = 0
    fixed: float = 0  # such as a dequantised matrix

    def __add__(self, other: Bytes) -> Bytes:  # type: ignore[override]
        return Bytes(self.per_token + other.per_token, self.fixed + other.fixed)

    def __sub__(self, other: Bytes) -> Bytes:
        return Bytes(self.per_token - other.per_token, self.fixed - other.fixed)

    def at(self, tokens: float) -> float:
        return tokens * self.per_token + self.fixed


Peaks = Sequence[Bytes]  # the amounts of which any may be the largest, depending on the number of tokens


def peaks_of(amounts: Iterable[Bytes]) -> list[Bytes]:
    """Leave out each amount that another one reaches in both of its parts."""
    peaks: list[Bytes] = []
    for amount in sorted(set(amounts), reverse=True):
        if not peaks or amount.fixed > peaks[-1].fixed:
            peaks.append(amount)
    return peaks


class TrainedParameter(NamedTuple):
    kind: ParameterKind
    size: int


class BackwardStep(NamedTuple):
    """A stretch of a block's backward pass. Its parameters go by their index in `BlockProfile.parameters`."""

    begun: Sequence[int]  # the parameters whose gradients it is the first to write to
    peaks: Peaks
    left: Bytes  # what exists at its end
    completed: Sequence[int]  # the parameters whose gradients are complete by then


class BlockProfile(NamedTuple):
    """Each amount includes the block's input and its output's gradient, but nothing that the other blocks keep."""

    parameters: Sequence[TrainedParameter]  # in the order in which the engine puts them into buckets
    kept: float  # bytes for each token, from the forward pass until the backward pass
    forward: Peaks
    backward: Sequence[BackwardStep]  # none for a block that no gradient reaches
    deferred: float = 0  # bytes for each token, of the factors of its weights' gradients while a pipeline defers those


class ModelProfile(NamedTuple):
    blocks: Sequence[BlockProfile]
    shared: Bytes  # what all blocks of a micro-batch share, such as the rotary angles
    after_the_blocks: float = 0  # bytes for each token that a Transformers model's own final norm keeps
