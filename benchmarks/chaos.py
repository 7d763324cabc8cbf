"""Seeded faults of every kind against one run at TP2 on 1 to 3 replicas; its losses must not notice.

python -m benchmarks.chaos [--faults 32] [--seed 0]
"""

import argparse
import json
import os
import random
import signal
import tempfile
import time
from collections import Counter
from pathlib import Path

from packtrain import Recipe, Run
from tests.support.bare import Bare
from tests.support.cluster import Cluster, Driver, eventually, kill

KINDS = (
    "rank", "rank_0", "during_save", "during_recovery", "group_actor", "aggregator", "driver", "node", "join", "drain",
    "resize", "agent", "sigstop", "sigterm",
)  # fmt: skip


class Chaos:
    """One method a kind of fault. Each returns once the run has noticed it."""

    def __init__(self, cluster, recipe, scratch, seed):
        self.cluster, self.recipe, self.scratch, self.draw = cluster, recipe, scratch, random.Random(seed)
        self.run = Driver(recipe, scratch, cluster.environment)

    def _victim(self):
        return self.draw.choice(self.run.ranks())

    def _kill(self, pid, number=signal.SIGKILL):
        since = time.time()
        kill(pid, number)
        return self.run.event("layout", since)

    def rank(self):
        self._kill(self._victim()["pid"])

    def rank_0(self):
        self._kill(self.run.ranks()[0]["pid"])

    def sigstop(self):
        self._kill(self._victim()["pid"], signal.SIGSTOP)

    def group_actor(self):
        self._kill(self._victim()["group_pid"])

    def agent(self):
        nodes = self.run.folder.environment.read_json()["nodes"]
        self._kill(nodes[self._victim()["node"]]["keeper_pid"])

    def during_save(self):
        root, victim = Path(self.run.folder.checkpoints.root.path), self._victim()
        seen = set(root.glob("*"))
        while not set(root.glob("*")) - seen:  # a folder appears when the first rank starts to write
            assert self.run.process.poll() is None
            time.sleep(0.002)
        self._kill(victim["pid"])

    def during_recovery(self):
        restarted = self._kill(self._victim()["pid"])  # the layout event comes before the state is loaded
        self._kill(self.draw.choice(restarted["ranks"])["pid"])

    def aggregator(self):
        (process,) = eventually(lambda: self.cluster.processes("ray::Aggregator"), "aggregator")
        kill(process.pid)

    def driver(self, number=signal.SIGKILL):
        self.run.process.send_signal(number)
        assert self.run.wait() == (0 if number == signal.SIGTERM else -number)
        self.run = Driver(self.recipe, self.scratch, self.cluster.environment)

    def sigterm(self):
        self.driver(signal.SIGTERM)

    def node(self):
        since = time.time()
        self.cluster.kill(self._victim()["node"])
        if not self.cluster.nodes:
            self.run.event("waiting", since)
            self.cluster.add(2)
        self.run.event("layout", since)

    def drain(self):
        if len(self.cluster.nodes) == 1:
            self.join()
        since, node = time.time(), self._victim()["node"]
        self.cluster.drain(node, 120)
        self.run.until(lambda: node not in {rank["node"] for rank in self.run.ranks()}, "a layout without the node")
        self.run.event("resumed", since)
        self.cluster.kill(node)

    def join(self):
        self.cluster.add(2, 3 - len(self.cluster.nodes)) or self.node()
        self.run.advance(1, dp=len(self.cluster.nodes))

    def resize(self):
        if len(self.cluster.nodes) == 1:
            self.join()
        Run(self.recipe.run.dir).resize(1)
        self.run.advance(1, dp=1)
        Run(self.recipe.run.dir).resize(3)
        self.run.advance(1, dp=len(self.cluster.nodes))


def shake(cluster, recipe, scratch, kinds, seed, bare):
    """Returns a summary, or fails an assertion."""
    shared_before = set(os.listdir("/dev/shm"))
    chaos = Chaos(cluster, recipe, scratch, seed)
    try:
        chaos.run.advance()
        for kind in kinds:
            time.sleep(chaos.draw.uniform(0, 0.5))
            started = time.time()
            getattr(chaos, kind)()
            record = chaos.run.advance()
            print(
                f"{kind}: iteration {record['iteration']} on {record['dp']} after {time.time() - started:.1f} s",
                flush=True,
            )
        records = chaos.run.stop()
    finally:
        chaos.run.process.kill()
    eventually(lambda: not cluster.leftovers(), "end to the run's processes", 20)
    assert set(os.listdir("/dev/shm")) <= shared_before
    count, size = len(records), recipe.batch.global_size
    assert [record["iteration"] for record in records] == list(range(1, count + 1))
    assert [record["consumed_samples"] for record in records] == [size * n for n in range(1, count + 1)]
    calm = {"train.iterations": count, "parallel.data": 1, "parallel.tensor": 1, "run.dir": Path(scratch) / "calm"}
    undisturbed = bare.train(recipe.override(calm))
    # Samples differ in their trained tokens and their loss, so equal rows here mean the same samples.
    assert [record["trained_tokens"] for record in records] == undisturbed["trained_tokens"]
    errors = [abs(record["loss"] / loss - 1) for record, loss in zip(records, undisturbed["loss"], strict=True)]
    assert max(errors) <= 1e-4, max(errors)
    return {
        "faults": dict(Counter(kinds)),
        "iterations": count,
        "iterations_by_replicas": dict(Counter(record["dp"] for record in records)),
        "largest_loss_error": max(errors),
        "restored_from": dict(Counter(event["source"] for event in chaos.run.events("layout"))),
        "repeated": dict(Counter(event["repeated_iterations"] for event in chaos.run.events("resumed"))),
    }


def chaos_recipe(scratch):
    # A constant rate lets the undisturbed run be exactly as long as the disturbed one turns out to be.
    overrides = {
        "parallel.data": [1, 3],
        "train.iterations": 100_000,
        "optim": {"lr": 1e-4, "schedule": "constant", "warmup": 0},
        "data.validation": 0,
        "batch.global_size": 23,
        "checkpoint.every": 7,
        "run.dir": Path(scratch) / "run",
    }
    return Recipe.load("quickstart", overrides)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=32)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    draw = random.Random(options.seed)
    kinds = [kind for _ in range(0, options.faults, len(KINDS)) for kind in draw.sample(KINDS, len(KINDS))]
    bare = Bare()
    with tempfile.TemporaryDirectory() as scratch, Cluster() as cluster:
        cluster.add(2, 2)
        print(json.dumps(shake(cluster, chaos_recipe(scratch), scratch, kinds[: options.faults], options.seed, bare)))


if __name__ == "__main__":
    main()
