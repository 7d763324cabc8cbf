"""The squared norm of fixed-point gradients, with the same bits however the values are divided among the ranks.

Each value's square is rounded by itself and cut into whole digits, and whole numbers add up alike in any grouping.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

VALUE_BITS = 62  # the values are below two to this power
_KEPT_BITS = 92  # of each square, counted down from the largest that is possible
_LIMB_BITS = 21  # a sum is sent as three such parts in fp64, which can add up 2^32 of them without rounding
_LIMBS = 3


class SquaredNorm:
    """Adds up the squares of fp32 values, which come in chunks of at most `chunk_size`."""

    def __init__(self, chunk_size: int, device: torch.device) -> None:
        self._digit_bits = 62 - (chunk_size - 1).bit_length()  # so that a chunk's digits add up within 64 bits
        self._digit_bits -= self._digit_bits % 2
        self._places = -(-_KEPT_BITS // self._digit_bits)
        self._device = device
        self._sums: list[Tensor] = []  # of each chunk's digits, from the highest place to the lowest
        self.size = self._places * _LIMBS

    def add(self, values: Tensor) -> None:
        rest = torch.mul(values, 2.0 ** (self._digit_bits // 2 - VALUE_BITS)).square_()
        for place in range(self._places):
            if place:
                rest.frac_().mul_(2.0**self._digit_bits)
            self._sums.append(rest.long().sum())

    def take_terms(self) -> Tensor:
        """Return `size` numbers in fp64 that can be summed over the ranks, and start afresh."""
        nothing = torch.zeros(self._places, dtype=torch.int64, device=self._device)
        sums = torch.stack([*self._sums, *nothing]).view(-1, self._places)
        self._sums.clear()
        limbs = [(sums >> (_LIMB_BITS * limb)) % (1 << _LIMB_BITS) for limb in range(_LIMBS)]
        return torch.stack(limbs, -1).sum(0).flatten().double()

    def value_of(self, terms: Sequence[float]) -> float:
        """Return the sum of the squares, from all ranks' summed terms."""
        total = 0
        for start in range(0, self.size, _LIMBS):
            limbs = enumerate(terms[start : start + _LIMBS])
            total = (total << self._digit_bits) + sum(int(limb) << (_LIMB_BITS * number) for number, limb in limbs)
        return math.ldexp(total, 2 * VALUE_BITS - self._places * self._digit_bits)
