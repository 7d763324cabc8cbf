"""The memory that writing a shard and exporting take, and the bookkeeping of Llama 3.1 70B on 512 ranks.

python -m benchmarks.scale_checkpoints
"""

import functools
import os
import pickle
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks.scale_data import fresh
from packtrain.checkpoint.model_folder import ModelFolderContents, write_model
from packtrain.checkpoint.shards import StateReader, write_shard
from packtrain.checkpoint.state import Progress, SavedState, plan_shard
from packtrain.checkpoint.store import MANIFEST, CheckpointStore
from packtrain.layout.ranks import Layout
from packtrain.layout.stages import stage_layers
from packtrain.node.host import peak_resident_memory
from packtrain.storage.location import Location
from packtrain.trainer.engine.buckets import group_parameters
from packtrain_models.boxes import Box, Slice
from packtrain_models.devices.sizes import CUDA
from packtrain_models.families.presets import PRESETS
from packtrain_models.files.weights import SLICE_LIMIT
from packtrain_models.layers.collectives import TensorGroup
from packtrain_models.layers.execution import Execution, sharding_of
from packtrain_models.layers.model import StagePart
from packtrain_models.registry import build_model, read_config
from tests.support.object_store import CREDENTIALS, metered, object_store


def write_zeros(config, file):
    """One shard with all of the model. Returns it, and the memory that writing it added."""
    boxes = ((name, Box.whole(spec.shape)) for name, spec in config.parameters.items())
    slices = [Slice(name, part) for name, box in boxes for part in box.run(0, box.size, SLICE_LIMIT)]
    shard, zeros = plan_shard(slices, config.parameters), memoryview(bytes(4 * SLICE_LIMIT))
    (file.parent / "warm").write(zeros.tobytes())
    before, lengths = peak_resident_memory(), [piece.length for piece in shard.slices()]
    return write_shard(shard, lambda number, _: zeros[: lengths[number]], file), peak_resident_memory() - before


def export(store, scratch):
    checkpoint, before = store.open(1), peak_resident_memory()
    write_model(ModelFolderContents.of(checkpoint), Path(scratch), "bf16")
    return peak_resident_memory() - before


def memory(bucket, scratch):
    for layers in (1, 14):  # about 0.2 and 2 GiB
        config = read_config(PRESETS["llama2-7b"] | {"num_hidden_layers": layers, "vocab_size": 4000} | _NARROW)
        store = CheckpointStore(bucket / f"layers-{layers}")
        shard, writing = fresh(write_zeros, config, store.shard_file(1, 0, "a"))
        store.commit(Progress(1), [shard], {"config": config.to_hf(), "token_ids": {}}, config.parameters)
        largest, exporting = 4 * max(spec.size for spec in config.parameters.values()), fresh(export, store, scratch)
        print(
            f"a shard of {shard.size / 2**30:.2f} GiB: {writing >> 20} MiB more to write it, and {exporting >> 20} MiB "
            f"to export it (its largest tensor has {largest >> 20} MiB)",
            flush=True,
        )


_NARROW = {"hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 8, "num_key_value_heads": 8}


@functools.cache
def buckets_of(config, tp, pp, tensor_rank, stage):
    with torch.device("meta"):
        execution, layers = Execution(TensorGroup(tensor_rank, tp)), stage_layers(config, pp, 8192)[stage]
        return group_parameters(
            build_model(config, execution, StagePart(layers, stage == 0, stage == pp - 1)), CUDA.bucket_elements
        )


def slices_of(config, layout, rank, to_save):
    """A rank's part of each bucket under ZeRO-1, less the padding."""
    place = layout.place_of(rank)
    for bucket in buckets_of(config, layout.tensor, layout.pipeline, place["tensor"].rank, place["pipeline"].rank):
        share = -(-sum(each.numel() for each in bucket) // layout.data)
        start = place["data"].rank * share
        for sharding in map(sharding_of, bucket):
            if not to_save or sharding.kind.counts_on(place["tensor"].rank):
                yield from sharding.run(max(start, 0), min(start + share, sharding.size), SLICE_LIMIT)
            start -= sharding.size


def requests_to_resume(config, state, layout, rank):
    requests = []

    def read_at(location, _, length):
        requests.append((location, length))
        return bytes(length)

    reader, wanted = StateReader(state, read_at), 0
    for name, box in slices_of(config, layout, rank, to_save=False):
        wanted += sum(reader.read(name, box, kind).nbytes for kind in config.parameters[name].kinds)
    # Each shard that it reads from is opened with one request, and has its checksums read with another.
    return len(requests) + 2 * len(dict(requests)), sum(length for _, length in requests) / wanted


def bookkeeping(bucket, meter, scratch):
    config = read_config(PRESETS["llama2-70b"] | {"vocab_size": 128256})  # Llama 3.1 70B differs only in that
    for layout in (Layout(8, 4, 2), Layout(8, 4, 16)):
        planned = (
            plan_shard(list(slices_of(config, layout, n, True)), config.parameters) for n in range(layout.world_size)
        )
        shards = [replace(each, location=f"rank-{n}", checksum=1 << 63) for n, each in enumerate(planned)]
        store = CheckpointStore(Location.of(scratch) / str(layout.data))
        started = time.process_time()
        store.commit(Progress(1), shards, {}, config.parameters)
        committing = time.process_time() - started
        for shard in shards:
            with open((store.folder(1) / shard.location).path, "wb") as file:
                file.truncate(shard.size)
        started = time.process_time()
        state = store.open(1).state
        opening, before = time.process_time() - started, meter.requests
        CheckpointStore(bucket / str(layout.data)).commit(Progress(1), shards, {}, config.parameters)
        unchecked = SavedState(state.progress, tuple(replace(each, checksum=None) for each in shards), None)
        resumed = [requests_to_resume(config, unchecked, Layout(4, 8, 16), rank) for rank in (0, 205, 511)]
        print(
            f"{layout}: a manifest of {(store.folder(1) / MANIFEST).size() / 1e6:.1f} MB, with "
            f"{sum(len(each.pieces) for each in shards):,} pieces for {sum(len(each.slices()) for each in shards):,} "
            f"slices; the driver takes {committing:.2f} s and {meter.requests - before} requests to commit it, "
            f"{opening:.2f} s to open it, and sends {len(pickle.dumps(state)) / 1e6:.1f} MB; a rank's shard has up to "
            f"{max(each.size for each in shards) / 1e9:.1f} GB; to resume at TP4 x PP8 x DP16 a rank makes up to "
            f"{max(count for count, _ in resumed):,} requests and reads "
            f"{max(more for _, more in resumed):.2f}x its state",
            flush=True,
        )


def main():
    os.environ.update(CREDENTIALS)
    with tempfile.TemporaryDirectory() as scratch, object_store() as store, metered(store) as (bucket, meter):
        bookkeeping(bucket, meter, scratch)
        memory(store.bucket, scratch)


if __name__ == "__main__":
    main()
