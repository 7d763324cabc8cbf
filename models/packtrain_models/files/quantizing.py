"""Quantising the matrices that the parameter table marks, a piece at a time, as they are read from another source."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Mapping

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from packtrain_models.blocks import Blocks
from packtrain_models.boxes import Box
from packtrain_models.config import ModelConfig
from packtrain_models.files.sources import WeightSource
from packtrain_models.quantization import SCALE_BYTES, Quantization
from packtrain_models.stored.bitsandbytes_files import published_blocks
from packtrain_models.stored.tensors import ReadableTensor

PIECE = 1 << 16  # the blocks that are quantised, and cached, together
# The cache is given a piece's name and a function that makes its bytes, and returns those bytes.
PieceCache = Callable[[str, Callable[[], bytes]], bytes]


class QuantizingWeights:
    """A `WeightSource` that quantises the matrices of another.

    `stored` has the tensors in the files of `source`. Any that are in the wanted format already keep their codes and
    scales.
    """

    def __init__(
        self,
        config: ModelConfig,
        source: WeightSource,
        stored: Mapping[str, ReadableTensor],
        device: torch.device | str = "cpu",
        remember: PieceCache = lambda _, make: make(),
    ) -> None:
        self._table = config.parameters
        self._source = source
        self._stored = stored
        self._device = device
        self._cache = remember
        self._piece = functools.lru_cache(maxsize=2)(self._read_piece)

    def read(self, name: str, box: Box, out: Tensor) -> None:
        """Fill `out` with the values that the model computes with, which are dequantised again."""
        if not (quantization := self._table[name].quantization):
            return self._source.read(name, box, out)
        width = self._table[name].shape[-1]
        first_block, offset = divmod(box.top * width, quantization.block_size)
        numbers = np.arange(first_block, -(-box.bottom * width // quantization.block_size))
        codes, scales = map(torch.from_numpy, self._blocks_of_tensor(name, quantization, numbers))
        values = quantization.dequantize(codes, scales.view(torch.float32)[:, 0], torch.float32).flatten()[offset:]
        out.copy_(values[: box.shape[0] * width].view(-1, width)[:, box.left : box.right])

    def read_packed(self, blocks: Blocks, start: int, out: Tensor) -> None:
        """Fill `out` with the bytes of a rank's quantised parameter from `start` on. It may reach past their end."""
        read = functools.cache(functools.partial(self._blocks_of_parameter, blocks))
        code_bytes = blocks.quantization.code_bytes
        for part, (offset, size) in enumerate(((0, code_bytes), (blocks.count * code_bytes, SCALE_BYTES))):
            first = max(start - offset, 0)
            last = min(start + len(out) - offset, blocks.count * size)
            if first < last:
                found = read(first // size, -(-last // size))[part].reshape(-1)[first % size :]
                out[offset + first - start : offset + last - start].copy_(torch.from_numpy(found[: last - first]))

    def _blocks_of_parameter(self, blocks: Blocks, first: int, last: int) -> tuple[np.ndarray, ...]:
        found = []
        for runs in blocks.runs:
            if len(numbers := runs.block_numbers(max(first, 0), min(last, runs.blocks))):
                found.append(self._blocks_of_tensor(runs.name, blocks.quantization, numbers))
            first -= runs.blocks
            last -= runs.blocks
        return tuple(np.concatenate(parts) for parts in zip(*found, strict=True))

    def _blocks_of_tensor(
        self, name: str, quantization: Quantization, numbers: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the bytes of these blocks' codes, and the bytes of their scales."""
        numbers = numbers.clip(max=(self._table[name].size - 1) // quantization.block_size)
        pieces, within = np.divmod(numbers, PIECE)
        found = np.empty((len(numbers), quantization.block_bytes), np.uint8)
        edges = [0, *np.flatnonzero(np.diff(pieces)) + 1, len(pieces)]
        for start, stop in itertools.pairwise(edges):
            found[start:stop] = self._piece(name, quantization, int(pieces[start]))[within[start:stop]]
        return found[:, : quantization.code_bytes].copy(), found[:, quantization.code_bytes :].copy()

    def _read_piece(self, name: str, quantization: Quantization, number: int) -> np.ndarray:
        """Return a row of bytes for each block, with its codes and then its scale."""
        start = number * PIECE * quantization.block_size
        stop = min(start + PIECE * quantization.block_size, self._table[name].size)
        published = published_blocks(self._stored[name], quantization, start, stop) if name in self._stored else None
        if published:
            content = _as_bytes(*published)
        else:
            content = self._cache(f"{name}-{number}", lambda: self._quantize(name, quantization, start, stop))
        return np.frombuffer(content, np.uint8).reshape(-1, quantization.block_bytes)

    def _quantize(self, name: str, quantization: Quantization, start: int, stop: int) -> bytes:
        width = self._table[name].shape[-1]
        rows = Box(start // width, math.ceil(stop / width), 0, width)
        values = torch.empty(rows.shape, dtype=torch.float32, device=self._device)
        self._source.read(name, rows, values)
        values = values.flatten()[start % width :][: stop - start]
        blocks = F.pad(values, (0, -len(values) % quantization.block_size)).view(-1, quantization.block_size)
        return _as_bytes(*quantization.quantize(blocks))


def _as_bytes(codes: Tensor, scales: Tensor) -> bytes:
    return torch.cat((codes, scales.contiguous()[:, None].view(torch.uint8)), 1).cpu().numpy().tobytes()
