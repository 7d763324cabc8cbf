"""Ranks with a fault built in. Each is what a rank runs in place of `packtrain.engine.rank:train`."""

import os
import time

from packtrain.engine import rank as ranks
from packtrain.engine.deepspeed_engine import Engine
from packtrain.engine.pipeline import Stage
from packtrain.engine.saver import Saver


def _before(owner, name, action):
    original = getattr(owner, name)

    def patched(self, *arguments):
        action(self)
        return original(self, *arguments)

    setattr(owner, name, patched)


def _in_iteration(number, action):
    _before(ranks.Rank, "iterate", lambda rank: rank.progress.iteration + 1 == number and action(rank))


def nan_on_one_rank(link, launch, seat):
    """In iteration 3, one gradient of the last rank is NaN."""

    def poison(rank):
        original = Stage.train

        def train(self, *arguments):
            Stage.train = original
            handle = rank.engine.model.blocks[0].down.weight.register_hook(
                lambda g: g if g is None else g * float("nan")
            )
            loss = original(self, *arguments)
            handle.remove()
            return loss

        Stage.train = train

    if seat.rank == launch.layout.world_size - 1:
        _in_iteration(3, poison)
    ranks.train(link, launch, seat)


def quick_loss_scale(link, launch, seat):
    ranks._SCALE_WINDOW = 2
    ranks.train(link, launch, seat)


def overlapping_as_on_cuda(link, launch, seat):
    from packtrain.engine import deepspeed_engine

    deepspeed_engine.OVERLAPPING.add("cpu")
    ranks.train(link, launch, seat)


def reports_its_engine(link, launch, seat):
    def report(engine):
        dtype = next(engine.model.parameters()).dtype
        link.send(
            {"stage": engine.inner.zero_optimization_stage(), "dtype": str(dtype), "ray": "ray" in os.sys.modules}
        )

    _before(Engine, "step", report)
    ranks.train(link, launch, seat)


def forgets_a_reduction(link, launch, seat):
    """The final norm's gradient is not summed over the group, as sequence parallelism needs."""
    from packtrain_models import layers

    summed = layers.sum_gradient
    layers.sum_gradient = lambda weight, group: (
        weight if layers.sharding_of(weight).slices[0].name == "model.norm.weight" else summed(weight, group)
    )
    ranks.train(link, launch, seat)


def stuck_then_bad_code(link, launch, seat):
    """On rank 1: a save that outlasts the time-out, which is no hang; a collective it never joins; later, a bug."""
    if seat.rank == 1 and launch.generation == 1:
        _before(Saver, "_write", lambda _: time.sleep(5))
        _in_iteration(7, lambda _: time.sleep(3600))
    if seat.rank == 1:
        _in_iteration(12, lambda _: {}["no such key"])
    ranks.train(link, launch, seat)
