"""A stretch of a spot trace on real Ray nodes: the iterations that count, beside stock Ray Train at its best settings.

    python -m benchmarks.spot_replay [--trace FILE | --seed 0] [--start 0] [--minutes 6] [--nodes 3]

A node is lost by SIGKILL, with no notice. The clock starts at each side's first iteration, and an iteration counts if
it has not been rolled back when the time is up.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.spot_traces import changes, read_trace, scaled_down, seeded_trace
from packtrain import Recipe
from tests.support.cluster import Cluster, Driver

# Ray calls a node dead after about 3 s of silence in place of some 30. Both sides get this cluster.
QUICK_TO_NOTICE = {
    "health_check_initial_delay_ms": 1000,
    "health_check_period_ms": 1000,
    "health_check_timeout_ms": 2000,
    "health_check_failure_threshold": 3,
}
# With its default of 60 s, stock waits that long for workers on a node that it does not yet know to be lost.
STOCK_AT_ITS_BEST = {"RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "8", "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5"}


def replay(events, seconds, most_nodes, is_stock):
    """Return the iterations that count, and the median seconds of one."""
    with tempfile.TemporaryDirectory() as scratch, Cluster(_system_config=QUICK_TO_NOTICE) as cluster:
        settings = {"train.iterations": 100_000, "data.validation": 0, "batch.global_size": 256}
        # Stock loses whatever follows its last checkpoint, and this model's is cheap, so it writes one each time.
        settings |= {"checkpoint": {"every": 1} if is_stock else {}, "run.dir": Path(scratch) / "run"}
        recipe = Recipe.load(
            "quickstart", settings | {"parallel": {"data" if is_stock else "devices": [1, most_nodes]}}
        )
        names = [event.node for event in events if event.seconds == 0]
        nodes = dict(zip(names, cluster.add(1, len(names)), strict=True))
        command = ("-m", "benchmarks.stock_ray_train") if is_stock else ("-m", "packtrain", "train")
        with Driver(recipe, scratch, cluster.environment | STOCK_AT_ITS_BEST, command=command) as run:
            first = run.advance(1)
            for change in changes(events):
                time.sleep(max(first["time"] + change[0].seconds - time.time(), 0))
                cluster.kill(*(nodes.pop(event.node) for event in change if event.kind == "remove"))
                names = [event.node for event in change if event.kind == "add"]
                nodes |= zip(names, cluster.add(1, len(names)), strict=True)
            time.sleep(max(first["time"] + seconds - time.time(), 0))
            assert run.process.poll() is None, run.log.read_text()[-3000:]
            records = run.metrics()
    return records[-1]["iteration"] - first["iteration"], statistics.median(
        each["iteration_ms"] for each in records
    ) / 1000


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trace", help="lines of MILLISECONDS,add|remove,NODE; by default a similar trace is made")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--start", type=float, default=0, help="where in the trace the stretch begins, in seconds")
    parser.add_argument("--minutes", type=float, default=6)
    parser.add_argument("--nodes", type=int, default=3)
    options = parser.parse_args()
    trace = read_trace(options.trace) if options.trace else seeded_trace(options.seed)
    events = scaled_down(trace, options.start, options.minutes * 60, options.nodes)
    for change in changes(events):
        print(f"{change[0].seconds:.0f} s: {', '.join(f'{event.kind} {event.node}' for event in change)}")
    counts = []
    for name in ("packtrain", "stock"):
        count, seconds = replay(events, options.minutes * 60, options.nodes, is_stock=name == "stock")
        print(f"{name}: {count} iterations count, and the median one takes {seconds:.2f} s", flush=True)
        counts.append(count)
    print(f"{counts[0] / counts[1]:.2f}x")


if __name__ == "__main__":
    main()
