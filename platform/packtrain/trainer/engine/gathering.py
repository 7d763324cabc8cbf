"""Bringing whole tensors together from the ranks of a ZeRO group and a tensor-parallel group, and taking them apart.

Each tensor has an owner among those ranks. The ranks work in rounds, in which each owns at most one tensor, and all
tensors cost about the same. An all-to-all over the ZeRO group assembles each tensor-parallel shard, and one over the
tensor-parallel group assembles each whole tensor. The results return the same way, so no value is sent to a rank that
does not need it.
"""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from packtrain.layout.updates import UpdateUnit, units_of
from packtrain.trainer.communication.mesh import Axis, Mesh
from packtrain.trainer.engine.buckets import Bucket, TensorSpan
from packtrain_models.boxes import Box
from packtrain_models.parameters import ParameterTable
from packtrain_models.placement import AxisPosition
from packtrain_models.sharding import boxes_of

# A round has, for each rank of the ZeRO group, its units in the order of their tensor-parallel owners.
Round = list[list[UpdateUnit]]
PartitionOf = Callable[[Bucket], Tensor]  # returns the rank's partition of a bucket's weights or gradients


class _Part(NamedTuple):
    """Locates one leaf's shard of a unit in a bucket's flat buffer."""

    bucket: Bucket
    start: int
    stop: int

    def slice_on(self, zero_rank: int) -> slice:
        """Return where the shard's elements lie within the partition of this rank of the ZeRO group."""
        size = len(self.bucket.master)
        start, stop = (min(max(end - zero_rank * size, 0), size) for end in (self.start, self.stop))
        return slice(start, stop)

    def length_on(self, zero_rank: int) -> int:
        held = self.slice_on(zero_rank)
        return held.stop - held.start


