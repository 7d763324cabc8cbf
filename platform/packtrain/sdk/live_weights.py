"""Whole tensors from the ranks' memory, fetched a block at a time as an export reads them."""

from __future__ import annotations

import functools
import warnings
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import Future

import numpy as np
import torch
from torch import Tensor

from packtrain.checkpoint.export import DTYPES, MergedWeights, export_unties_embeddings
from packtrain.checkpoint.model_folder import tensors_on_disk
from packtrain.driver.requests import Requests
from packtrain.errors import RunError
from packtrain.model.exported import reader_of
from packtrain.model.untrained import Untrained
from packtrain.node.calls import RankAnswer, ReadWeights
from packtrain_models.boxes import Box, Slice
from packtrain_models.parameters import ParameterTable, is_adapter
from packtrain_models.stored.tensors import ExportedTensor, torch_type

BLOCK_ELEMENTS = 1 << 22  # all that are held must fit the embedded cluster's object store, or each waits for a spill
BLOCKS_HELD = 6  # an expert's three matrices come from two stacks, and each block has the next on its way


def live_weights(requests: Requests, iteration: int, adapter: bool, precision: str) -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors of an export from the live ranks. Frozen ones come from the run's initial weights."""
    prepared = requests.prepared
    config = prepared.config
    is_merged = not adapter and any(map(is_adapter, config.parameters))
    trained = _RanksReader(requests, config.parameters, iteration, "fp32" if is_merged else precision)
    initial = functools.cache(lambda: reader_of(config, prepared.recipe.seed, prepared.weights, prepared.adapter))
    weights = MergedWeights(config, trained.read, lambda name, box: initial()(name, box))
    if adapter:
        tensors = weights.adapter(prepared.multimodal is not None)
    else:
        names = Untrained.in_model(config, prepared.weights).names if prepared.multimodal and prepared.weights else None
        tensors = tensors_on_disk(config, weights.merged, export_unties_embeddings(config), names)
    for name, written in tensors.items():
        yield name, _whole(written, precision)


def _whole(written: ExportedTensor, precision: str) -> Tensor:
    whole = torch.empty(written.shape, dtype=torch_type(written.dtype or DTYPES[precision][0]))
    start = 0
    for part in written.values():
        whole.view(-1)[start : start + part.numel()] = part.flatten()
        start += part.numel()
    return whole


class _RanksReader:
    def __init__(self, requests: Requests, table: ParameterTable, iteration: int, precision: str) -> None:
        self._requests = requests
        self._iteration = iteration
        self._precision = precision
        self._blocks: list[list[Slice]] = []
        self._places: dict[str, list[tuple[Box, int]]] = defaultdict(list)  # each with the number of its block
        self._block = functools.lru_cache(BLOCKS_HELD)(self._ask_for)
        room = 0
        for name, spec in table.items():
            whole = Box.whole(spec.shape)
            for box in () if spec.is_frozen else whole.run(0, whole.size, BLOCK_ELEMENTS):
                if box.size > room:
                    self._blocks.append([])
                    room = BLOCK_ELEMENTS
                room -= box.size
                self._blocks[-1].append(Slice(name, box))
                self._places[name].append((box, len(self._blocks) - 1))

    def _ask_for(self, number: int) -> Future[list[RankAnswer]]:
        return self._requests.ask(ReadWeights(tuple(self._blocks[number]), self._precision))

    def read(self, name: str, box: Box) -> np.ndarray:
        out = torch.empty(box.shape)
        filled = 0
        for number in dict.fromkeys(number for held, number in self._places[name] if held.overlap(box)):
            block = self._block(number)
            if number + 1 < len(self._blocks):
                self._block(number + 1)
            for answer in block.result():
                if answer.iteration != self._iteration:
                    raise RunError(
                        f"weights() began after iteration {self._iteration}, and the run is at {answer.iteration}; "
                        "take all of its tensors before the next step"
                    )
                for (held_name, held), precision, content in answer.value:
                    if held_name == name and (part := held.overlap(box)):
                        out[part.within(box)] = _tensor(content, precision).view(held.shape)[part.within(held)]
                        filled += part.size
        assert filled == box.size, f"the ranks hold {filled} of {box.size} values of a slice of {name}"
        return out.numpy()


def _tensor(content: np.ndarray, precision: str) -> Tensor:
    with warnings.catch_warnings(action="ignore"):  # it lies in Ray's object store, and is only read
        return torch.from_numpy(content).view(torch_type(DTYPES[precision][0]))
