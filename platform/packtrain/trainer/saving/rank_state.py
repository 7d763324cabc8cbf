"""A rank's master weights and optimiser slots, inside ZeRO's flat partitions, as slices of whole tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from torch import Tensor

from packtrain.layout.updates import Unit
from packtrain.trainer.engine.buckets import Bucket
from packtrain.trainer.engine.engine import Engine
from packtrain_models.boxes import Box, Slice
from packtrain_models.files.weights import SLICE_LIMIT
from packtrain_models.layers.execution import sharding_of
from packtrain_models.parameters import whole_slot_name
from packtrain_models.placement import even_split


class View(NamedTuple):
    slice: Slice
    tensors: dict[str, Tensor]  # by kind, in the slice's shape


def _views(engine: Engine, bucket: Bucket, elements: range) -> Iterator[View]:
    return views_of(bucket, engine.updater.state_of(bucket), elements)


def views_of(bucket: Bucket, flats: Mapping[str, Tensor], elements: range) -> Iterator[View]:
    """`flats` are as long as the rank's own part of the bucket's row. `elements` counts along the row, within that."""
    for member in bucket.members:
        start = max(elements.start, member.offset)
        stop = min(elements.stop, member.end)
        at = start - bucket.own.start
        for part in sharding_of(member.parameter).run(start - member.offset, stop - member.offset, SLICE_LIMIT):
            yield View(part, {kind: flat[at : at + part.box.size].view(part.box.shape) for kind, flat in flats.items()})
            at += part.box.size


def _whole_slot_views(unit: Unit, slots: Mapping[str, Tensor]) -> Iterator[View]:
    for slot, tensor in slots.items():
        own = Box.whole(tuple(tensor.shape))
        top = own.bottom // len(unit.experts) * unit.experts.start if unit.experts else 0
        own = own._replace(top=top, bottom=top + own.bottom)
        for box in own.run(0, own.size, SLICE_LIMIT):
            yield View(Slice(whole_slot_name(unit.name, slot), box), {slot: tensor.view(own.shape)[box.within(own)]})


def _buffer_views(engine: Engine) -> Iterator[View]:
    for name, tensor in engine.model.stored_buffers.items():
        whole = Box.whole(tuple(tensor.shape))
        for box in whole.run(0, whole.size, SLICE_LIMIT):
            yield View(Slice(name, box), {"weight": tensor.view(whole.shape)[box.within(whole)]})


def views_to_save(engine: Engine) -> list[View]:
    """This rank's share. Over all ranks, each value of each whole tensor comes exactly once."""
    mesh = engine.mesh
    views: list[View] = []
    for bucket in engine.buckets:
        if bucket.trains and bucket.kind.counts_on(mesh.tensor.index):
            share = range(bucket.own.start, bucket.own.stop)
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


def load_state(engine: Engine, fill: Callable[[View], None], steps: int, frozen_too: bool) -> None:
    """Fill what this rank holds, apart from quantised matrices, then make the working weights from it."""
    engine.zero.drop_gathered_weights()
    for bucket in engine.buckets:
        if bucket.trains or (frozen_too and not sharding_of(bucket.members[0].parameter).blocks):
            for view in _views(engine, bucket, range(bucket.own.start, bucket.own.stop)):
                fill(view)
    for unit, slots in engine.updater.whole_updates.slots.items():
        for view in _whole_slot_views(unit, slots):
            fill(view)
    for view in _buffer_views(engine):
        fill(view)
    engine.model.take_buffers()
    engine.updater.steps = steps
    engine.updater.publish_weights()
    engine.updater.wait_for_weights()
