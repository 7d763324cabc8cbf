"""Sources of weights. Each fills any box of any whole tensor without making the rest of it."""

from __future__ import annotations

import functools
import itertools
import math
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from packtrain_models.boxes import Box
from packtrain_models.config import ModelConfig
from packtrain_models.files.hf_folder import locate_tensors
from packtrain_models.files.peft_folder import AdapterTensors
from packtrain_models.files.quantizing import Quantizing
from packtrain_models.files.sources import HeldWeights, WeightSource
from packtrain_models.layers.execution import sharding_of
from packtrain_models.layers.model import ModelShard
from packtrain_models.parameters import new_rows_name
from packtrain_models.stored.tensors import Readable

SLICE_LIMIT = 1 << 22  # elements read or written at a time
_FIRST_ORDINARY_TOKENS = 16
_TILE = 256  # part of the result: another size gives other weights for a seed


@dataclass(frozen=True)
class RandomWeights:
    """As the parameter table says. Each tile has its own stream, keyed by the seed, the name and its position."""

    config: ModelConfig
    seed: int

    @functools.cached_property
    def _own(self) -> HeldWeights:
        return HeldWeights(self.config.architecture.initial_values(self.seed))

    def read(self, name: str, box: Box, out: Tensor) -> None:
        spec = self.config.parameters[name]
        if spec.initial == "own":
            self._own.read(name, box, out)
            return
        if spec.initial in ("ones", "zeros"):
            out.fill_(1.0 if spec.initial == "ones" else 0.0)
            return
        values = np.empty(box.shape, np.float32)  # on the host, so that a GPU gets one copy and not one for each tile

        def fill(corner: tuple[int, int]) -> None:
            top, left = corner
            tile = Box(top, top + _TILE, left, left + _TILE)
            stream = np.random.Generator(np.random.PCG64([zlib.crc32(name.encode()), top, left, self.seed]))
            if spec.initial == "uniform":
                drawn = 2 * stream.random(tile.shape, dtype=np.float32) - 1
                spread = spec.spread or spec.shape[-1] ** -0.5
            else:
                drawn = stream.standard_normal(tile.shape, dtype=np.float32)
                spread = spec.spread or self.config.initializer_range
            if part := tile.overlap(box):
                np.multiply(drawn[part.within(tile)], np.float32(spread), out=values[part.within(box)])

        tops = range(box.top - box.top % _TILE, box.bottom, _TILE)
        lefts = range(box.left - box.left % _TILE, box.right, _TILE)
        with ThreadPoolExecutor(torch.get_num_threads()) as threads:
            list(threads.map(fill, itertools.product(tops, lefts)))
        out.copy_(torch.from_numpy(values))


class FolderWeights:
    """The safetensors files of a Hugging Face folder. A tensor that was added to the model may start at random."""

    def __init__(self, config: ModelConfig, folder: Path, seed: int) -> None:
        self.stored = locate_tensors(config, folder)
        self._random = RandomWeights(config, seed)

    def read(self, name: str, box: Box, out: Tensor) -> None:
        if name not in self.stored:
            return self._random.read(name, box, out)
        _read_box(self.stored[name], box, out)


