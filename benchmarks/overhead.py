"""What snapshots and checkpoints cost on the benchmark model at DP2, in turns with a run that takes none.

    python -m benchmarks.overhead [--iterations 4]

The run with default settings has two nodes, so that its snapshots get their second copies.
"""

import argparse
import contextlib
import os
import statistics
import tempfile

from benchmarks.turns import packtrain_train, race, spread
from benchmarks.workload import workload
from packtrain import Run
from tests.support.cluster import Cluster

SAVES_NOTHING = {"checkpoint": {"snapshot_budget": 0, "every": 0}}
SETTINGS = {"defaults": {}, "a checkpoint every iteration": {"checkpoint": {"every": 1, "keep": 1}}}


def rates_in_turns(recipes, count):
    """For each of `recipes`, by name, the rates of `count` iterations on a cluster of its own."""
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        contenders = []
        for name, recipe in recipes.items():
            # A stopped node must not be taken for dead.
            cluster = stack.enter_context(Cluster(_system_config={"health_check_failure_threshold": 1000}))
            cluster.add(1, 2)
            contenders.append(stack.enter_context(packtrain_train(name, recipe, scratch, cluster)))
        rates = race(contenders, 1, count)
        for contender in contenders:
            events = {event["event"] for event in Run(contender.metrics.parent).events()}
            assert not events & {"snapshots_off", "fault"}, events
    return [rates[name][:count] for name in recipes]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--iterations", type=int, default=4, help="timed, for each setting")
    count = parser.parse_args().iterations
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    with tempfile.TemporaryDirectory() as scratch:
        recipe, costs = workload(scratch), {}
        # One setting at a time, because three clusters with their snapshots do not fit in 24 GiB.
        for name, overrides in SETTINGS.items():
            recipes = {"saves nothing": recipe.override(SAVES_NOTHING), name: recipe.override(overrides)}
            base, rates = rates_in_turns(recipes, count)
            costs[name] = 1 - statistics.harmonic_mean(rates) / statistics.harmonic_mean(base)
            print(f"| {name} | {spread(rates)} tokens/s against {spread(base)} | {costs[name]:.1%} |", flush=True)
    extra = costs["a checkpoint every iteration"] / recipe.checkpoint.every
    print(f"A checkpoint every {recipe.checkpoint.every} iterations adds at most {extra:.3%} to the defaults.")


if __name__ == "__main__":
    main()
