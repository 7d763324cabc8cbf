"""The sources of a model's initial weights. Each fills any box of any whole tensor without making the rest of it."""

from __future__ import annotations

import functools
import itertools
import math
import zlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from packtrain_models.boxes import Box
from packtrain_models.config import ModelConfig
from packtrain_models.files.hf_folder import locate_tensors
from packtrain_models.files.peft_folder import AdapterTensors
from packtrain_models.files.quantizing import QuantizingWeights
from packtrain_models.files.sources import HeldWeights, WeightSource
from packtrain_models.parameters import new_rows_name
from packtrain_models.stored.tensors import ReadableTensor

if TYPE_CHECKING:
    from packtrain_models.layers.model import ModelShard

SLICE_LIMIT = 1 << 22  # elements read or written at a time
_FIRST_ORDINARY_TOKENS = 16
_PATCH = 256  # part of the result: another size gives other weights for a seed


@dataclass(frozen=True)
class RandomWeights:
    """Weights drawn from the seed, with the distributions that the parameter table states.

    A tensor is drawn in square patches. Each has its own random stream, keyed by the seed, the tensor's name and the
    patch's position.
    """

    config: ModelConfig
    seed: int

    @functools.cached_property
    def _made_by_the_architecture(self) -> HeldWeights:
        return HeldWeights(self.config.architecture.initial_values(self.seed))

    def read(self, name: str, box: Box, out: Tensor) -> None:
        spec = self.config.parameters[name]
        if spec.initial == "own":
            self._made_by_the_architecture.read(name, box, out)
            return
        if spec.initial in ("ones", "zeros"):
            out.fill_(1.0 if spec.initial == "ones" else 0.0)
            return
        values = np.empty(box.shape, np.float32)  # on the host, so that a GPU gets one copy and not one for each patch

        def fill(corner: tuple[int, int]) -> None:
            top, left = corner
            patch = Box(top, top + _PATCH, left, left + _PATCH)
            stream = np.random.Generator(np.random.PCG64([zlib.crc32(name.encode()), top, left, self.seed]))
            if spec.initial == "uniform":
                drawn = 2 * stream.random(patch.shape, dtype=np.float32) - 1
                spread = spec.spread or spec.shape[-1] ** -0.5
            else:
                drawn = stream.standard_normal(patch.shape, dtype=np.float32)
                spread = spec.spread or self.config.initializer_range
            if part := patch.overlap(box):
                np.multiply(drawn[part.within(patch)], np.float32(spread), out=values[part.within(box)])

        tops = range(box.top - box.top % _PATCH, box.bottom, _PATCH)
        lefts = range(box.left - box.left % _PATCH, box.right, _PATCH)
        with ThreadPoolExecutor(torch.get_num_threads()) as threads:
            list(threads.map(fill, itertools.product(tops, lefts)))
        out.copy_(torch.from_numpy(values))


class FolderWeights:
    """The safetensors files of a Hugging Face folder. A tensor that was added to the model may start at random."""

    def __init__(self, config: ModelConfig, folder: Path, seed: int) -> None:
        self.stored = locate_tensors(config, folder)
        self._reader = _BoxReader(self.stored)
        self._random = RandomWeights(config, seed)

    def read(self, name: str, box: Box, out: Tensor) -> None:
        if name not in self.stored:
            return self._random.read(name, box, out)
        self._reader.read(name, box, out)


class _BoxReader:
    """Reads boxes of stored tensors.

    A stack's expert is joined, decoded or converted as a whole, and may be many boxes large. So the last one is kept.
    """

    def __init__(self, tensors: Mapping[str, ReadableTensor]) -> None:
        self._tensors = tensors
        self._expert = functools.lru_cache(maxsize=1)(lambda name, number: tensors[name].read(number, number + 1))

    def read(self, name: str, box: Box, out: Tensor) -> None:
        tensor = self._tensors[name]
        width = Box.whole(tensor.shape).right
        rows = math.prod(tensor.shape[1:-1])  # of each expert; 1 in a matrix
        first, last = box.top // rows, -(-box.bottom // rows)
        if rows <= box.shape[0]:
            out.copy_(tensor.read(first, last).reshape(-1, width)[box.within(Box(first * rows, last * rows, 0, width))])
            return
        for number in range(first, last):
            expert = Box(number * rows, (number + 1) * rows, 0, width)
            if part := expert.overlap(box):
                out[part.within(box)] = self._expert(name, number).reshape(expert.shape)[part.within(expert)]


