"""Filling a rank's state from a snapshot, a checkpoint or the run's initial weights."""

from __future__ import annotations

import contextlib
import functools
import os

import torch

from packtrain.checkpoint.shards import StateReader
from packtrain.checkpoint.snapshot import STAMP_BYTES, Slot
from packtrain.checkpoint.state import SavedState
from packtrain.node.launch import RankSpec, RunSpec
from packtrain.node.link import Link
from packtrain.trainer.engine.engine import Engine
from packtrain.trainer.engine.shard_model import initial_source
from packtrain.trainer.saving.rank_state import StateView, load_state
from packtrain_models.files.quantizing import QuantizingWeights
from packtrain_models.layers.execution import sharding_of
from packtrain_models.parameters import saved_tensors


class StateLoader:
    """Fills a rank's weights, buffers and optimiser slots."""

    def __init__(self, link: Link, run: RunSpec, spec: RankSpec, engine: Engine) -> None:
        self._link = link
        self._run = run
        self._spec = spec
        self._engine = engine
        self._has_frozen_weights = False

    def load(self, state: SavedState | None) -> None:
        """Load this state, or with None the initial model. Frozen weights are read only the first time."""
        reader = self._reader(state) if state else None
        saved = saved_tensors(self._run.config.parameters)
        initial = functools.cache(lambda: initial_source(self._run, self._spec, self._engine.mesh.device))

        def fill(view: StateView) -> None:
            self._link.steps += 1
            if view.slice.name in self._run.config.added_buffers and not (reader and reader.has(view.slice.name)):
                view.tensors["weight"].zero_()  # the run has not balanced its experts in this way before
            elif reader and saved[view.slice.name].kinds:
                for kind, tensor in view.tensors.items():
                    tensor.copy_(torch.from_numpy(reader.read(*view.slice, kind)))
            elif "weight" in view.tensors:
                initial().read(*view.slice, view.tensors["weight"])

        for bucket in () if self._has_frozen_weights else self._engine.buckets:
            if blocks := sharding_of(bucket.members[0].parameter).blocks:
                self._link.steps += 1
                source = initial()
                assert isinstance(source, QuantizingWeights)
                source.read_packed(blocks, bucket.partition.start, bucket.master)
        updates = state.progress.iteration - state.progress.skipped_iterations if state else 0
        load_state(self._engine, fill, updates, frozen_too=not self._has_frozen_weights)
        self._has_frozen_weights = True

    def _reader(self, state: SavedState) -> StateReader:
        if state.folder:
            return StateReader(state)
        return StateReader(state, functools.partial(self._read_snapshot, state.progress.iteration))

    def _read_snapshot(self, iteration: int, key: str, offset: int, length: int) -> bytes:
        if key not in self._spec.local_snapshots:
            return self._link.read_snapshot(key, offset, length)
        path = self._spec.local_snapshots[key]
        with contextlib.closing(Slot(os.path.getsize(path) - STAMP_BYTES, path)) as slot:
            return slot.read_if(iteration, offset, length)
