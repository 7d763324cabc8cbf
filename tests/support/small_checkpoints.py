"""Checkpoints of one small tensor in two shards, written without training."""

import numpy as np

from packtrain.checkpoint.shards import write_shard
from packtrain.checkpoint.state import Progress, plan_shard
from packtrain_models.boxes import Box, Slice
from packtrain_models.parameters import TensorSpec

WHOLE = Box(0, 7, 0, 5)

TABLE = {"w": TensorSpec((7, 5))}

VALUES = dict(zip(TABLE["w"].kinds, np.arange(3 * 35, dtype=np.float32).reshape(3, 7, 5), strict=True))


def save(store, iteration, keep=3, commit=True):
    shards = []
    store.begin(iteration, "a")
    for rank, (start, stop) in enumerate([(0, 13), (13, 35)]):
        shard = plan_shard([Slice("w", box) for box in WHOLE.run(start, stop, 10)], TABLE)

        def values(number, kind, shard=shard):
            return VALUES[kind][shard.pieces[number].box.within(WHOLE)].tobytes()

        shards.append(write_shard(shard, values, store.shard_file(iteration, rank, "a")))
    if commit:
        store.commit(Progress(iteration), shards, {}, TABLE)
        store.prune(iteration, store.iterations()[-keep:])