class WithAdapter:
    """A `WeightSource` that applies the tensors of a PEFT adapter on top of another source."""

    def __init__(self, config: ModelConfig, source: WeightSource, folder: Path) -> None:
        self._source = source
        self._tokens = config.new_tokens
        self._file = AdapterTensors.read(folder, config)
        self._reader = _BoxReader(self._file.tensors)

    def read(self, name: str, box: Box, out: Tensor) -> None:
        if name in self._file.tensors:
            return self._reader.read(name, box, out)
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
    """A `WeightSource` that gives each new token the mean of the old tokens' rows in another source.

    The config's `kept_tokens` train as new ones do, but start from the rows that they have.
    """

    def __init__(self, config: ModelConfig, source: WeightSource) -> None:
        self._config = config
        self._source = source
        self._fresh = {*config.new_tokens} - {*config.kept_tokens}
        self._mean = functools.cache(self._mean_of_old_rows)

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

    def _mean_of_old_rows(self, name: str) -> Tensor:
        """Average the old tokens' rows. Whole rows are summed in a fixed order, so every layout gets the same bits."""
        old_rows, width = self._config.initial_shape(name)
        # Spare rows follow the first new token. One that was reset may lie before all ordinary tokens.
        rows = min([old_rows, *(token for token in self._fresh if token >= _FIRST_ORDINARY_TOKENS)])
        row_sum = np.zeros(width)
        for top in range(0, rows, 4 * _PATCH):
            box = Box(top, min(top + 4 * _PATCH, rows), 0, width)
            values = torch.empty(box.shape, device="cpu")
            self._source.read(name, box, values)
            row_sum += values.numpy().sum(0, dtype=np.float64)
        return torch.from_numpy(row_sum / rows).float()


def initial_weights(
    config: ModelConfig, seed: int, folder: Path | None, adapter: Path | None = None, **quantizing: Any
) -> WeightSource:
    """Return the source of a run's initial weights: `folder` or the seed, with any new tokens and adapter.

    `quantizing` has further arguments for `QuantizingWeights`.
    """
    files = FolderWeights(config, folder, seed) if folder else None
    source: WeightSource = files or RandomWeights(config, seed)
    if config.new_tokens:
        source = WithNewTokens(config, source)
    if adapter:
        source = WithAdapter(config, source, adapter)
    return (
        QuantizingWeights(config, source, files.stored if files else {}, **quantizing)
        if config.quantization
        else source
    )


@torch.no_grad()
def load_weights(model: ModelShard, source: WeightSource, skip_quantized: bool = False) -> None:
    """Fill a model whose parameters no optimiser has partitioned. `skip_quantized` leaves its quantised ones alone."""
    from packtrain_models.layers.execution import sharding_of  # the layers import torch's compiler; an export need not

    for parameter in model.parameters():
        model.execution.report_progress()
        if blocks := sharding_of(parameter).blocks:
            if not skip_quantized:
                assert isinstance(source, QuantizingWeights)
                source.read_packed(blocks, 0, parameter)
            continue
        flat = parameter.view(-1)
        for name, box in sharding_of(parameter).run(0, len(flat), SLICE_LIMIT):
            source.read(name, box, flat[: box.size].view(box.shape))
            flat = flat[box.size :]
    for name, buffer in model.stored_buffers.items():
        full_box = Box.whole(tuple(buffer.shape))
        source.read(name, full_box, buffer.view(full_box.shape))
    model.take_buffers()
