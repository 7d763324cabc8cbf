"""`packtrain plan`'s predictions beside measurements on this machine, and beside two published GPU figures.

    python -m benchmarks.plan [--published-only]

The CPU rates in the speed model were fitted on the benchmark model at DP2 and ZeRO-1; no case here has its shape.
This machine's speed drifts, so each case takes turns with bare products, whose rate the prediction is given.
"""

import argparse
import contextlib
import os
import statistics
import tempfile
import time

from benchmarks.turns import bare_ranks, matmuls, race
from benchmarks.workload import workload
from packtrain import Recipe
from packtrain.layout.gpus import named_gpu
from packtrain.layout.speed_model import Hardware
from packtrain.model.files import model_config
from packtrain.node.host import total_memory
from packtrain.tools.plan.layouts import as_written

NAMES = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"
SHAPES = {"S": (256, 704, 8, 4, 4), "M": (768, 2048, 4, 12, 4), "L": (1024, 2816, 6, 16, 8)}
# Shape, sequence length, global batch, layout, and any other keys.
CASES = [
    ("S", 512, 8, {"data": 2, "zero": 1}, {}),
    ("S", 256, 16, {"pipeline": 2}, {}),
    ("M", 512, 4, {"tensor": 2}, {}),
    ("M", 256, 8, {"data": 2, "zero": 2}, {}),
    ("M", 512, 4, {"data": 2, "zero": 0}, {"memory.recompute": "full"}),
    ("M", 256, 8, {"tensor": 2, "data": 2}, {}),
    ("L", 512, 2, {"tensor": 2, "sequence": True}, {"memory.recompute": "selective"}),
    ("L", 256, 4, {"data": 2, "zero": 3}, {}),
]
TITAN = {"model.preset": "llama3.1-8b", "data.seq_len": 8192, "batch": {"global_size": 16, "micro_size": 2}}
TITAN |= {"parallel": {"data": 8, "zero": 3}, "memory.recompute": "selective"}
MEGATRON = {"model.preset": "llama2-13b", "data.seq_len": 2048, "batch": {"global_size": 2048}}
MEGATRON |= {"parallel": {"tensor": 2, "data": 16, "sequence": True}, "train.compile": False}
# Tokens/s for each GPU. Megatron-LLaMA's 180 TFLOP/s are 10 billion tokens in 40.3 hours on its 32.
PUBLISHED = [
    ("Megatron-LLaMA, LLaMA-13B", MEGATRON, "A100-80GB", 4, 1e10 / 40.3 / 3600 / 32),
    ("torchtitan, Llama 3.1 8B", TITAN | {"train.compile": False}, "H100", 1, 5762),
    ("torchtitan, compiled", TITAN, "H100", 1, 6667),
]


def published():
    for name, overrides, gpu, nodes, theirs in PUBLISHED:
        recipe = Recipe.load("llama2-13b", {"memory": {}} | overrides)
        ours = as_written(recipe, model_config(recipe.model), Hardware.of_gpus(named_gpu(gpu), nodes, 8, "auto", None))
        rate = ours["tokens_per_s_per_device"]
        print(f"| {name} | {theirs:,.0f} | {rate:,.0f} | {rate / theirs - 1:+.0%} | MFU {ours['mfu']:.0%} |")


def measured(scratch):
    base = workload(scratch).override({"data.sources": "builtin:python-docs"})
    for shape, seq_len, batch, parallel, more in CASES:
        model = {"preset": "benchmark", "config": dict(zip(NAMES, SHAPES[shape], strict=True)) | {"vocab_size": 8192}}
        settings = {"model": model, "data.seq_len": seq_len, "batch.global_size": batch, "parallel": parallel}
        recipe = base.override(settings | more | {"run.dir": f"{scratch}/{time.time_ns()}"})
        with contextlib.ExitStack() as stack:
            ranks = stack.enter_context(bare_ranks("ranks", recipe, scratch))
            rates = race([ranks], 1, 3, stack.enter_context(matmuls(scratch)))
        hardware = Hardware.of_cpus("", statistics.harmonic_mean(rates["matmul"]), 1, 2, total_memory(), "fp32", None)
        predicted, last = as_written(recipe, model_config(recipe.model), hardware), ranks.records()[-1]
        seconds, memory = last["tokens"] / statistics.median(rates["ranks"]), last["peak_memory_bytes"]
        time_ratio, memory_ratio = predicted["seconds"]["total"] / seconds, predicted["memory_bytes"]["total"] / memory
        print(
            f"| {shape}, {batch} x {seq_len} | {predicted['layout']}, ZeRO-{recipe.parallel.zero}, "
            f"recompute {recipe.memory.recompute} | {seconds:.2f} s | {time_ratio - 1:+.0%} | "
            f"{memory / 2**30:.2f} GiB | {memory_ratio - 1:+.0%} |",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--published-only", action="store_true")
    options = parser.parse_args()
    published()
    if not options.published_only:
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
        with tempfile.TemporaryDirectory() as scratch:
            measured(scratch)


if __name__ == "__main__":
    main()
