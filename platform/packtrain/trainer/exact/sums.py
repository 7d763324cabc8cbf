"""Sums that come out the same in any order: numbers are cut into whole digits, which add without rounding."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

DIGITS = 8
_BITS, _HIGHEST = 20, 40  # so the digits reach down to 2^-100, and fp64 adds 2^33 of them exactly


def digits_of(values: Tensor, summed: bool = False) -> Tensor:
    """Return the values' digits as [..., DIGITS] in fp64, or with `summed` the digits of their sum.

    A value that is not finite gives NaN.
    """
    rest = values.double() * 2.0**-_HIGHEST
    digits = []
    for _ in range(DIGITS):
        digit = rest.trunc()
        digits.append(digit.sum() if summed else digit)
        rest = rest.sub_(digit).mul_(2.0**_BITS)
    return torch.stack(digits, -1)


def values_of(digits: Sequence[float]) -> list[float]:
    """Turn summed digits back into numbers. Each number has `DIGITS` of them."""
    numbers = (digits[at : at + DIGITS] for at in range(0, len(digits), DIGITS))
    return [
        math.fsum(math.ldexp(digit, _HIGHEST - _BITS * place) for place, digit in enumerate(number))
        if all(map(math.isfinite, number))
        else math.nan
        for number in numbers
    ]
