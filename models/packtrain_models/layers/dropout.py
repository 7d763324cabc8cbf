"""LoRA's dropout, whose masks are computed from their place and are never stored.

Each token of a micro-batch has a key, which is a hash of the seed, the iteration and the token's place in the global
batch. That place is the token's prefix, as in a forest, so sequences that share a token also share its masks. Each
input column of each module has a key too. A value is kept if the product of the two keys, in 32 bits, lies above a
threshold. So the masks are the same at any layout, under recomputation and after a fault.
"""

from __future__ import annotations

import zlib
from dataclasses import replace

import torch
from torch import Tensor

from packtrain_models.batch import TokenBatch
from packtrain_models.layers.kernels import Kernel, Kernels

_ODD_CONSTANTS = -7046029254386353131, -4658895280553007687, -7723592293110705685  # SplitMix64's, as signed numbers


def _mixed(numbers: Tensor) -> Tensor:
    """Return a hash of each 64-bit number, in which every bit depends on all of its bits."""
    for constant in _ODD_CONSTANTS:
        numbers = (numbers + 1) * constant
        numbers = numbers ^ ((numbers >> 32) & 0xFFFFFFFF)
    return numbers


def _as_keys(numbers: Tensor) -> Tensor:
    return (_mixed(numbers) >> 32).int() | 1  # a product with an odd number loses no bit of the other factor


def with_dropout_keys(batch: TokenBatch, seed: int, iteration: int) -> TokenBatch:
    """Give a batch of whole documents its tokens' keys. Only a batch that has them is computed with dropout."""
    terms = _mixed(_mixed(batch.tokens) + batch.positions)
    running = terms.cumsum(0)
    of_the_prefixes = running - (running - terms)[torch.arange(len(terms)) - batch.positions]
    return replace(batch, dropout_keys=_as_keys(of_the_prefixes + _mixed(_mixed(torch.tensor(seed)) + iteration)))


def _dropped(x: Tensor, token_keys: Tensor, column_keys: Tensor, threshold: int) -> Tensor:
    return x * (token_keys[:, None] * column_keys >= threshold)


DROPPED = Kernel(_dropped, fixed=(2,))


class TokenKeys:
    """Holds the keys of the tokens that a rank is computing. Its linear layers share this object."""

    current: Tensor | None = None


class Dropout:
    """The dropout of these `columns` of one module's input."""

    def __init__(self, rate: float, module: str, columns: range, kernels: Kernels) -> None:
        self.factor = 1 / (1 - rate)  # that the kept values are multiplied by
        self._threshold = round(rate * 2**32) - 2**31
        self._first = zlib.crc32(module.encode()) * 2**31 + columns.start
        self._count = len(columns)
        self._kernels = kernels
        self._column_keys: Tensor | None = None

    def __call__(self, x: Tensor, token_keys: Tensor) -> Tensor:
        """Return `x`, which is [tokens, columns], with zeros for the dropped values. `factor` is left to the caller."""
        if self._column_keys is None:
            self._column_keys = _as_keys(torch.arange(self._first, self._first + self._count, device=x.device))
        return self._kernels.run(DROPPED, x, token_keys, self._column_keys, self._threshold)
