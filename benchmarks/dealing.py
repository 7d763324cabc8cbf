"""The slowest of 64 simulated replicas of 4 rows each, when rows are dealt in order and when they are dealt by cost.

    python -m benchmarks.dealing [--iterations 20]

The documents are the source files of the installed packages, tokenised by SmolLM2's tokenizer and packed into samples
of 32,768 tokens by the real data pipeline. A row's cost is Llama 3.1 8B's, from the row that was really read. The deal
sees only the outlines that a rank looks up. No deal beats the bound, however many rows it gives a replica.
"""

import argparse
import json
import statistics
import sysconfig
import tempfile
import time
from pathlib import Path

from packtrain import Recipe
from packtrain.data.order.samples import Samples
from packtrain.layout.dealing import micro_batches_by_cost, row_cost
from packtrain.layout.ranks import micro_batches
from packtrain.tools.data import prepare
from packtrain_models.config import IGNORE
from packtrain_models.families.presets import PRESETS
from packtrain_models.registry import read_config

REPLICAS, ROWS, SEQ_LEN = 64, 4, 32768
CORPUS_BYTES = 80e6


def best_possible(costs):
    """A lower bound. Either every replica has as many rows, or one has more."""
    ordered = sorted(costs)
    even, uneven = ordered[-1] + sum(ordered[: ROWS - 1]), sum(ordered[: ROWS + 1])
    return max(sum(costs) / REPLICAS, ordered[-1], min(even, uneven))


def write_corpus(path):
    with path.open("w") as out:
        for file in sorted(Path(sysconfig.get_path("purelib")).rglob("*.py"))[::3]:
            if text := file.read_text(errors="replace").strip():
                print(json.dumps({"text": text}), file=out)
            if out.tell() > CORPUS_BYTES:
                break


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--iterations", type=int, default=20)
    iterations, size = parser.parse_args().iterations, REPLICAS * ROWS
    config, above_the_bound, seconds = read_config(PRESETS["llama3.1-8b"]), {"in order": [], "by cost": []}, []
    with tempfile.TemporaryDirectory() as scratch:
        write_corpus(corpus := Path(scratch) / "corpus.jsonl")
        recipe = Recipe(
            model={"preset": "llama3.1-8b", "tokenizer": "HuggingFaceTB/SmolLM2-135M"},
            data={"sources": [corpus], "seq_len": SEQ_LEN, "cache": scratch},
            batch={"global_size": size},
            train={"iterations": iterations},
        )
        data = prepare(recipe, on_cluster=False)
        samples = Samples(data.plan, data.root)
        for iteration in range(1, iterations + 1):
            numbers = data.plan.phase(iteration).samples(iteration)
            rows = samples.train(numbers)
            costs = [
                row_cost(config, [each.length for each in documents], int((labels != IGNORE).sum()))
                for documents, labels in zip(rows.documents, rows.labels, strict=True)
            ]
            started = time.process_time()
            seen = [row_cost(config, *outline) for outline in samples.outlines(numbers)]
            by_cost = [micro_batches_by_cost(size, REPLICAS, 0, 1, False, lambda _, seen=seen: seen)]
            seconds.append(time.process_time() - started)
            by_cost += [
                micro_batches_by_cost(size, REPLICAS, n, 1, False, lambda _, seen=seen: seen)
                for n in range(1, REPLICAS)
            ]
            deals = {"in order": [micro_batches(size, REPLICAS, n, 1) for n in range(REPLICAS)], "by cost": by_cost}
            for name, deal in deals.items():
                slowest = max(sum(costs[row] for batch in replica for row in batch) for replica in deal)
                above_the_bound[name].append(slowest / best_possible(costs))
    packing = data.plan.phases[0].train[0]
    print(f"{packing.documents:,} documents in {packing.samples:,} samples, {iterations} iterations")
    for name, ratios in above_the_bound.items():
        print(f"{name}: {statistics.mean(ratios) - 1:.2%} above the bound, at worst {max(ratios) - 1:.2%}")
    gain = sum(above_the_bound["in order"]) / sum(above_the_bound["by cost"])
    print(f"dealing by cost is {gain:.3f}x as fast, and takes a rank {1000 * statistics.median(seconds):.0f} ms")


if __name__ == "__main__":
    main()
