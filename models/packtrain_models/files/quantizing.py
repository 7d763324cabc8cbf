"""Another source's weights, with the four-bit matrices quantised as they are read, a piece at a time."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from packtrain_models.config import ModelConfig
from packtrain_models.files.bitsandbytes_files import published_blocks
from packtrain_models.files.stored import Readable
from packtrain_models.four_bit import BLOCK, CODE_BYTES, SCALE_BYTES, Blocks
from packtrain_models.layers.four_bit import quantized, widened_blocks
from packtrain_models.sharding import Box

if TYPE_CHECKING:
    from packtrain_models.files.weights import WeightSource

PIECE = 1 << 16  # blocks
# Given a piece's name and the way to make its bytes, it returns those, perhaps from an earlier time.
Remember = Callable[[str, Callable[[], bytes]], bytes]


class Quantizing:
    """`stored` has the tensors of the source's folder. Those that are in NF4 already keep their codes and scales."""

    def __init__(
        self,
        config: ModelConfig,
        source: WeightSource,
        stored: Mapping[str, Readable],
        device: torch.device | str = "cpu",
        remember: Remember = lambda _, make: make(),
    ) -> None:
        self._table = config.parameters
        self._source = source
        self._stored = stored
        self._device = device
        self._remember = remember
        self._piece = functools.lru_cache(maxsize=2)(self._read_piece)

    def read(self, name: str, box: Box, out: Tensor) -> None:
        """The widened values."""
        if not self._table[name].quantized:
            return self._source.read(name, box, out)
        width = self._table[name].shape[-1]
        start = box.top * width
        numbers = np.arange(start // BLOCK, -(-box.bottom * width // BLOCK))
        codes, scales = map(torch.from_numpy, self._blocks(name, numbers))
        values = widened_blocks(codes, scales.view(torch.float32)[:, 0], torch.float32).flatten()[start % BLOCK :]
        out.copy_(values[: box.shape[0] * width].view(-1, width)[:, box.left : box.right])

    def read_packed(self, blocks: Blocks, start: int, out: Tensor) -> None:
        """The bytes of a rank's parameter from `start` on. `out` may reach past their end."""
        of_the_parameter = functools.cache(functools.partial(self._of_a_parameter, blocks))
        for part, (offset, size) in enumerate(((0, CODE_BYTES), (blocks.count * CODE_BYTES, SCALE_BYTES))):
            first = max(start - offset, 0)
            last = min(start + len(out) - offset, blocks.count * size)
            if first < last:
                found = of_the_parameter(first // size, -(-last // size))[part].reshape(-1)[first % size :]
                out[offset + first - start : offset + last - start].copy_(torch.from_numpy(found[: last - first]))

    def _of_a_parameter(self, blocks: Blocks, first: int, last: int) -> tuple[np.ndarray, ...]:
        found = []
        for runs in blocks.runs:
            if len(numbers := runs.numbers(max(first, 0), min(last, runs.blocks))):
                found.append(self._blocks(runs.name, numbers))
            first -= runs.blocks
            last -= runs.blocks
        return tuple(np.concatenate(each) for each in zip(*found, strict=True))

    def _blocks(self, name: str, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The bytes of these blocks' codes, and those of their scales."""
        numbers = numbers.clip(max=(self._table[name].size - 1) // BLOCK)
        pieces, within = np.divmod(numbers, PIECE)
        found = np.empty((len(numbers), CODE_BYTES + SCALE_BYTES), np.uint8)
        edges = [0, *np.flatnonzero(np.diff(pieces)) + 1, len(pieces)]
        for start, stop in itertools.pairwise(edges):
            found[start:stop] = self._piece(name, int(pieces[start]))[within[start:stop]]
        return found[:, :CODE_BYTES].copy(), found[:, CODE_BYTES:].copy()

    def _read_piece(self, name: str, number: int) -> np.ndarray:
        """[blocks, 36]: each block's codes and its scale."""
        start = number * PIECE * BLOCK
        stop = min(start + PIECE * BLOCK, self._table[name].size)
        published = published_blocks(self._stored[name], start, stop) if name in self._stored else None
        if published:
            content = _as_bytes(*published)
        else:
            content = self._remember(f"{name}-{number}", lambda: _as_bytes(*self._quantized(name, start, stop)))
        return np.frombuffer(content, np.uint8).reshape(-1, CODE_BYTES + SCALE_BYTES)

    def _quantized(self, name: str, start: int, stop: int) -> tuple[Tensor, Tensor]:
        width = self._table[name].shape[-1]
        rows = Box(start // width, math.ceil(stop / width), 0, width)
        values = torch.empty(rows.shape, dtype=torch.float32, device=self._device)
        self._source.read(name, rows, values)
        return quantized(values.flatten()[start % width :][: stop - start])


def _as_bytes(codes: Tensor, scales: Tensor) -> bytes:
    return torch.cat((codes, scales.contiguous()[:, None].view(torch.uint8)), 1).cpu().numpy().tobytes()
