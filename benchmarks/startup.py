"""Seconds from the command to the end of a first, short iteration, beside a bare Ray Train + DeepSpeed script.

python -m benchmarks.startup [--rounds 3]
"""

import argparse
import os
import statistics
import tempfile

from benchmarks.turns import spread
from benchmarks.workload import workload
from packtrain.storage.location import Location
from tests.support.cluster import Driver

COMMANDS = {"packtrain train": ("-m", "packtrain", "train"), "bare script": ("-m", "benchmarks.stock_startup")}


def seconds_to_first_iteration(recipe, scratch, command):
    Location.of(recipe.run.dir).remove()
    with Driver(recipe, scratch, command=command) as driver:
        assert driver.process.wait(300) == 0, driver.log.read_text()
        return driver.metrics()[0]["time"] - driver.started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    with tempfile.TemporaryDirectory() as scratch:
        recipe = workload(scratch).override({"train.iterations": 1, "batch.global_size": 2, "data.seq_len": 64})
        times = [[seconds_to_first_iteration(recipe, scratch, c) for c in COMMANDS.values()] for _ in range(rounds)]
    ours, theirs = zip(*times, strict=True)
    ratio = statistics.median(ours) / statistics.median(theirs)
    print(f"packtrain train {spread(ours, 1)} s; Ray Train + DeepSpeed {spread(theirs, 1)} s; {ratio:.2f}x")


if __name__ == "__main__":
    main()
