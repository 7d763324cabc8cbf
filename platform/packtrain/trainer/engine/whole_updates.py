"""Updates that need a whole tensor, whose elements lie on the ranks of a ZeRO group and a tensor-parallel group.

Each such tensor has an owner among those ranks. They work in rounds, in which every rank owns at most one tensor, and
all of about one size. An exchange over the ZeRO group puts each tensor-parallel part together, and one over the
tensor-parallel group each whole tensor. The new weights return the same way, so no value is sent to a rank that does
not need it.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from packtrain.layout.stages import stage_tensors
from packtrain.node.messages import Launch
from packtrain.plugins.optimizers import State
from packtrain.trainer.communication.mesh import Mesh
from packtrain.trainer.engine.buckets import Bucket
from packtrain_models.layers.execution import sharding_of
from packtrain_models.placement import Position
from packtrain_models.sharding import Box, boxes_of


class _Part(NamedTuple):
    """Where a tensor-parallel rank's part of a tensor lies along a bucket's row."""

    bucket: Bucket
    start: int
    stop: int

    def on(self, zero_rank: int) -> slice:
        """Where its elements lie within the partition of this rank of the ZeRO group."""
        size = len(self.bucket.master)
        start, stop = (min(max(end - zero_rank * size, 0), size) for end in (self.start, self.stop))
        return slice(start, stop)

    def length_on(self, zero_rank: int) -> int:
        held = self.on(zero_rank)
        return held.stop - held.start


class WholeUpdates:
    def __init__(self, launch: Launch, mesh: Mesh, gradients: Mapping[Bucket, Tensor]) -> None:
        self._table = table = launch.config.parameters
        self._mesh = mesh
        self._gradients = gradients
        self._parts = _parts([bucket for bucket in gradients if bucket.sharding.spec.whole_slots is not None])
        # From the table, since every rank must form the same rounds, and one may hold no rows of a tensor.
        names = stage_tensors(launch.config, mesh.pipeline.size, launch.longest_sample)[mesh.pipeline.index]
        names = [name for name in names if table[name].whole_slots is not None]
        if mesh.layout.expert > 1 and (spread := [name for name in names if table[name].is_by_expert]):
            raise NotImplementedError(f"{spread[0]} cannot be updated whole with parallel.expert; remove one of them")
        names.sort(key=lambda name: -table[name].size)
        zero_ranks = mesh.zero_group.size()
        owners = zero_ranks * mesh.tensor.size
        # For each round and each rank of the ZeRO group, its tensors in the order of their tensor-parallel owners.
        self._rounds = [
            [names[start + rank : start + owners : zero_ranks] for rank in range(zero_ranks)]
            for start in range(0, len(names), owners)
        ]
        self._device = torch.device("cpu") if launch.recipe.memory.offload else mesh.device
        self.slots: dict[str, dict[str, Tensor]] = {}  # of the tensors that this rank owns
        for each in self._rounds:
            for name in each[mesh.zero_group.rank()][mesh.tensor.index :][:1]:
                shapes = table[name].whole_slots or ()
                self.slots[name] = {slot: torch.zeros(shape, device=self._device) for slot, shape in shapes}

    def run(self, update: Callable[[str, State], None]) -> None:
        for by_zero_rank in self._rounds:
            names = by_zero_rank[self._mesh.zero_group.rank()]
            weight = self._gather(by_zero_rank, lambda bucket: bucket.master)
            gradient = self._gather(by_zero_rank, self._gradients.__getitem__)
            if weight is not None and gradient is not None:
                name = names[self._mesh.tensor.index]
                update(name, State(weight, gradient, self.slots[name]))
            self._scatter(by_zero_rank, weight)

    def _gather(self, by_zero_rank: list[list[str]], partition: Callable[[Bucket], Tensor]) -> Tensor | None:
        """The tensor that this rank owns in this round, if any."""
        mesh = self._mesh
        own_rank = mesh.zero_group.rank()
        zero_ranks = range(mesh.zero_group.size())
        names = by_zero_rank[own_rank]
        sent = [[partition(part.bucket)[part.on(own_rank)] for part in self._held(each)] for each in by_zero_rank]
        lengths = [[part.length_on(rank) for part in self._held(names)] for rank in zero_ranks]
        by_part = zip(*self._exchange(mesh.zero_group, sent, lengths), strict=True)
        parts = [next(by_part) if name in self._parts else () for name in names]
        boxes = self._boxes_of_owned(names)
        received = self._exchange(mesh.tensor.group, parts, [[box.size for box in each] for each in boxes])
        if len(names) <= mesh.tensor.index:
            return None
        shape = self._table[names[mesh.tensor.index]].shape
        whole = Box.whole(shape)
        matrix = torch.empty(whole.shape, device=self._device)
        for box, values in zip(itertools.chain(*boxes), itertools.chain(*received), strict=True):
            matrix[box.within(whole)] = values.view(box.shape)
        return matrix.view(shape)

    def _scatter(self, by_zero_rank: list[list[str]], weight: Tensor | None) -> None:
        mesh = self._mesh
        own_rank = mesh.zero_group.rank()
        zero_ranks = range(mesh.zero_group.size())
        names = by_zero_rank[own_rank]
        sent: list[Sequence[Tensor]] = []
        if weight is not None:
            whole = Box.whole(tuple(weight.shape))
            matrix = weight.view(whole.shape)
            sent = [[matrix[box.within(whole)].flatten() for box in each] for each in self._boxes_of_owned(names)]
        lengths = [[part.length_on(rank) for part in self._held([name]) for rank in zero_ranks] for name in names]
        stretches = [each for each in self._exchange(mesh.tensor.group, sent, lengths) if each]
        sent = [[each[rank] for each in stretches] for rank in zero_ranks]
        lengths = [[part.length_on(own_rank) for part in self._held(each)] for each in by_zero_rank]
        parts = self._held(list(itertools.chain(*by_zero_rank)))
        for part, values in zip(parts, itertools.chain(*self._exchange(mesh.zero_group, sent, lengths)), strict=True):
            part.bucket.master[part.on(own_rank)] = values

    def _held(self, names: Sequence[str]) -> list[_Part]:
        return [self._parts[name] for name in names if name in self._parts]

    def _boxes_of_owned(self, names: Sequence[str]) -> list[list[Box]]:
        """What each rank of the tensor-parallel group holds of the one of these tensors that this rank owns."""
        axis = self._mesh.tensor
        if len(names) <= axis.index:
            return []
        spec = self._table[names[axis.index]]
        return [boxes_of(spec, {"tensor": Position(axis.size, rank)}) for rank in range(axis.size)]

    def _exchange(
        self, group: dist.ProcessGroup | None, sent: Sequence[Sequence[Tensor]], lengths: Sequence[Sequence[int]]
    ) -> list[Sequence[Tensor]]:
        """Sends some vectors to each rank of the group, and receives some of these lengths from each.

        Either list may stop short of the last ranks, which then have none.
        """
        ranks = group.size() if group else 1
        device = self._mesh.device
        values = torch.cat([torch.empty(0, device=device), *(each.to(device) for each in itertools.chain(*sent))])
        incoming = [*map(sum, lengths), *[0] * (ranks - len(lengths))]
        if ranks > 1:
            outgoing = [*(sum(map(len, each)) for each in sent), *[0] * (ranks - len(sent))]
            received = values.new_empty(sum(incoming))
            with self._mesh.clock.waiting():
                dist.all_to_all_single(received, values, incoming, outgoing, group=group)
            values = received
        return [
            part.split(list(each)) if each else () for part, each in zip(values.split(incoming), lengths, strict=False)
        ]


def _parts(buckets: Sequence[Bucket]) -> dict[str, _Part]:
    parts: dict[str, _Part] = {}
    for bucket in buckets:
        for member in bucket.members:
            start = member.offset
            for name, slices in itertools.groupby(sharding_of(member.parameter).slices, lambda each: each.name):
                stop = start + sum(each.box.size for each in slices)
                parts[name] = _Part(bucket, start, stop)
                start = stop
    return parts
