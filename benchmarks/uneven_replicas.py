"""Two replicas, one at half speed: the rate with rows dealt by speed, against the rate with equal shares.

    python -m benchmarks.uneven_replicas [--iterations 12] [--exact] [--zero 1] [--micro-size 2]

Each replica is one process on a core of its own. The second is stopped for 10 of every 20 milliseconds. Equal shares
make the first wait for it, so dealing can be at most 1.5 times as fast, and the target is 1.35. The same two runs
with both replicas at full speed show that dealing then costs nothing. With `--exact`, all must have the same bits.
"""

import argparse
import contextlib
import itertools
import json
import os
import signal
import statistics
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np

from packtrain import Recipe
from packtrain.node.launch import TRAIN
from tests.support.bare import Bare
from tests.support.kept_ranks import KeptRanks

TARGET = 1.35
EQUAL_SHARES = "tests.support.entries:deals_evenly"
SETTLING_ITERATIONS = 10  # the speeds are measured in these, so they are not timed
PERIOD_SECONDS = 0.02
MODEL = {"model_type": "llama", "vocab_size": 1024, "hidden_size": 256, "intermediate_size": 704}
MODEL |= {"num_hidden_layers": 3, "num_attention_heads": 4, "num_key_value_heads": 2}


@contextlib.contextmanager
def at_half_speed(pid):
    ended = threading.Event()

    def stop_and_continue():
        for number in itertools.cycle((signal.SIGSTOP, signal.SIGCONT)):
            os.kill(pid, number)
            time.sleep(PERIOD_SECONDS / 2 - time.monotonic() % (PERIOD_SECONDS / 2))
            if ended.is_set() and number == signal.SIGCONT:
                return

    (thread := threading.Thread(target=stop_and_continue)).start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


def make_recipe(scratch, options):
    rows = np.random.default_rng(0).integers(0, MODEL["vocab_size"], (600, 256)).tolist()
    (data := scratch / "ids.jsonl").write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))
    return Recipe(
        model={"config": MODEL, "tokenizer": "bytes"},
        data={"sources": [data], "seq_len": 256, "cache": scratch / "cache"},
        batch={"global_size": 24, "micro_size": options.micro_size},
        parallel={"data": 2, "zero": options.zero},
        train={"iterations": 1000, "device": "cpu", "exact": options.exact},
        run={"dir": scratch / "run"},
    )


def records_of(bare, recipe, entry, is_slowed, iterations):
    with contextlib.closing(KeptRanks(bare)) as ranks:
        stretch = ranks.start(recipe, entry)
        for pid, core in zip(stretch.pids.values(), itertools.cycle(sorted(os.sched_getaffinity(0)))):
            os.sched_setaffinity(pid, {core})
        with at_half_speed(stretch.pids[1]) if is_slowed else contextlib.nullcontext():
            ranks.train(iterations)
    return stretch.records[:iterations]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--iterations", type=int, default=12, help="that are timed")
    parser.add_argument("--exact", action="store_true")
    parser.add_argument("--zero", type=int, default=1)
    parser.add_argument("--micro-size", type=int, default=2)
    options = parser.parse_args()
    gains, curves, bare = {}, set(), Bare()
    with tempfile.TemporaryDirectory() as scratch:
        recipe = make_recipe(Path(scratch), options)
        os.makedirs(recipe.run.dir)
        for is_slowed in (True, False):
            rates = {}
            for entry in (EQUAL_SHARES, TRAIN):
                records = records_of(bare, recipe, entry, is_slowed, SETTLING_ITERATIONS + options.iterations)
                rates[entry] = statistics.median(each["tokens_per_s"] for each in records[SETTLING_ITERATIONS:])
                curves.add(tuple((each["loss"], each["grad_norm"], each.get("digest")) for each in records))
            gains[is_slowed] = rates[TRAIN] / rates[EQUAL_SHARES]
            print(
                f"{'one at half speed' if is_slowed else 'both at full speed'}: {rates[EQUAL_SHARES]:.0f} tokens/s in "
                f"equal shares, {rates[TRAIN]:.0f} dealt by speed, {gains[is_slowed]:.2f}x; "
                f"measured speeds: {records[-1].get('replica_speeds', 'equal')}"
            )
    if options.exact:
        print("all four runs have the same bits" if len(curves) == 1 else "THE RUNS' BITS DIFFER")
    sys.exit(gains[True] < TARGET or (options.exact and len(curves) > 1))


if __name__ == "__main__":
    main()