class Gathering:
    """Gathers and scatters some tensors of a pipeline stage that have the same holders: all experts, or none.

    `names` come from the table, since every rank must form the same rounds, and one may hold no rows of a tensor.
    """

    def __init__(
        self,
        table: ParameterTable,
        names: Sequence[str],
        buckets: Sequence[Bucket],
        mesh: Mesh,
        is_partitioned: bool,
        leaves_per_rank: int,
    ) -> None:
        self._leaves_per_rank = leaves_per_rank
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

    def owned(self, round_: Round) -> UpdateUnit | None:
        """Return the unit that this rank owns in this round, if any."""
        return next(iter(round_[self._holders.index][self._mesh.tensor.index :]), None)

    def gather(self, round_: Round, partition: PartitionOf, dtype: torch.dtype) -> Tensor | None:
        """Assemble each of the round's units on its owner. Return this rank's unit on the device, or None."""
        holders = self._holders
        units = round_[holders.index]
        by_part: Sequence[Sequence[Tensor]]
        if self._is_partitioned:
            sent = [
                [partition(part.bucket)[part.slice_on(holders.index)] for part in self._local_parts(theirs)]
                for theirs in round_
            ]
            lengths = [[part.length_on(rank) for part in self._local_parts(units)] for rank in range(holders.size)]
            by_part = list(zip(*self._exchange(holders, sent, lengths, dtype), strict=True))
        else:
            by_part = [[partition(part.bucket)[part.start : part.stop]] for part in self._local_parts(units)]
        held = iter(by_part)
        parts = [[piece for _ in self._parts[unit] for piece in next(held)] for unit in units]
        unit = self.owned(round_)
        boxes = self._boxes(unit)
        received = self._exchange(self._mesh.tensor, parts, [[box.size for box in of_rank] for of_rank in boxes], dtype)
        if unit is None:
            return None
        if self._mesh.tensor.size == 1 and len(received[0]) == 1:
            return received[0][0].view(unit.shape)
        full_box = Box.whole(unit.shape)
        matrix = torch.empty(full_box.shape, dtype=dtype, device=self._mesh.device)
        for box, values in zip(itertools.chain(*boxes), itertools.chain(*received), strict=True):
            matrix[box.within(full_box)] = values.view(box.shape)
        return matrix.view(unit.shape)

    def scatter(self, round_: Round, values: Tensor | None, partition: PartitionOf, dtype: torch.dtype) -> None:
        """Send each owner's updated unit back to the partitions that it was gathered from."""
        holders = self._holders
        units = round_[holders.index]
        sent: list[Sequence[Tensor]] = []
        if values is not None:
            full_box = Box.whole(tuple(values.shape))
            matrix = values.reshape(full_box.shape)
            sent = [
                [matrix[box.within(full_box)].flatten() for box in boxes] for boxes in self._boxes(self.owned(round_))
            ]
        ranks = range(holders.size if self._is_partitioned else 1)
        lengths = [[part.length_on(rank) for part in self._local_parts([unit]) for rank in ranks] for unit in units]
        pieces = list(itertools.chain(*self._exchange(self._mesh.tensor, sent, lengths, dtype)))
        shards = [pieces[start : start + len(ranks)] for start in range(0, len(pieces), len(ranks))]
        if not self._is_partitioned:
            return self._broadcast_results(round_, [shard for (shard,) in shards], partition)
        sent = [[shard[rank] for shard in shards] for rank in ranks]
        lengths = [[part.length_on(holders.index) for part in self._local_parts(theirs)] for theirs in round_]
        received = itertools.chain(*self._exchange(holders, sent, lengths, dtype))
        for part, updated in zip(self._local_parts(list(itertools.chain(*round_))), received, strict=True):
            partition(part.bucket)[part.slice_on(holders.index)] = updated

    def _broadcast_results(self, round_: Round, local_results: Sequence[Tensor], partition: PartitionOf) -> None:
        """Give every replica each owner's result, as ZeRO-0 needs. The others add zeros to it, which changes no bit."""
        for rank, units in enumerate(round_):
            for number, part in enumerate(self._local_parts(units)):
                values = partition(part.bucket)[part.start : part.stop]
                if rank == self._holders.index:
                    values.copy_(local_results[number])
                else:
                    values.zero_()
                with self._mesh.clock.waiting():
                    self._holders.sum_(values)

    def _local_parts(self, units: Sequence[UpdateUnit]) -> list[_Part]:
        return [part for unit in units for part in self._parts[unit]]

    def _boxes(self, unit: UpdateUnit | None) -> list[list[Box]]:
        """Return the boxes of the unit that each rank of the tensor-parallel group holds."""
        if unit is None:
            return []
        spec = replace(self._table[unit.name], shape=unit.shape)
        per_rank = self._leaves_per_rank if spec.placement.is_cut_over("tensor") else 1
        leaves = self._mesh.tensor.size * per_rank
        by_leaf = [boxes_of(spec, {"tensor": AxisPosition(leaves, leaf)}) for leaf in range(leaves)]
        return [list(itertools.chain(*by_leaf[first : first + per_rank])) for first in range(0, leaves, per_rank)]

    def _exchange(
        self, axis: Axis, sent: Sequence[Sequence[Tensor]], lengths: Sequence[Sequence[int]], dtype: torch.dtype
    ) -> list[Sequence[Tensor]]:
        """Send some vectors to each rank along the axis, and receive vectors of these lengths from each.

        Either list may stop short of the last ranks, which then have none.
        """
        vectors = [vector for vector in itertools.chain(*sent) if len(vector)]
        outgoing = [*(sum(map(len, to_rank)) for to_rank in sent), *[0] * (axis.size - len(sent))]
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
            part.split(list(sizes)) if sizes else ()
            for part, sizes in zip(values.split(incoming), lengths, strict=False)
        ]


def _parts(units: Sequence[UpdateUnit], buckets: Sequence[Bucket]) -> Mapping[UpdateUnit, Sequence[_Part]]:
    """Locate the shard of each unit in each of this rank's leaves, in order. A leaf may hold no rows of a unit."""
    spans = defaultdict[str, list[tuple[Bucket, TensorSpan]]](list)
    for bucket in buckets:
        for span in bucket.tensors():
            spans[span.name].append((bucket, span))
    experts = Counter[str]()
    for unit in units:
        experts[unit.name] += len(unit.experts or ())

    def part_of(unit: UpdateUnit, bucket: Bucket, span: TensorSpan) -> _Part:
        if not unit.experts:
            return _Part(bucket, span.start, span.stop)
        size = (span.stop - span.start) // experts[unit.name]
        start = span.start + unit.expert_offset * size
        return _Part(bucket, start, start + len(unit.experts) * size)

    return {unit: [part_of(unit, *place) for place in spans[unit.name]] for unit in units}
