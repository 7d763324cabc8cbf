"""Ranks that cut the tests' samples into a few tiles. In `entries.py`'s many small ones, several leaves take long."""

import functools

from packtrain.trainer.main import train
from packtrain_models.devices.fast_paths import PLAIN
from packtrain_models.devices.sizes import CPU
from tests.support import entries


def _with_larger_tiles(link, launch, spec, then):
    CPU.tile_tokens = -(-launch.plan.run.longest_sample // (2 * launch.plan.layout.context))
    CPU.logit_columns = 97
    then(link, launch, spec)


def in_two_tiles(link, launch, spec, then=train):
    then = functools.partial(entries.in_small_tiles, then=functools.partial(_with_larger_tiles, then=then))
    entries.in_small_pieces(link, launch, spec, then)


def in_two_tiles_as_on_cuda(link, launch, spec):
    in_two_tiles(link, launch, spec, functools.partial(entries.overlapping_as_on_cuda, fast_paths=PLAIN))
