"""Kernel launches, memory traffic and host waits of one micro-batch on the GPU paths that are not plain LLaMA layers.

    python -m benchmarks.gpu_paths [CASE ...] [--functions]

Each case is a published model's layers at their real widths, traced on one card. The figures are for one more
micro-batch in an iteration, so they leave out the optimiser. `--functions` also lists the busiest functions.
"""

import argparse
import contextlib
from collections import Counter
from typing import NamedTuple
from unittest import mock

import torch

from packtrain import Recipe
from packtrain.layout.gpus import named_gpu
from packtrain.layout.ranks import Layout
from packtrain.model.trained import trained_config
from packtrain.node.fork_server import ForkServer
from packtrain.tools.plan.trace import tracing
from packtrain_models.batch_builder import build_batch
from packtrain_models.families.presets import PRESETS

DOCUMENTS = 40
_FIELDS = ("launches", "traffic_bytes", "flops")


class Case(NamedTuple):
    config: dict
    gpu: str = "H100"
    seq_len: int = 4096
    parallel: dict = {}  # noqa: RUF012
    is_packed: bool = False  # whether a sample has `DOCUMENTS` documents, and not one


# A small vocabulary keeps the output layer out of the figures.
_TWO_LAYERS = {
    "num_hidden_layers": 2,
    "vocab_size": 1024,
    **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id")),
}
GPT_OSS_20B = {"model_type": "gpt_oss", "num_local_experts": 32, **_TWO_LAYERS}
GEMMA_2_2B = {"model_type": "gemma2", **_TWO_LAYERS}
QWEN3_30B = PRESETS["qwen3-30b-a3b"] | _TWO_LAYERS
QWEN3_5_9B = {"model_type": "qwen3_5_text", "layer_types": ["linear_attention", "full_attention"], **_TWO_LAYERS}
NEMOTRON_H_8B = {"model_type": "nemotron_h", "layers_block_type": ["mamba", "attention"], **_TWO_LAYERS}
CASES = {
    "sinks": Case(GPT_OSS_20B, seq_len=8192),
    "sinks-context": Case(GPT_OSS_20B, seq_len=16384, parallel={"context": 2}),
    "cap": Case(GEMMA_2_2B, seq_len=8192),
    "cap-context": Case(GEMMA_2_2B, seq_len=16384, parallel={"context": 2}),
    "experts-a100": Case(QWEN3_30B, "A100"),
    "experts-a100-32": Case(QWEN3_30B | {"num_experts": 32}, "A100"),
    "experts-5090": Case(QWEN3_30B, "RTX 5090"),
    "experts-h100": Case(QWEN3_30B),
    "experts-h100-spread": Case(QWEN3_30B, parallel={"data": 8, "expert": 8}),
    "delta-rule": Case(QWEN3_5_9B, is_packed=True),
    "mamba": Case(NEMOTRON_H_8B, is_packed=True),
}


def trace_of_many_documents(link, descriptors, plan, *arguments):
    from packtrain.tools.plan.trace import traced_rank

    def samples(plan, rows, _):
        length = plan.run.recipe.data.seq_len
        positions = (torch.arange(length) % -(-length // DOCUMENTS)).expand(rows, -1)
        return build_batch(positions, positions, positions)

    traced_rank._full_samples = samples
    traced_rank.trace(link, descriptors, plan, *arguments)


def one_micro_batch(case, server):
    """Return its counts by function and field, its host waits, and the peak memory in bytes."""
    traces = []
    for count in (1, 2):
        recipe = Recipe(
            model={"config": case.config},
            data={"sources": ["unread.jsonl"], "seq_len": case.seq_len},
            batch={"global_size": count * case.parallel.get("data", 1), "micro_size": 1},
            parallel=case.parallel,
            train={"iterations": 1},
        )
        layout = Layout.of(recipe.parallel, recipe.parallel.replicas[1])
        entry = "benchmarks.gpu_paths:trace_of_many_documents" if case.is_packed else tracing._ENTRY
        with mock.patch.object(tracing, "_ENTRY", entry):
            traces.append(tracing.trace(recipe, trained_config(recipe), layout, 1, "bf16", named_gpu(case.gpu), server))
    first, second = (
        Counter({(each["function"], field): each[field] for each in trace["work"] for field in _FIELDS})
        for trace in traces
    )
    return second - first, traces[1]["host_waits"] - traces[0]["host_waits"], traces[1]["peak_bytes"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--functions", action="store_true")
    options = parser.parse_args()
    print("| case | launches | traffic, GB | host waits | peak, GiB |")
    with contextlib.closing(ForkServer("cpu")) as server:
        for name in options.cases or CASES:
            work, waits, peak = one_micro_batch(CASES[name], server)
            launches, traffic = (sum(n for (_, own), n in work.items() if own == field) for field in _FIELDS[:2])
            print(f"| {name} | {launches:,} | {traffic / 1e9:.1f} | {waits} | {peak / 2**30:.1f} |", flush=True)
            functions = sorted({function for function, _ in work}, key=lambda each: -work[each, "traffic_bytes"])
            for each in functions[:24] * options.functions:
                print(f"    {each}: {work[each, 'launches']:,} launches, {work[each, 'traffic_bytes'] / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
