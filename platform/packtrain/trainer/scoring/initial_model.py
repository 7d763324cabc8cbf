"""Putting the run's initial weights in the place of the trained ones for a while."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from packtrain.trainer.engine.buckets import Bucket
from packtrain.trainer.engine.shard_model import initial_source
from packtrain.trainer.saving.rank_state import views_of
from packtrain.trainer.saving.saver import Saver
from packtrain.trainer.step.pipeline import PipelineStage
from packtrain.trainer.step.rank import Rank
from packtrain_models.boxes import Box


class _Weights(NamedTuple):
    partitions: Mapping[Bucket, Tensor]  # this rank's part of each bucket that trains
    buffers: Mapping[str, Tensor]


class InitialModel:
    """Lets ranks that are already training compute with the model as it was before the first iteration.

    From their first use, the initial values of whatever trains stay in host memory. They are held in the training
    precision, and partitioned as the optimiser's state is.
    """

    def __init__(self, rank: Rank, saver: Saver) -> None:
        self._rank = rank
        self._saver = saver
        self._trained_buckets = [bucket for bucket in rank.engine.buckets if bucket.trains]

    @contextlib.contextmanager
    def in_place(self) -> Iterator[PipelineStage]:
        """Let the rank's pipeline stage compute with the initial weights, and put the trained ones back afterwards."""
        self._saver.wait_for_copy()  # in fp32 the working weights are the master weights, which a snapshot copies
        engine = self._rank.engine
        without_master = (bucket for bucket in self._trained_buckets if not engine.updater.has_separate_master(bucket))
        trained = _Weights(
            {bucket: bucket.working.detach().to("cpu", copy=True) for bucket in without_master},
            {name: buffer.clone() for name, buffer in engine.model.stored_buffers.items()},
        )
        self._use(self._initial_weights)
        yield self._rank.stage
        self._use(trained)

    @functools.cached_property
    def _initial_weights(self) -> _Weights:
        rank = self._rank
        rank.link.activity = "scoring"  # reading them may take long
        source = initial_source(rank.run, rank.spec, rank.mesh.device)
        partitions = {}
        for bucket in self._trained_buckets:
            values = torch.zeros(len(bucket.working))
            for view in views_of(bucket, {"weight": values}, range(bucket.partition.start, bucket.partition.stop)):
                source.read(*view.slice, view.tensors["weight"])
            partitions[bucket] = values.to(bucket.working.dtype)
            rank.link.steps += 1
        buffers = {name: torch.zeros(buffer.shape) for name, buffer in rank.engine.model.stored_buffers.items()}
        for name in buffers.keys() - set(rank.run.config.added_buffers):
            box = Box.whole(tuple(buffers[name].shape))
            source.read(name, box, buffers[name].view(box.shape))
        return _Weights(partitions, buffers)

    def _use(self, weights: _Weights) -> None:
        engine = self._rank.engine
        engine.zero.drop_gathered_weights()
        for name, values in weights.buffers.items():
            engine.model.stored_buffers[name].copy_(values)
        engine.model.take_buffers()
        engine.updater.publish_weights(instead=weights.partitions)
        engine.updater.wait_for_weights()
