"""The seconds that `packtrain eval` and lm-evaluation-harness take for one multiple-choice task on SmolLM2-135M.

    pip install lm_eval
    python -m benchmarks.task_speed arc FILE [--items 300] [--batch-sizes 8 32]

FILE is the task's validation split in Arrow. Both sides score in fp32 on 2 cores, with torch's own matrix products, and
each one's time includes loading the model. It fails unless every item gets the same choice.
"""

import argparse
import json
import os
import tempfile
import time
from pathlib import Path

import datasets

from benchmarks.task_scores import DEFINITIONS, MODEL, chosen_by_the_harness, harness_scores, write_task
from packtrain.tools.eval import evaluate


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=DEFINITIONS)
    parser.add_argument("file")
    parser.add_argument("--items", type=int, default=300)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[8, 32], help="for the harness")
    options = parser.parse_args()
    os.environ.setdefault("PACKTRAIN_MATMUL", "torch")
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    with tempfile.TemporaryDirectory() as scratch:
        records = datasets.Dataset.from_file(options.file).to_list()[: options.items]
        path = write_task(Path(scratch), options.task, records)
        started = time.time()
        settings = f"evaluation.tasks={json.dumps([{'path': str(path)}])}", "train.precision=fp32", "parallel.data=2"
        (ours,) = evaluate(MODEL, None, settings)["tasks"].values()
        seconds = time.time() - started
        for size in options.batch_sizes:
            started = time.time()
            theirs = harness_scores(scratch, [options.task], size)
            their_seconds = time.time() - started
            assert ours["chosen"] == chosen_by_the_harness(theirs, options.task)
            print(
                f"{len(records)} items: {seconds:.1f} s against {their_seconds:.1f} s in batches of {size}, "
                f"{their_seconds / seconds:.2f}x",
                flush=True,
            )


if __name__ == "__main__":
    main()
