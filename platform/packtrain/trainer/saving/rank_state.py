"""A rank's master weights and optimiser slots, inside ZeRO's flat partitions, as slices of whole tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from torch import Tensor

from packtrain.trainer.engine.buckets import Bucket
from packtrain.trainer.engine.engine import Engine
from packtrain_models.layers import sharding_of
from packtrain_models.sharding import Slice, even_split
from packtrain_models.weights import SLICE_LIMIT


class View(NamedTuple):
    slice: Slice
    tensors: dict[str, Tensor]  # by kind, in the slice's shape


def _views(engine: Engine, bucket: Bucket, elements: range) -> Iterator[View]:
    """`elements` counts along the bucket's row, within the rank's own part."""
    flats = engine.optimizer.state_of(bucket)
    for member in bucket.members:
        start, stop = max(elements.start, member.offset), min(elements.stop, member.end)
        at = start - bucket.own.start
        for part in sharding_of(member.parameter).run(start - member.offset, stop - member.offset, SLICE_LIMIT):
            yield View(part, {kind: flat[at : at + part.box.size].view(part.box.shape) for kind, flat in flats.items()})
            at += part.box.size


def views_to_save(engine: Engine) -> list[View]:
    """This rank's share. Over all ranks, each value of each whole tensor comes exactly once."""
    mesh = engine.mesh
    views: list[View] = []
    for bucket in engine.buckets:
        if bucket.trains and bucket.sharding.counts_on(mesh.tensor.index):
            share = range(bucket.own.start, bucket.own.stop)
            if engine.zero.stage == 0:  # every replica has it all, so they share the work
                share = even_split(bucket.size, mesh.data.size, mesh.data.index)
            views += _views(engine, bucket, share)
    return views


def load_state(engine: Engine, fill: Callable[[View], None], steps: int, frozen_too: bool) -> None:
    """Fill what this rank holds, then make the working weights from it."""
    engine.zero.drop_gathered_weights()
    for bucket in engine.buckets:
        if bucket.trains or frozen_too:
            for view in _views(engine, bucket, range(bucket.own.start, bucket.own.stop)):
                fill(view)
    engine.optimizer.set_step_count(steps)
    engine.optimizer.publish_weights()
    engine.optimizer.wait_for_weights()
