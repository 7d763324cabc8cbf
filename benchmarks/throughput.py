"""Tokens/s and peak memory of `packtrain train` beside its baselines: same cores, weights, batches and precision.

    python -m benchmarks.throughput [CASE...] [--iterations 3] [--settings 2,eager 1,compiled]

A baseline's settings (a micro-batch size, and eager or compiled layers) first race each other, and the fastest then
takes turns with Packtrain. The losses must agree in every iteration. Both sides use torch's own matrix products, unless
PACKTRAIN_MATMUL=auto is set.
"""

import argparse
import contextlib
import functools
import os
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.turns import Contender, bare_ranks, matmuls, packtrain_train, race, spread
from benchmarks.workload import workload
from packtrain.data.order.samples import Samples
from packtrain.layout.ranks import Layout
from packtrain.tools.data import prepare
from tests.support.cluster import LOOPBACK, free_port

BASELINES = {
    "zero1": "Transformers + DeepSpeed ZeRO-1",
    "zero3": "Transformers + DeepSpeed ZeRO-3",
    "fsdp2": "Transformers + FSDP2",
    "tp": "Transformers + torch TP",
    "pp": "Transformers + torch pipelining",
}
# Packtrain's layout, its baseline, the workload, and other ways of running Packtrain to set beside it. All of a case's
# contenders are in memory at once.
CASES = {
    "dp2-zero1": ({"data": 2}, "zero1", {}, ["bare ranks"]),
    "dp2-zero3": ({"data": 2, "zero": 3}, "zero3", {}, []),
    "fsdp2": ({"data": 2, "zero": 3}, "fsdp2", {}, []),
    "tp2": ({"tensor": 2}, "tp", {}, ["DP2"]),
    "pp2": ({"pipeline": 2}, "pp", {"global_size": 4}, ["1F1B"]),
    "packed": ({"data": 2}, "zero1", {"packed": True}, []),
    "smollm2": ({"data": 2}, "zero1", {"preset": "smollm2-135m", "global_size": 2}, []),
    "transformers": ({"data": 2}, "zero1", {"implementation": "transformers"}, ["native"]),
    "gemma3": ({"data": 1}, "zero1", {"preset": "gemma3-270m", "global_size": 1}, []),
    "moe": ({"data": 2, "expert": 2}, "zero1", {"preset": "benchmark-moe"}, ["dense"]),
}
ONE_AT_A_TIME = ("gemma3",)  # even with one rank a side, they would not both fit in 24 GiB
# A micro-batch size, and eager or compiled layers. Where each micro-batch gathers weights, larger ones gain more.
# Under torch's TP, compiled layers fail in the backward pass.
SETTINGS = {"zero1": "1,eager 2,eager 2,compiled", "tp": "1,eager 2,eager"}
SETTINGS |= dict.fromkeys(("zero3", "fsdp2"), "2,eager 4,eager 4,compiled")
# For a pipeline, the schedule and each stage's layers. The output layer costs as much as four or five layers.
SETTINGS["pp"] = (
    "1,1F1B:5-1 1,1F1B:6-0 1,Interleaved1F1B:3-1-2-0 1,InterleavedZeroBubble:3-1-2-0 1,ZBVZeroBubble:0-3-3-0"
)
# Transformers' ways of computing experts. The third, batched_mm, copies an expert's matrices for each token. No
# more than two settings fit in 24 GiB at once.
SETTINGS["moe"] = "2,grouped_mm 2,eager"
SIBLINGS = {
    "1F1B": lambda name, recipe, scratch: packtrain_train(
        name, recipe.override({"parallel.schedule": "1f1b"}), scratch
    ),
    "bare ranks": bare_ranks,
    "native": lambda name, recipe, scratch: packtrain_train(
        name, recipe.override({"model.implementation": "native"}), scratch
    ),
    "dense": lambda name, _, scratch: packtrain_train(name, workload(scratch), scratch),
    "DP2": lambda name, recipe, scratch: packtrain_train(name, recipe.override({"parallel": {"data": 2}}), scratch),
}


