"""Long samples: on real CPU ranks, in the data pipeline, and traced for H100s.

python -m benchmarks.long_context [activations] [speed] [longest] [data] [600k] [4m] [16m]
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.memory import GIB, apart
from benchmarks.turns import bare_ranks, race, spread
from packtrain import Recipe
from packtrain.data.order.samples import Samples
from packtrain.node.host import peak_resident_memory
from packtrain.tools.data import prepare
from packtrain.tools.plan.command import plan
from packtrain_models.families.presets import PRESETS

SHORTER_BENCHMARK = PRESETS["benchmark"] | {"num_hidden_layers": 2, "vocab_size": 8000}
WINDOWED = {
    "model_type": "mistral",
    "vocab_size": 131072,
    "hidden_size": 128,
    "intermediate_size": 512,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "sliding_window": 512,
}
# GPUs, tokens and further settings.
TRACES = {
    "600k": (1, 600 << 10, {"parallel": {}, "memory.offload": True}),
    "4m": (8, 4 << 20, {"parallel": {"context": 8, "zero": 2}}),
    "16m": (32, 16 << 20, {"parallel": {"context": 32, "zero": 2}}),
}


def on_whole_documents(scratch, config, seq_len, samples, **overrides):
    rows = np.random.default_rng(0).integers(0, config["vocab_size"], (2, seq_len)).tolist()
    (data := Path(scratch) / f"{seq_len}.jsonl").write_text("".join(json.dumps({"input_ids": x}) + "\n" for x in rows))
    return Recipe(
        model={"config": config, "tokenizer": "bytes"},
        data={"sources": [data], "seq_len": seq_len, "cache": Path(scratch) / "cache"},
        batch={"global_size": samples, "micro_size": 1},
        train={"iterations": 100, "device": "cpu"},
        run={"dir": Path(scratch) / f"run-{time.time_ns()}"},
    ).override(overrides)


def activations(scratch):
    from tests.support.bare import Bare

    bare, kept = Bare(), {}
    for context in (1, 4):
        recipe = on_whole_documents(scratch, SHORTER_BENCHMARK, 8192, 1, **{"parallel.context": context})
        others = bare.train(recipe, entry="benchmarks.memory:one_forward").others
        kept[context] = max(each["bytes"] for each in others if isinstance(each, dict))
    print(f"activations: {kept[4] >> 20} MiB at context 4 against {kept[1] >> 20}: {kept[4] / kept[1]:.2f}x")


def speed(scratch):
    recipe = on_whole_documents(scratch, SHORTER_BENCHMARK, 8192, 2)
    with (
        bare_ranks("context", recipe.override({"parallel.context": 2}), scratch) as shared,
        bare_ranks("data", recipe.override({"parallel.data": 2}), scratch) as apiece,
    ):
        rates = race([shared, apiece], 1, 3)
    np.testing.assert_allclose(*([each["loss"] for each in run.records()[:4]] for run in (shared, apiece)), rtol=1e-4)
    ratio = statistics.median(rates["context"]) / statistics.median(rates["data"])
    print(f"tokens/s: {spread(rates['context'])} at context 2 against {spread(rates['data'])} at DP2: {ratio:.2f}x")


def longest_in_transformers(limit):
    """Ever longer samples in one process, until its peak is over the limit. Returns the first length that is."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**WINDOWED)).train()
    model.gradient_checkpointing_enable()
    adam, length = torch.optim.AdamW(model.parameters(), fused=True), 3072
    while peak_resident_memory() <= limit:
        length += 512
        ids = torch.randint(WINDOWED["vocab_size"], (1, length))
        model(ids, labels=ids, use_cache=False).loss.backward()
        adam.step()
        adam.zero_grad()
    return length


def longest(scratch):
    """Packtrain's own limit would take hours, so it trains 8 times the length that Transformers cannot."""
    from tests.support.bare import Bare

    theirs = apart(longest_in_transformers, 8 * GIB)
    settings = {"memory.recompute": "full", "train.iterations": 1}
    (record,) = Bare().train(on_whole_documents(scratch, WINDOWED, 8 * theirs, 1, **settings)).records
    peak = record["peak_memory_bytes"] / GIB
    print(f"Transformers passes 8 GiB at {theirs:,} tokens; Packtrain trains {record['tokens']:,} in {peak:.2f} GiB")


def data(scratch):
    """Conversations, since those are packed whole."""
    draw, source = np.random.default_rng(0), Path(scratch) / "chats.jsonl"
    lengths = np.ceil(draw.lognormal(6, 1, 30000)).astype(int)
    source.write_text(
        "".join(json.dumps({"prompt": str(n), "completion": "a" * x}) + "\n" for n, x in enumerate(lengths))
    )
    for seq_len in (4096, 4 << 20):
        settings = {"data.sources": [source], "data.validation": 0.1}
        recipe, started = (
            on_whole_documents(scratch, WINDOWED, 8, 1).override(settings | {"data.seq_len": seq_len}),
            time.time(),
        )
        prepared = prepare(recipe, on_cluster=False)
        packed = time.time()
        Samples(prepared.plan, prepared.root).validation([0])
        read = time.time()
        (path := Path(scratch) / "recipe.yaml").write_text(recipe.to_yaml())
        subprocess.run([sys.executable, "-m", "packtrain", "data", "show", path], stdout=subprocess.DEVNULL, check=True)
        print(
            f"{seq_len:,} tokens a sample: preparing {packed - started:.1f} s, reading a validation sample "
            f"{read - packed:.2f} s, data show {time.time() - read:.1f} s"
        )


def traced(gpus, seq_len, settings):
    usual = {"model.preset": "llama3.1-8b", "memory.offload_activations": True, "batch.global_size": 1}
    recipe = Recipe.load("llama3.1-8b-128k", usual | {"data.seq_len": seq_len} | settings)
    result = plan(recipe, "H100", -(-gpus // 8), min(gpus, 8), None, trace=True)
    trace, host = result["trace"], result["recipe"]["host_bytes"]
    print(
        f"| {seq_len:,} | {trace['layout']} | {trace['peak_bytes'] / GIB:.1f} | {trace['estimated_bytes'] / GIB:.1f} | "
        f"fits: {trace['fits']} | a rank pins {trace['pinned_host_bytes'] / GIB:,.0f} | a node needs "
        f"{host['required'] / GIB:,.0f} | {trace['host_waits']} waits | {trace['problems']} |",
        flush=True,
    )


def main():
    cases = {each.__name__: each for each in (activations, speed, longest, data)}
    with tempfile.TemporaryDirectory() as scratch:
        for name in sys.argv[1:] or [*cases, *TRACES]:
            traced(*TRACES[name]) if name in TRACES else cases[name](scratch)


if __name__ == "__main__":
    main()
