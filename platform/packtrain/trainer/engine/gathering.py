"""Bringing whole tensors together from the ranks of a ZeRO group and a tensor-parallel group, and taking them apart.

Each has an owner among those ranks. They work in rounds, in which every rank owns at most one, and all of about one
cost. An exchange over the ZeRO group puts each tensor-parallel part together, and one over the tensor-parallel group
each whole tensor. The results return the same way, so no value is sent to a rank that does not need it.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from packtrain.layout.updates import Unit, units_of
from packtrain.trainer.communication.mesh import Axis, Mesh
from packtrain.trainer.engine.buckets import Bucket
from packtrain_models.boxes import Box
from packtrain_models.parameters import ParameterTable
from packtrain_models.placement import AxisPosition
from packtrain_models.sharding import boxes_of

Round = list[list[Unit]]  # for each rank of the ZeRO group, its units in the order of their tensor-parallel owners
Partition = Callable[[Bucket], Tensor]


class _Part(NamedTuple):
    """Where a tensor-parallel rank's part of a unit lies along a bucket's row."""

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


class Gathering:
    """For some tensors of a pipeline stage that have the same holders: all of them experts, or none.

    `names` come from the table, since every rank must form the same rounds, and one may hold no rows of a tensor.
    """

    def __init__(
        self, table: ParameterTable, names: Sequence[str], buckets: Sequence[Bucket], mesh: Mesh, is_partitioned: bool
    ) -> None:
        self._table = table
        self._mesh = mesh
        self._holders = mesh.holders[table[names[0]].placement.holder_axes]
        self._is_partitioned = is_partitioned
        units = units_of(table, names, AxisPosition(mesh.layout.expert, mesh.axes["expert"].index))
        self._parts = _parts(units, buckets)
        holders = self._holders.size
        owners = holders * mesh.tensor.size
        self.rounds: list[Round] = [
            [units[start + rank : start + owners : holders] for rank in range(holders)]
            for start in range(0, len(units), owners)
        ]

    def owned(self, round_: Round) -> Unit | None:
        return next(iter(round_[self._holders.index][self._mesh.tensor.index :]), None)

    def gather(self, round_: Round, partition: Partition, dtype: torch.dtype) -> Tensor | None:
        """The values of the unit that this rank owns in this round, if any, on the device."""
        holders = self._holders
        units = round_[holders.index]
        by_part: Sequence[Sequence[Tensor]]
        if self._is_partitioned:
            sent = [[partition(part.bucket)[part.on(holders.index)] for part in self._held(each)] for each in round_]
            lengths = [[part.length_on(rank) for part in self._held(units)] for rank in range(holders.size)]
            by_part = list(zip(*self._exchange(holders, sent, lengths, dtype), strict=True))
        else:
            by_part = [[partition(part.bucket)[part.start : part.stop]] for part in self._held(units)]
        held = iter(by_part)
        parts = [next(held) if unit in self._parts else () for unit in units]
        unit = self.owned(round_)
        boxes = self._boxes(unit)
        received = self._exchange(self._mesh.tensor, parts, [[box.size for box in each] for each in boxes], dtype)
        if unit is None:
            return None
        if self._mesh.tensor.size == 1 and len(received[0]) == 1:
            return received[0][0].view(unit.shape)
        whole = Box.whole(unit.shape)
        matrix = torch.empty(whole.shape, dtype=dtype, device=self._mesh.device)
        for box, values in zip(itertools.chain(*boxes), itertools.chain(*received), strict=True):
            matrix[box.within(whole)] = values.view(box.shape)
        return matrix.view(unit.shape)

    def scatter(self, round_: Round, values: Tensor | None, partition: Partition, dtype: torch.dtype) -> None:
        """The other way."""
        holders = self._holders
        units = round_[holders.index]
        sent: list[Sequence[Tensor]] = []
        if values is not None:
            whole = Box.whole(tuple(values.shape))
            matrix = values.reshape(whole.shape)
            sent = [[matrix[box.within(whole)].flatten() for box in each] for each in self._boxes(self.owned(round_))]
        ranks = range(holders.size if self._is_partitioned else 1)
        lengths = [[part.length_on(rank) for part in self._held([unit]) for rank in ranks] for unit in units]
        stretches = [each for each in self._exchange(self._mesh.tensor, sent, lengths, dtype) if each]
        if not self._is_partitioned:
            return self._share(round_, [each for (each,) in stretches], partition)
        sent = [[each[rank] for each in stretches] for rank in ranks]
        lengths = [[part.length_on(holders.index) for part in self._held(each)] for each in round_]
        received = itertools.chain(*self._exchange(holders, sent, lengths, dtype))
        for part, own in zip(self._held(list(itertools.chain(*round_))), received, strict=True):
            partition(part.bucket)[part.on(holders.index)] = own

    def _share(self, round_: Round, own: Sequence[Tensor], partition: Partition) -> None:
        """At ZeRO-0 every replica needs each owner's result. The others add zeros to it, which changes no bit."""
        for rank, units in enumerate(round_):
            for number, part in enumerate(self._held(units)):
                values = partition(part.bucket)[part.start : part.stop]
                if rank == self._holders.index:
                    values.copy_(own[number])
                else:
                    values.zero_()
                with self._mesh.clock.waiting():
                    self._holders.sum_(values)

    def _held(self, units: Sequence[Unit]) -> list[_Part]:
        return [self._parts[unit] for unit in units if unit in self._parts]

    def _boxes(self, unit: Unit | None) -> list[list[Box]]:
        """What each rank of the tensor-parallel group holds of it."""
        if unit is None:
            return []
        spec = replace(self._table[unit.name], shape=unit.shape)
        ranks = self._mesh.tensor.size
        return [boxes_of(spec, {"tensor": AxisPosition(ranks, rank)}) for rank in range(ranks)]

    def _exchange(
        self, axis: Axis, sent: Sequence[Sequence[Tensor]], lengths: Sequence[Sequence[int]], dtype: torch.dtype
    ) -> list[Sequence[Tensor]]:
        """Sends some vectors to each rank along the axis, and receives some of these lengths from each.

        Either list may stop short of the last ranks, which then have none.
        """
        vectors = [each for each in itertools.chain(*sent) if len(each)]
        outgoing = [*(sum(map(len, each)) for each in sent), *[0] * (axis.size - len(sent))]
        incoming = [*map(sum, lengths), *[0] * (axis.size - len(lengths))]
        values = torch.empty(sum(outgoing), dtype=dtype, device=self._mesh.device)
        for place, vector in zip(values.split(list(map(len, vectors))) if vectors else (), vectors, strict=True):
            place.copy_(vector, non_blocking=True)
        if axis.size > 1:
            received = values.new_empty(sum(incoming))
            with self._mesh.clock.waiting():
                dist.all_to_all_single(received, values, incoming, outgoing, group=axis.group)
            values = received
        return [
            part.split(list(each)) if each else () for part, each in zip(values.split(incoming), lengths, strict=False)
        ]


def _parts(units: Sequence[Unit], buckets: Sequence[Bucket]) -> Mapping[Unit, _Part]:
    tensors = {each.name: (bucket, each) for bucket in buckets for each in bucket.tensors()}
    experts = Counter[str]()
    for unit in units:
        experts[unit.name] += len(unit.experts or ())
    parts = {}
    for unit in (each for each in units if each.name in tensors):
        bucket, (_, start, stop) = tensors[unit.name]
        if unit.experts:
            size = (stop - start) // experts[unit.name]
            start += unit.earlier * size
            stop = start + len(unit.experts) * size
        parts[unit] = _Part(bucket, start, stop)
    return parts