def baseline(kind, setting, recipe, batches, sides=(LOOPBACK, LOOPBACK)):
    environment = {"MASTER_ADDR": sides[0].address, "MASTER_PORT": str(free_port())}
    ranks = Layout.of(recipe.parallel, recipe.parallel.replicas[1]).world_size
    environment |= {"WORLD_SIZE": str(ranks), "OMP_NUM_THREADS": str(2 // ranks)}
    contender = Contender((kind, setting), batches.with_name(f"{kind}-{setting}.jsonl"))
    arguments = kind, recipe.model.source, batches, recipe.optim.model_dump_json(), *setting.split(",")
    module = "benchmarks.pipeline_baseline" if kind == "pp" else "benchmarks.baseline"
    with contender.metrics.open("w") as out:
        for rank, side in zip("01"[:ranks], sides, strict=False):
            place = environment | {"RANK": rank, "LOCAL_RANK": rank, "GLOO_SOCKET_IFNAME": side.interface}
            contender.start("-m", module, *arguments, environment=place, stdout=out, prefix=side.prefix)
    return contender


def save_batches(recipe, scratch):
    data, size = prepare(recipe, on_cluster=False), recipe.batch.global_size
    rows = Samples(data.plan, data.root).train(range(data.iterations * size))
    names = "input_ids", "labels", "position_ids"
    arrays = {name: getattr(rows, name).reshape(data.iterations, size, -1) for name in names}
    np.savez(path := Path(scratch) / "batches.npz", **arrays)
    return path


def best_setting(kind, settings, recipe, batches):
    """From one timed iteration of each, on a global batch cut to what the largest micro-batch needs."""
    share = max(recipe.batch.global_size // (1 if kind == "tp" else 2), 1)
    settings = list(dict.fromkeys(f"{min(int(size), share)},{mode}" for size, mode in (s.split(",") for s in settings)))
    if len(settings) == 1:
        return settings[0]
    rows = 2 * max(int(setting.split(",")[0]) for setting in settings) // (2 if kind == "tp" else 1)
    rows = recipe.batch.global_size if kind == "pp" else rows  # the bubble depends on it
    np.savez(short := batches.with_name("short.npz"), **{k: v[:, :rows] for k, v in np.load(batches).items()})
    with contextlib.ExitStack() as stack:
        rates = race([stack.enter_context(baseline(kind, setting, recipe, short)) for setting in settings], 1, 1)
    print({setting: spread(rate) for (_, setting), rate in rates.items()}, file=sys.stderr, flush=True)
    return max(rates, key=lambda name: statistics.median(rates[name]))[1]


def run_case(name, scratch, iterations, settings):
    parallel, kind, shape, siblings = CASES[name]
    recipe = workload(scratch, **shape).override({"parallel": parallel})
    batches = save_batches(recipe, scratch)
    settings = settings or SETTINGS.get(name, SETTINGS[kind]).split()
    setting = settings[0] if name in ONE_AT_A_TIME else best_setting(kind, settings, recipe, batches)
    starts = [lambda: packtrain_train("ours", recipe, scratch), lambda: baseline(kind, setting, recipe, batches)]
    starts += [functools.partial(SIBLINGS[sibling], sibling, recipe, scratch) for sibling in siblings]
    contenders, rates = [], {}
    for heat in [[start] for start in starts] if name in ONE_AT_A_TIME else [starts]:
        with contextlib.ExitStack() as stack:
            running = [stack.enter_context(start()) for start in heat]
            rates |= race(running, 1, iterations, stack.enter_context(matmuls(scratch)))
        contenders += running
        print(f"the matmul rate was {statistics.harmonic_mean(rates['matmul']) / 1e9:.0f} GFLOP/s", file=sys.stderr)
    ours, *others = contenders
    records = ours.records()
    speed, memory = statistics.median(rates["ours"]), records[-1]["peak_memory_bytes"]
    flops = speed * 1e12 * records[-1]["tflops_per_device"] / records[-1]["tokens_per_s"]
    flops *= records[-1]["world_size"] / 2  # for each core
    matmul = statistics.harmonic_mean(rates["matmul"])
    for other in others:
        losses = ([record["loss"] for record in run[: 1 + iterations]] for run in (records, other.records()))
        if other.name != "dense":
            np.testing.assert_allclose(*losses, rtol=1e-4)
        label = other.name if other.name in siblings else f"{BASELINES[other.name[0]]} ({other.name[1]})"
        their_memory = other.records()[-1]["peak_memory_bytes"]
        print(
            f"| {name} | {label} | {spread(rates['ours'])} | {spread(rates[other.name])} | "
            f"{speed / statistics.median(rates[other.name]):.2f}x | "
            f"{memory / 2**30:.2f} / {their_memory / 2**30:.2f} GiB = {memory / their_memory:.2f}x | "
            f"{flops / matmul:.0%} of {matmul / 1e9:.0f} GFLOP/s |",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--iterations", type=int, default=3, help="timed, after one that is not")
    parser.add_argument("--settings", nargs="+", help="for every baseline, instead of its own")
    options = parser.parse_args()
    os.environ.setdefault("PACKTRAIN_MATMUL", "torch")
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    print("| case | baseline | our tokens/s | baseline's | ratio | peak memory | of the matmul rate |")
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.cases or CASES:
            run_case(name, scratch, options.iterations, options.settings)


if __name__ == "__main__":
    main()
