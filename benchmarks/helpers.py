"""The CPU time of everything beside the ranks (Ray, its dashboard, the driver, metrics and logging) in a steady run.

    python -m benchmarks.helpers [--seconds 60]

Nothing is stopped meanwhile. In `benchmarks.throughput` Ray's timers also count the other contenders' turns, and so
fire more often for the same training.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.workload import workload
from tests.support.cluster import Driver, descendants, living


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60)
    seconds = parser.parse_args().seconds
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    with tempfile.TemporaryDirectory() as scratch, Driver(workload(scratch), scratch) as driver:
        driver.until(lambda: time.sleep(1) or driver.metrics(), "an iteration")
        time.sleep(5)
        ranks = {rank["pid"] for rank in driver.ranks()}
        family = living([psutil.Process(driver.process.pid), *descendants(driver.process.pid)])

        def used():
            files = [
                file
                for each in family
                if each.pid not in ranks
                for file in Path(f"/proc/{each.pid}").glob("task/*/schedstat")
            ]
            return {file: int(file.read_text().split()[0]) / 1e9 for file in files}

        before = used()
        time.sleep(seconds)
        spent = sum(after - before.get(file, 0) for file, after in used().items())
    load = spent / seconds
    print(f"{len(family) - len(ranks)} other processes take {load:.1%} of one core, {load / 2:.1%} of the two")


if __name__ == "__main__":
    main()
