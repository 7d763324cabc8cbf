"""Seeded faults of every kind against one run at TP2 on 1 to 3 replicas; its losses must not notice.

python -m benchmarks.chaos [--faults 100] [--seed 0]
"""

import argparse
import contextlib
import json
import os
import random
import shutil
import signal
import subprocess
import tempfile
import time
from collections import Counter
from pathlib import Path

from packtrain import Recipe, Run
from packtrain.storage.location import Location
from tests.support.bare import Bare
from tests.support.cluster import Cluster, Driver, eventually, kill
from tests.support.object_store import CREDENTIALS, object_store

KINDS = (
    "rank", "rank_0", "during_save", "during_recovery", "group_actor", "aggregator", "driver", "node", "join", "drain",
    "resize", "agent", "sigstop", "sigterm", "bad_node", "sighup", "cache_zeroed", "cache_deleted", "stdout_blocked",
    "stdout_closed", "folder_moved", "manifests_missing",
)  # fmt: skip
QUICK_KINDS = (*KINDS[:4], "aggregator")  # each kind comes once, and these make up the number
IN_A_BUCKET = ("move_to_bucket", "store_frozen", "rank", "driver")  # the last of a benchmark's faults


class Chaos:
    """One method a kind of fault. Each returns once the run has noticed it."""

    def __init__(self, cluster, recipe, scratch, seed):
        self.cluster, self.recipe, self.scratch, self.draw = cluster, recipe, scratch, random.Random(seed)
        self.temporary, self.store, self.cleanup = Path(scratch) / "tmp", None, contextlib.ExitStack()
        self.temporary.mkdir()
        self._start()

    def _start(self, **options):
        environment = self.cluster.environment | {"TMPDIR": str(self.temporary)}
        self.run = Driver(self.recipe, self.scratch, environment, **options)
        self.cleanup.callback(self.run.process.kill)

    def _victim(self):
        return self.draw.choice(self.run.ranks())

    def replace_suspects(self):
        """Faults come so thickly here that sound nodes are set aside too. An autoscaler would replace them."""
        aside = {event["node"] for event in self.run.events("node_set_aside", self.run.started)}
        if suspects := aside & self.cluster.nodes.keys():
            for node in suspects:
                self.cluster.kill(node)
            self.cluster.add(2, len(suspects))
            self.run.advance(2, dp=len(self.cluster.nodes))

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
        root = Path(self.run.folder.checkpoints.root.path)
        seen = set(root.glob("*"))
        while not set(root.glob("*")) - seen:  # a folder appears when the first rank starts to write
            assert self.run.process.poll() is None
            time.sleep(0.002)
        self._kill(self._victim()["pid"])

    def during_recovery(self):
        restarted = self._kill(self._victim()["pid"])  # the layout event comes before the state is loaded
        self._kill(self.draw.choice(restarted["ranks"])["pid"])

    def aggregator(self):
        (process,) = eventually(lambda: self.cluster.processes("ray::Aggregator"), "aggregator")
        kill(process.pid)

    def driver(self):
        self.run.process.kill()
        self.run.wait()
        self._start()

    def _stop(self, number=signal.SIGTERM):
        self.run.process.send_signal(number)
        assert self.run.wait() == 0, self.run.log.read_text()[-3000:]
        assert self.run.folder.checkpoints.iterations()[-1] == len(self.run.metrics())

    def sigterm(self):
        self._stop()
        self._start()

    def sighup(self):
        self._stop(signal.SIGHUP)
        self._start()

    def stdout_blocked(self, close=False):
        """A pipe that nobody reads; or, as after `| head`, one that is closed."""
        self._stop()
        self._start(stdout=subprocess.PIPE, pipesize=4096)
        self.run.advance(2)
        if close:
            self.run.process.stdout.close()
        self.run.advance(15)
        self.run.event("checkpoint", time.time())
        self.sigterm()

    def stdout_closed(self):
        self.stdout_blocked(close=True)

    def folder_moved(self):
        old, new = self.recipe.run.dir, Path(self.scratch) / f"run-{time.time_ns()}"
        os.rename(old, new)
        assert self.run.wait() == 1
        assert f"packtrain train {new}/recipe.yaml" in self.run.log.read_text(), self.run.log.read_text()[-3000:]
        assert not os.path.exists(old), list(Path(old).rglob("*"))
        self.recipe = Recipe.load(new / "recipe.yaml")
        self._start()

    def manifests_missing(self):
        self._stop()
        root = Path(self.run.folder.checkpoints.root.path)
        manifests = {path: path.read_bytes() for path in root.glob("*/manifest.json")}
        for path in manifests:
            path.unlink()
        left = set(root.rglob("*"))
        self._start()
        assert (self.run.wait(), set(root.rglob("*"))) == (2, left)
        for path, content in manifests.items():
            path.write_bytes(content)
        self._start()

    def cache_deleted(self):
        since = time.time()
        os.rename(self.recipe.data.cache, doomed := Path(self.scratch) / "doomed")
        shutil.rmtree(doomed)
        self.run.event("cache_rebuilt", since)
        self.run.event("layout", since)

    def cache_zeroed(self):
        since = time.time()
        for path in Path(self.recipe.data.cache).rglob("parts/*.npy"):
            with path.open("r+b") as file:
                file.seek(-4096, os.SEEK_END)
                file.write(bytes(4096))
        self.run.event("cache_rebuilt", since)
        self.run.event("layout", since)

    def move_to_bucket(self):
        self._stop()
        self.store, root = self.cleanup.enter_context(object_store()), Path(self.recipe.run.dir)
        for path in root.rglob("*"):
            if path.is_file():
                Location.of(path).copy_to(self.store.bucket / f"run/{path.relative_to(root)}")
        self.recipe = self.recipe.override({"run.dir": str(self.store.bucket / "run")})
        self._start()

    def store_frozen(self):
        """For longer than a write's patience, and with a rank killed meanwhile."""
        victim, since = self._victim()["pid"], time.time()
        with self.store.frozen():
            time.sleep(40)
            kill(victim)
            time.sleep(10)
        self.run.event("checkpoint", self.run.event("storage_back", since)["time"])

    def bad_node(self):
        """Every rank that starts on it dies. Once it is set aside, it is taken away."""
        if len({rank["node"] for rank in self.run.ranks()}) == 1:
            self.join()
        since, node, kills = time.time(), self._victim()["node"], 0
        while victim := next((rank for rank in self.run.ranks() if rank["node"] == node), None):
            self._kill(victim["pid"])
            kills += 1
        assert (kills <= 3, self.run.event("node_set_aside", since)["node"]) == (True, node)
        self.run.advance()
        self.cluster.kill(node)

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
    with chaos.cleanup:
        chaos.run.advance()
        for kind in kinds:
            time.sleep(chaos.draw.uniform(0, 0.5))
            started = time.time()
            if kind in ("node", "join", "drain", "resize", "bad_node"):  # these count the nodes
                chaos.replace_suspects()
            getattr(chaos, kind)()
            record = chaos.run.advance()
            print(
                f"{kind}: iteration {record['iteration']} on {record['dp']} after {time.time() - started:.1f} s",
                flush=True,
            )
        records, events, store = chaos.run.stop(), chaos.run.events(), chaos.run.folder.checkpoints
        names = [
            *chaos.run.folder.location.names(),
            *(name for each in store.root.names() for name in (store.root / each).names()),
        ]
        assert (len(store.root.names()), [name for name in names if "unfinished" in name]) == (
            len(store.iterations()),
            [],
        )
    assert [*Path(scratch).rglob("*.tmp"), *chaos.temporary.iterdir()] == []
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
        "restored_from": dict(Counter(event["source"] for event in events if event["event"] == "layout")),
        "repeated": dict(Counter(event["repeated_iterations"] for event in events if event["event"] == "resumed")),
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
        "data.cache": Path(scratch) / "cache",
        "run.dir": Path(scratch) / "run",
    }
    return Recipe.load("quickstart", overrides)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    draw = random.Random(options.seed)
    kinds = [*KINDS, *draw.choices(QUICK_KINDS, k=max(0, options.faults - len(KINDS) - len(IN_A_BUCKET)))]
    kinds = [*draw.sample(kinds, len(kinds)), *IN_A_BUCKET]
    os.environ.update(CREDENTIALS)
    bare = Bare()
    with tempfile.TemporaryDirectory() as scratch, Cluster() as cluster:
        cluster.add(2, 2)
        print(json.dumps(shake(cluster, chaos_recipe(scratch), scratch, kinds, options.seed, bare)))


if __name__ == "__main__":
    main()
