"""Putting the run's initial weights in the place of the trained ones for a while."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from packtrain.trainer.engine.buckets import Bucket
from packtrain.trainer.engine.shard_model import initial_source
from packtrain.trainer.saving.rank_state import views_of
from packtrain.trainer.step.rank import Rank
from packtrain_models.boxes import Box

_Weights = tuple[Mapping[Bucket, Tensor], Mapping[str, Tensor]]  # a rank's own part of what trains, and the buffers


class InitialWeights:
    """From their first use they stay in host memory, in the training precision, partitioned as the optimiser's are."""

    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._trained = [bucket for bucket in rank.engine.buckets if bucket.trains]

    @functools.cached_property
    def _initial(self) -> _Weights:
        rank = self._rank
        rank.link.phase = "scoring"  # reading them may take long
        source = initial_source(rank.launch, rank.spec, rank.mesh.device)
        parts = {}
        for bucket in self._trained:
            values = torch.zeros(len(bucket.working))
            for view in views_of(bucket, {"weight": values}, range(bucket.own.start, bucket.own.stop)):
                source.read(*view.slice, view.tensors["weight"])
            parts[bucket] = values.to(bucket.working.dtype)
            rank.link.steps += 1
        buffers = {name: torch.zeros(each.shape) for name, each in rank.engine.model.stored_buffers.items()}
        for name in buffers.keys() - set(rank.launch.config.added_buffers):
            whole = Box.whole(tuple(buffers[name].shape))
            source.read(name, whole, buffers[name].view(whole.shape))
        return parts, buffers

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        """No snapshot may be in the making, since in fp32 the working weights are the master weights."""
        engine = self._rank.engine
        masters = (bucket for bucket in self._trained if not engine.updater.has_its_own_master(bucket))
        present = (
            {bucket: bucket.working.detach().to("cpu", copy=True) for bucket in masters},
            {name: each.clone() for name, each in engine.model.stored_buffers.items()},
        )
        self._use(self._initial)
        yield
        self._use(present)

    def _use(self, weights: _Weights) -> None:
        engine = self._rank.engine
        parts, buffers = weights
        engine.zero.drop_gathered_weights()
        for name, values in buffers.items():
            engine.model.stored_buffers[name].copy_(values)
        engine.model.take_buffers()
        engine.updater.publish_weights(instead=parts)
        engine.updater.wait_for_weights()
