"""What `train.exact` costs, in tokens/s and peak memory at DP2. The contenders take turns on the same two cores.

python -m benchmarks.exact                                 # against the default mode
python -m benchmarks.exact benchmark --against CHECKOUT    # with exact_tensor 2, against that checkout's exact mode
python -m benchmarks.exact wide --against CHECKOUT         # the same at hidden size 2,048 with exact_tensor 8
"""

import argparse
import contextlib
import json
import os
import statistics
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import yaml

from benchmarks.turns import Contender, race, spread


class Comparison(NamedTuple):
    model: dict  # changes to the benchmark model's config
    global_size: int
    leaves: int
    target: float  # the least share of the other checkout's tokens/s


_WIDE = {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 16, "num_hidden_layers": 2}
COMPARISONS = {
    "benchmark": Comparison({}, 8, leaves=2, target=0.95),
    "wide": Comparison(_WIDE | {"head_dim": 128, "vocab_size": 8000}, 4, leaves=8, target=0.85),
}


def ranks_of(checkout, name, sections, scratch):
    """Start a recipe's ranks with the code of this checkout."""
    folder = Path(scratch) / name.replace(" ", "-")
    (path := folder.with_suffix(".yaml")).write_text(yaml.safe_dump(sections | {"run": {"dir": str(folder)}}))
    contender = Contender(name, path.with_suffix(".jsonl"))
    environment = {"PYTHONPATH": os.pathsep.join(str(checkout / part) for part in ("", "models", "platform"))}
    with contender.metrics.open("w") as out:
        return contender.start("-P", "-m", "benchmarks.bare", path, environment=environment, stdout=out)


def sections_of(comparison, scratch, seq_len):
    """Return a recipe with only keys that every release knows. Each sample is one document of random ids."""
    ids = np.random.default_rng(0).integers(0, 8000, (256, seq_len))
    (data := Path(scratch) / "ids.jsonl").write_text(
        "".join(json.dumps({"input_ids": row}) + "\n" for row in ids.tolist())
    )
    return {
        "model": {"preset": "benchmark", "config": comparison.model, "tokenizer": "bytes"},
        "data": {"sources": [str(data)], "seq_len": seq_len, "cache": f"{scratch}/cache"},
        "batch": {"global_size": comparison.global_size, "micro_size": 1},
        "parallel": {"data": 2},
        "optim": {"schedule": "constant", "warmup": 0},
        "train": {"iterations": 100, "device": "cpu"},
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", choices=COMPARISONS, default="benchmark")
    parser.add_argument("--against", type=Path, help="a checkout of an earlier release")
    parser.add_argument("--seq-len", type=int, default=1024)
    options = parser.parse_args()
    comparison, here = COMPARISONS[options.model], Path(__file__).parents[1]
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    if options.against:
        other = options.against.resolve(), "earlier exact", {"exact": True}
        ours = here, f"exact in {comparison.leaves} leaves", {"exact": True, "exact_tensor": comparison.leaves}
    else:
        other, ours = (here, "default", {}), (here, "exact", {"exact": True})
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        sections = sections_of(comparison, scratch, options.seq_len)
        both = [
            stack.enter_context(ranks_of(checkout, name, sections | {"train": sections["train"] | train}, scratch))
            for checkout, name, train in (other, ours)
        ]
        rates = race(both, 1, 3)
        for each in both:
            memory = each.records()[-1]["peak_memory_bytes"]
            print(f"{each.name}: {spread(rates[each.name])} tokens/s, {memory / 2**30:.2f} GiB")
    ratio = statistics.median(rates[ours[1]]) / statistics.median(rates[other[1]])
    print(f"{ratio:.3f}x the tokens/s of {other[1]}" + f"; the target is {comparison.target}x" * bool(options.against))


if __name__ == "__main__":
    main()
