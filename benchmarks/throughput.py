"""Tokens/s and peak memory of `packtrain train` beside its peers: same cores, weights, batches and precision.

    python -m benchmarks.throughput [CASE...] [--iterations 3] [--settings 1,eager 2,eager 1,compiled]

Each peer runs once in each setting (a micro-batch size, and eager or compiled layers), all in turns with Packtrain,
and its fastest counts. The losses must agree in every iteration.
"""

import argparse
import contextlib
import os
import socket
import statistics
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.turns import Contender, matmuls, packtrain_train, race, spread
from benchmarks.workload import workload
from packtrain.data.samples import Samples
from packtrain.sdk.data import prepare

PEERS = {
    "zero1": "Transformers + DeepSpeed ZeRO-1",
    "zero3": "Transformers + DeepSpeed ZeRO-3",
    "fsdp2": "Transformers + FSDP2",
    "tp": "Transformers + torch TP",
}
# Packtrain's layout, its peer, and the workload.
CASES = {
    "dp2-zero1": ({"data": 2}, "zero1", {}),
    "dp2-zero3": ({"data": 2, "zero": 3}, "zero3", {}),
    "dp2-fsdp2": ({"data": 2, "zero": 3}, "fsdp2", {}),
    "tp2": ({"tensor": 2}, "tp", {}),
    "packed": ({"data": 2}, "zero1", {"packed": True}),
    "smollm2": ({"data": 2}, "zero1", {"preset": "smollm2-135m", "global_size": 2}),
}


def peer(kind, setting, recipe, batches):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        environment = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    environment |= {"GLOO_SOCKET_IFNAME": "lo", "WORLD_SIZE": "2", "OMP_NUM_THREADS": "1"}
    contender = Contender(setting, batches.with_name(f"{kind}-{setting}.jsonl"))
    arguments = kind, recipe.model.source, batches, recipe.optim.model_dump_json(), *setting.split(",")
    with contender.metrics.open("w") as out:
        for rank in "01":
            place = {"RANK": rank, "LOCAL_RANK": rank}
            contender.start("-m", "benchmarks.peer", *arguments, environment=environment | place, stdout=out)
    return contender


def save_batches(recipe, scratch):
    data, size = prepare(recipe, on_cluster=False), recipe.batch.global_size
    rows = Samples(data.plan, data.root).train(range(data.iterations * size))
    names = "input_ids", "labels", "position_ids"
    arrays = {name: getattr(rows, name).reshape(data.iterations, size, -1) for name in names}
    np.savez(path := Path(scratch) / "batches.npz", **arrays)
    return path


def run_case(name, scratch, iterations, settings):
    parallel, kind, shape = CASES[name]
    recipe = workload(scratch, **shape).override({"parallel": parallel})
    batches = save_batches(recipe, scratch)
    with contextlib.ExitStack() as stack:
        ours = stack.enter_context(packtrain_train("ours", recipe, scratch))
        peers = {setting: stack.enter_context(peer(kind, setting, recipe, batches)) for setting in settings}
        rates = race([ours, *peers.values()], 1, iterations, stack.enter_context(matmuls(scratch)))
    records, best = ours.records(), max(peers, key=lambda setting: statistics.median(rates[setting]))
    for contender in peers.values():
        losses = ([record["loss"] for record in run[: 1 + iterations]] for run in (records, contender.records()))
        np.testing.assert_allclose(*losses, rtol=1e-4)
    speed, memory = statistics.median(rates["ours"]), records[-1]["peak_memory_bytes"]
    their_memory = peers[best].records()[-1]["peak_memory_bytes"]
    flops = speed * 1e12 * records[-1]["tflops_per_device"] / records[-1]["tokens_per_s"]
    print({setting: spread(rates[setting]) for setting in peers}, f"matmul: {statistics.median(rates['matmul']):.3g}")
    print(
        f"| {name} | {PEERS[kind]} ({best}) | {spread(rates['ours'])} | {spread(rates[best])} | "
        f"{speed / statistics.median(rates[best]):.2f}x | {memory / 2**30:.2f} / {their_memory / 2**30:.2f} GiB = "
        f"{memory / their_memory:.2f}x | {flops / statistics.median(rates['matmul']):.0%} |",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--iterations", type=int, default=3, help="timed, after one that is not")
    parser.add_argument("--settings", nargs="+", default=["1,eager", "2,eager", "1,compiled"])
    options = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    print("| case | peer | our tokens/s | peer's | ratio | peak memory | of the matmul rate |")
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.cases or CASES:
            run_case(name, scratch, options.iterations, options.settings)


if __name__ == "__main__":
    main()