def _read_box(tensor: Readable, box: Box, out: Tensor) -> None:
    step = math.prod(tensor.shape[1:-1])  # the rows that each index of the first dimension has
    first = box.top // step
    rows = tensor.read(first, -(-box.bottom // step)).reshape(-1, Box.whole(tensor.shape).right)
    out.copy_(rows[box.top - first * step : box.bottom - first * step, box.left : box.right])


class WithAdapter:
    """Another source, and the tensors that a PEFT adapter has."""

    def __init__(self, config: ModelConfig, source: WeightSource, folder: Path) -> None:
        self._source = source
        self._tokens = config.new_tokens
        self._file = AdapterTensors.read(folder, config)

    def read(self, name: str, box: Box, out: Tensor) -> None:
        if name in self._file.tensors:
            return _read_box(self._file.tensors[name], box, out)
        if update := self._file.updates.get(name):
            self._source.read(name, box, values := torch.empty(box.shape, device="cpu"))
            out.copy_(values + update.rows(box.top, box.bottom)[:, box.left : box.right])
            return
        self._source.read(name, box, out)
        if name in self._file.token_rows:
            ids, rows = self._file.token_rows[name]
            for row, token in enumerate(self._tokens[box.top : box.bottom]):
                if token in ids:
                    out[row] = rows.read(ids.index(token), ids.index(token) + 1)[0, box.left : box.right]


class WithNewTokens:
    """Another source, whose embeddings and output layer get the mean of the old tokens' rows for each new token.

    The config's `kept_tokens` train as new ones do, but start from the rows that they have.
    """

    def __init__(self, config: ModelConfig, source: WeightSource) -> None:
        self._config = config
        self._source = source
        self._fresh = {*config.new_tokens} - {*config.kept_tokens}
        self._mean = functools.cache(self._work_out_mean)

    def read(self, name: str, box: Box, out: Tensor) -> None:
        tables = self._config.vocabulary_tables
        for table in tables:
            if name == new_rows_name(table):
                for row, token in enumerate(self._config.new_tokens[box.top : box.bottom]):
                    self.read(table, box._replace(top=token, bottom=token + 1), out[row : row + 1])
                return
        if name not in tables:
            return self._source.read(name, box, out)
        old_rows = self._config.initial_shape(name)[0]
        if old := box.overlap(Box(0, old_rows, box.left, box.right)):
            self._source.read(name, old, out[old.within(box)])
        for row in {*self._fresh, *range(old_rows, box.bottom)}:
            if box.top <= row < box.bottom:
                out[row - box.top] = self._mean(name)[box.left : box.right]

    def _work_out_mean(self, name: str) -> Tensor:
        """Over whole rows in a fixed order, so that every layout gets the same bits."""
        old_rows, width = self._config.initial_shape(name)
        # Spare rows follow the first new token. One that was reset may lie before all ordinary tokens.
        rows = min([old_rows, *(token for token in self._fresh if token >= _FIRST_ORDINARY_TOKENS)])
        total = np.zeros(width)
        for top in range(0, rows, 4 * _TILE):
            box = Box(top, min(top + 4 * _TILE, rows), 0, width)
            values = torch.empty(box.shape, device="cpu")
            self._source.read(name, box, values)
            total += values.numpy().sum(0, dtype=np.float64)
        return torch.from_numpy(total / rows).float()


def initial_weights(
    config: ModelConfig, seed: int, folder: Path | None, adapter: Path | None = None, **quantizing: Any
) -> WeightSource:
    """`quantizing` has further arguments for `Quantizing`."""
    files = FolderWeights(config, folder, seed) if folder else None
    source: WeightSource = files or RandomWeights(config, seed)
    if config.new_tokens:
        source = WithNewTokens(config, source)
    if adapter:
        source = WithAdapter(config, source, adapter)
    return Quantizing(config, source, files.stored if files else {}, **quantizing) if config.quantization else source


@torch.no_grad()
def load_weights(model: ModelShard, source: WeightSource, skip_quantized: bool = False) -> None:
    """Fill a model whose parameters no optimiser has partitioned. `skip_quantized` leaves its quantised ones alone."""
    for parameter in model.parameters():
        model.execution.report_progress()
        if blocks := sharding_of(parameter).blocks:
            if not skip_quantized:
                assert isinstance(source, Quantizing)
                source.read_packed(blocks, 0, parameter)
            continue
        flat = parameter.view(-1)
        for name, box in sharding_of(parameter).run(0, len(flat), SLICE_LIMIT):
            source.read(name, box, flat[: box.size].view(box.shape))
            flat = flat[box.size :]
    for name, buffer in model.stored_buffers.items():
        whole = Box.whole(tuple(buffer.shape))
        source.read(name, whole, buffer.view(whole.shape))
    model.take_buffers()
