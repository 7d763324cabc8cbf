"""The stall at a join, a drain and a killed node, and what many changes do to a surviving rank's memory.

    python -m benchmarks.reshaping [--beside CHECKOUT] [--rounds 5] [--changes 50]

With `--beside`, another checkout of Packtrain meets the same events on nodes of its own. A stall runs from the end of
the last iteration before the event to the start of the first one after it.
"""

import argparse
import os
import statistics
import tempfile
from pathlib import Path
from unittest import mock

import psutil

from benchmarks.faults import measure_stall
from packtrain import Recipe, Run
from tests.support.cluster import Cluster, Driver

EVENTS = ("node joins", "drain", "node killed")
NEWER_KEYS = {"checkpoint": {"interval"}}  # at their defaults here, and unknown to an earlier checkout


def recipe_for(scratch, parallel):
    settings = {"train.iterations": 100_000, "data.validation": 0, "batch.global_size": 64, "checkpoint.every": 500}
    return Recipe.load("quickstart", settings | {"parallel": parallel, "run.dir": Path(scratch) / "run"})


def stalls(rounds, checkout):
    """Each round goes from one node to two and back, twice: once by a drain, and once by a kill."""
    found = {event: [] for event in EVENTS}
    paths = {"PYTHONPATH": os.pathsep.join(f"{checkout}/{name}" for name in ("platform", "models"))} if checkout else {}
    with mock.patch.dict(os.environ, paths), tempfile.TemporaryDirectory() as scratch, Cluster() as cluster:
        (first,) = cluster.add(1)
        recipe = recipe_for(scratch, {"data": [1, 2]})
        with Driver(recipe, scratch, cluster.environment, left_out=NEWER_KEYS) as run:
            for _ in range(rounds):
                for event in EVENTS[1:]:
                    found["node joins"].append(measure_stall(lambda: run, lambda: cluster.add(1), 2)[0])
                    (node,) = cluster.nodes.keys() - {first}
                    leave = cluster.kill if event == "node killed" else lambda node: cluster.drain(node, 120)
                    found[event].append(measure_stall(lambda: run, lambda: leave(node), 1)[0])  # noqa: B023
                    if node in cluster.nodes:
                        cluster.kill(node)
                print({event: round(each[-1], 2) for event, each in found.items()}, flush=True)
            run.stop()
    return found


def memory_through_changes(count):
    """Resize a run between 1, 2 and 3 devices, and follow the process of its first rank."""
    with tempfile.TemporaryDirectory() as scratch, Cluster() as cluster:
        cluster.add(3)
        recipe = recipe_for(scratch, {"devices": [1, 3]})
        with Driver(recipe, scratch, cluster.environment) as run:
            run.advance(3)
            seen = []
            for change in range(count):
                size = (2, 1, 3)[change % 3]
                Run(recipe.run.dir).resize(size)
                run.until(lambda: len(run.ranks()) == size, f"{size} ranks")  # noqa: B023
                run.advance(3)
                if size == 2:
                    pid = run.ranks()[0]["pid"]
                    seen.append((pid, psutil.Process(pid).memory_info().rss / 2**20))
            changes = len(run.events("layout")) - 1
            run.stop()
    (_, before), (_, after) = seen[1], seen[-1]  # by its second time at this size, it has had every size once
    print(f"Through {changes} changes, rank 0 had {len({pid for pid, _ in seen})} process id(s).")
    print(f"It held {before:.0f} MiB after 4 changes and {after:.0f} MiB at the end: {after / before - 1:+.1%}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--beside", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--changes", type=int, default=50)
    options = parser.parse_args()
    if options.rounds:
        checkouts = [None, options.beside.resolve()] if options.beside else [None]
        ours, *others = [stalls(options.rounds, checkout) for checkout in checkouts]
        for event in EVENTS:
            medians = [statistics.median(side[event]) for side in (ours, *others)]
            line = f"{event}: {medians[0]:.2f} s ({min(ours[event]):.2f} to {max(ours[event]):.2f})"
            print(line + "".join(f", beside {each:.2f} s: {medians[0] / each:.2f}x" for each in medians[1:]))
    if options.changes:
        memory_through_changes(options.changes)


if __name__ == "__main__":
    main()
