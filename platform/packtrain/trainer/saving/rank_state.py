"""A rank's master weights and optimiser slots, inside ZeRO's flat partitions, as slices of whole tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from torch import Tensor

from packtrain.layout.updates import UpdateUnit
from packtrain.trainer.engine.buckets import Bucket
from packtrain.trainer.engine.engine import Engine
from packtrain_models.boxes import Box, Slice
from packtrain_models.files.weights import SLICE_LIMIT
from packtrain_models.layers.execution import sharding_of
from packtrain_models.parameters import whole_slot_name
from packtrain_models.placement import even_split


class StateView(NamedTuple):
    """Pairs a slice of one of the table's tensors with views of the rank's live state for that slice."""

    slice: Slice
    tensors: dict[str, Tensor]  # the weight and each slot, by name, in the slice's shape


def _views(engine: Engine, bucket: Bucket, elements: range) -> Iterator[StateView]:
    return views_of(bucket, engine.updater.state_of(bucket), elements)


def views_of(bucket: Bucket, flats: Mapping[str, Tensor], elements: range) -> Iterator[StateView]:
    """Yield views into `flats`, which are as long as the rank's partition of the bucket.

    `elements` counts from the start of the bucket's flat buffer, and must lie within the partition.
    """
    for member in bucket.members:
        start = max(elements.start, member.offset)
        stop = min(elements.stop, member.end)
        at = start - bucket.partition.start
        for part in sharding_of(member.parameter).run(start - member.offset, stop - member.offset, SLICE_LIMIT):
            yield StateView(
                part, {kind: flat[at : at + part.box.size].view(part.box.shape) for kind, flat in flats.items()}
            )
            at += part.box.size


def _whole_slot_views(unit: UpdateUnit, slots: Mapping[str, Tensor]) -> Iterator[StateView]:
    for slot, tensor in slots.items():
        local_box = Box.whole(tuple(tensor.shape))
        top = local_box.bottom // len(unit.experts) * unit.experts.start if unit.experts else 0
        local_box = local_box._replace(top=top, bottom=top + local_box.bottom)
        for box in local_box.run(0, local_box.size, SLICE_LIMIT):
            yield StateView(
                Slice(whole_slot_name(unit.name, slot), box),
                {slot: tensor.view(local_box.shape)[box.within(local_box)]},
            )


def _buffer_views(engine: Engine) -> Iterator[StateView]:
    for name, tensor in engine.model.stored_buffers.items():
        full_box = Box.whole(tuple(tensor.shape))
        for box in full_box.run(0, full_box.size, SLICE_LIMIT):
            yield StateView(Slice(name, box), {"weight": tensor.view(full_box.shape)[box.within(full_box)]})


def views_to_save(engine: Engine) -> list[StateView]:
    """Return the share of the state that this rank saves. Over all ranks, each value comes exactly once."""
    mesh = engine.mesh
    views: list[StateView] = []
    for bucket in engine.buckets:
        if bucket.trains and bucket.kind.counts_on(mesh.tensor.index):
            share = range(bucket.partition.start, bucket.partition.stop)
            if engine.zero.stage == 0:  # every replica has it all, so they share the work
                holders = mesh.holders[bucket.kind.holder_axes]
                share = even_split(bucket.size, holders.size, holders.index)
            views += _views(engine, bucket, share)
    for unit, slots in engine.updater.whole_updates.slots.items():
        is_a_mirror = engine.model.config.parameters[unit.name].layer == "input" and not mesh.is_first_stage
        views += () if is_a_mirror else _whole_slot_views(unit, slots)
    if mesh.rank == 0:
        views += _buffer_views(engine)
    return views


def load_state(engine: Engine, fill: Callable[[StateView], None], updates: int, frozen_too: bool) -> None:
    """Fill what this rank holds, apart from quantised matrices, then make the working weights from it."""
    engine.zero.drop_gathered_weights()
    for bucket in engine.buckets:
        if bucket.trains or (frozen_too and not sharding_of(bucket.members[0].parameter).blocks):
            for view in _views(engine, bucket, range(bucket.partition.start, bucket.partition.stop)):
                fill(view)
    for unit, slots in engine.updater.whole_updates.slots.items():
        for view in _whole_slot_views(unit, slots):
            fill(view)
    for view in _buffer_views(engine):
        fill(view)
    engine.model.take_buffers()
    engine.updater.steps = updates
    engine.updater.publish_weights()
    engine.updater.wait_for_weights()
