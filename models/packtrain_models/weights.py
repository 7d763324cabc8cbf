"""Sources of weights. Each fills any box of any whole tensor without making the rest of it."""

from __future__ import annotations

import functools
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor, nn

from packtrain_models.config import ModelConfig
from packtrain_models.hf_folder import locate_tensors
from packtrain_models.layers import sharding_of
from packtrain_models.parameters import EMBEDDING, OUTPUT
from packtrain_models.sharding import Box

SLICE_LIMIT = 1 << 22  # elements read or written at a time
_TILE = 256  # part of the result: another size gives other weights for a seed


class WeightSource(Protocol):
    def read(self, name: str, box: Box, out: Tensor) -> None: ...


@dataclass(frozen=True)
class RandomWeights:
    """As the parameter table says. Each tile has its own stream, keyed by the seed, the name and its position."""

    config: ModelConfig
    seed: int

    def read(self, name: str, box: Box, out: Tensor) -> None:
        if (initial := self.config.parameters[name].initial) != "normal":
            out.fill_(1.0 if initial == "ones" else 0.0)
            return
        for top in range(box.top - box.top % _TILE, box.bottom, _TILE):
            for left in range(box.left - box.left % _TILE, box.right, _TILE):
                tile = Box(top, top + _TILE, left, left + _TILE)
                stream = np.random.Generator(np.random.PCG64([zlib.crc32(name.encode()), top, left, self.seed]))
                values = torch.from_numpy(stream.standard_normal(tile.shape, dtype=np.float32))
                if part := tile.overlap(box):
                    out[part.within(box)] = values[part.within(tile)] * self.config.initializer_range


class FolderWeights:
    """The safetensors files of a Hugging Face folder. A tensor that was added to the model may start at random."""

    def __init__(self, config: ModelConfig, folder: Path, seed: int) -> None:
        self._stored, self._random = locate_tensors(config, folder), RandomWeights(config, seed)

    def read(self, name: str, box: Box, out: Tensor) -> None:
        if name not in self._stored:
            return self._random.read(name, box, out)
        path, stored_name = self._stored[name]
        with safe_open(path, "pt") as file:  # opened each time, so that its pages leave this process again
            stored = file.get_slice(stored_name)
            rows = stored[box.top : box.bottom]
            out.copy_(rows.view(len(rows), -1)[:, box.left : box.right])


class WithNewTokens:
    """Another source, whose embeddings and output layer get the mean of the old tokens' rows for each new token."""

    def __init__(self, config: ModelConfig, source: WeightSource) -> None:
        self._config, self._source = config, source
        self._mean = functools.cache(self._work_out_mean)

    def read(self, name: str, box: Box, out: Tensor) -> None:
        if name not in (EMBEDDING, OUTPUT):
            return self._source.read(name, box, out)
        old_rows = self._config.initial_shape(name)[0]
        if old := box.overlap(Box(0, old_rows, box.left, box.right)):
            self._source.read(name, old, out[old.within(box)])
        for row in {*self._config.new_tokens, *range(old_rows, box.bottom)}:
            if box.top <= row < box.bottom:
                out[row - box.top] = self._mean(name)[box.left : box.right]

    def _work_out_mean(self, name: str) -> Tensor:
        """Over whole rows in a fixed order, so that every layout gets the same bits."""
        old_rows, width = self._config.initial_shape(name)
        rows, total = min(old_rows, *self._config.new_tokens), np.zeros(width)
        for top in range(0, rows, 4 * _TILE):
            box = Box(top, min(top + 4 * _TILE, rows), 0, width)
            self._source.read(name, box, values := torch.empty(box.shape, device="cpu"))
            total += values.numpy().sum(0, dtype=np.float64)
        return torch.from_numpy(total / rows).float()


@torch.no_grad()
def load_weights(model: nn.Module, source: WeightSource) -> None:
    """Fill a model whose parameters no optimiser has partitioned."""
    for parameter in model.parameters():
        flat = parameter.view(-1)
        for name, box in sharding_of(parameter).run(0, len(flat), SLICE_LIMIT):
            source.read(name, box, flat[: box.size].view(box.shape))
            flat = flat[box.size :]
