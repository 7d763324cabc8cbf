"""Running contenders in turns of a second, so that a shared machine's drifting speed affects them all alike.

Whoever's turn it is has the cores alone: every process of the others, Ray's included, is stopped meanwhile.
"""

import contextlib
import itertools
import os
import signal
import statistics
import subprocess
import sys
import time
from pathlib import Path

from packtrain.recipe import yaml_file
from packtrain.runs.records.journal import read_lines
from packtrain.storage.location import Location
from tests.support.cluster import descendants, kill

TURN_SECONDS = 1.0
_MATMULS = """
import json, sys, time, torch
from packtrain.node.host import keep_freed_memory
from packtrain_models.devices.backend import matmul
keep_freed_memory()
a, b = torch.randn(1024, 512), torch.randn(512, 1024)
while True:
    started = time.time()
    for _ in range(20):
        matmul(a, b)
    now = time.time()
    print(json.dumps({"time": now, "iteration_ms": 1000 * (now - started), "tokens": 20 * 2**30}), flush=True)
"""


class Contender(contextlib.ExitStack):
    """Processes that append records with `time`, `iteration_ms` and `tokens` to a file."""

    def __init__(self, name, metrics, roots=()):
        super().__init__()
        self.name, self.metrics, self.roots, self.turns, self.processes = name, Path(metrics), list(roots), [], []
        self.least_warm_up, self.may_wait = 1, True

    def start(self, *command, environment=(), stdout=subprocess.DEVNULL, prefix=()):
        command = [*prefix, sys.executable, *map(str, command)]
        process = self.enter_context(subprocess.Popen(command, env=os.environ | dict(environment), stdout=stdout))
        self.callback(process.kill)
        self.processes.append(process)
        self.roots.append(process.pid)
        return self

    def records(self):
        return [record for _, record in read_lines(Location.of(self.metrics))]

    def _pids(self):
        return [*self.roots, *(process.pid for root in self.roots for process in descendants(root))]

    def _signal(self, number):
        for pid in self._pids():
            kill(pid, number)

    def pause(self):
        self._signal(signal.SIGSTOP)

    def resume(self):
        self._signal(signal.SIGCONT)

    def warm_up_alone(self):
        """For one iteration, before the others start. Threads that spin would make a shared warm-up take minutes."""
        while not self.records():
            assert {process.poll() for process in self.processes} == {None}, f"{self.name} has ended"
            time.sleep(0.05)
        self.pause()
        self.turns.append((self.records()[0]["time"], time.time()))

    def take_turn(self, seconds):
        statuses = {process.poll() for process in self.processes}
        assert statuses == {None}, f"{self.name} has ended: {statuses}"
        pids = self._pids()  # found beforehand, so that the turn's edges are sharp
        started = time.time()
        for pid in pids:
            kill(pid, signal.SIGCONT)
        time.sleep(seconds)
        for pid in pids:
            kill(pid, signal.SIGSTOP)
        self.turns.append((started, time.time()))

    def rates(self, skip, counted=None):
        """Tokens for each second of its own turns, in each iteration after the first `skip`.

        With `counted`, that field of the records instead, for the whole time since the record before.
        """
        if counted:
            pairs = itertools.pairwise(self.records()[skip - 1 :])
            return [later[counted] / self.own_seconds(earlier["time"], later["time"]) for earlier, later in pairs]
        spans = ((each, each["time"] - each["iteration_ms"] / 1000) for each in self.records()[skip:])
        return [record["tokens"] / self.own_seconds(start, record["time"]) for record, start in spans]

    def own_seconds(self, start, end):
        return sum(max(min(end, b) - max(start, a), 0) for a, b in self.turns)


def packtrain_train(name, recipe, scratch, cluster=None, prefix=()):
    folder = Path(scratch) / f"run-{time.time_ns()}"
    (path := folder.with_suffix(".yaml")).write_text(recipe.override({"run.dir": folder}).to_yaml())
    nodes = [node.pid for node in (cluster.head, *cluster.nodes.values())] if cluster else []
    contender = Contender(name, folder / "metrics.jsonl", nodes)
    contender.least_warm_up = 3  # the first two snapshots also pay for their pages
    contender.may_wait = False  # a driver that is stopped for 10 seconds takes its nodes for lost
    environment = cluster.environment if cluster else {}
    return contender.start("-m", "packtrain", "train", path, environment=environment, prefix=prefix)


def bare_ranks(name, recipe, scratch, environment=(), prefix=()):
    # Without its defaults, the recipe also loads in an older checkout, which may not know all of today's keys.
    stated = recipe.model_dump(mode="json", exclude_none=True, exclude_defaults=True)
    (path := Path(scratch) / f"bare-{time.time_ns()}.yaml").write_text(yaml_file.dump(stated))
    contender = Contender(name, path.with_suffix(".jsonl"))
    with contender.metrics.open("w") as out:
        return contender.start("-m", "benchmarks.bare", path, environment=environment, stdout=out, prefix=prefix)


def matmuls(scratch):
    """Bare fp32 products on both cores, by the library that the model uses; the "tokens" are one core's FLOPs."""
    contender = Contender("matmul", Path(scratch) / f"matmul-{time.time_ns()}.jsonl")
    contender.least_warm_up = 20  # by then both have started
    for _ in range(2):
        with contender.metrics.open("a") as out:
            contender.start("-c", _MATMULS, environment={"OMP_NUM_THREADS": "1"}, stdout=out)
    return contender


def race(contenders, warm_up, timed, gauge=None, counted=None):
    """Each contender's rates in `timed` or more iterations. All begin those together, after `warm_up` others.

    `gauge` gets short turns among them. Starting and warming up is not timed, so there all run at once.
    """
    everyone = [*contenders, *filter(None, [gauge])]
    skip = {each: max(warm_up, each.least_warm_up) for each in everyone}
    try:
        waiting = [each for each in everyone if not each.turns]
        while waiting:
            assert all(process.poll() is None for each in waiting for process in each.processes), "a contender ended"
            for ready in [each for each in waiting if len(each.records()) >= skip[each]]:
                waiting.remove(ready)
                if ready.may_wait or not waiting:
                    ready.pause()
                    ready.turns.append((ready.records()[skip[ready] - 1]["time"], time.time()))
            time.sleep(0.05)
        for each in everyone:
            if not each.turns:  # it ran on, so the iteration in hand is not timed either
                each.pause()
                skip[each] = len(each.records()) + 1
        while any(len(each.records()) < skip[each] + timed for each in contenders):
            for each in everyone:
                each.take_turn(TURN_SECONDS / (4 if each is gauge else 1))
        # The gauge's processes share a file, so the next record of each may have begun before the first turn.
        return {each.name: each.rates(skip[each] + 4 * (each is gauge), counted) for each in everyone}
    finally:
        for each in everyone:
            each.resume()


def race_to_the_end(contenders, start_of, is_done):
    """Each contender's own seconds from the time that `start_of` gives, once it gives one, to its last record."""
    started = {}
    while len(started) < len(contenders):
        assert all(process.poll() is None for each in contenders for process in each.processes), "a contender ended"
        for each in contenders:
            if each not in started and (start := start_of(each)):
                each.pause()
                started[each], each.turns = start, [(start, time.time())]
        time.sleep(0.05)
    while unfinished := [each for each in contenders if not is_done(each)]:
        for each in unfinished:
            each.take_turn(TURN_SECONDS)
    for each in contenders:
        each.resume()
    return {each.name: each.own_seconds(started[each], each.records()[-1]["time"]) for each in contenders}


def start_of_scoring(contender, event):
    """When Packtrain's log first had this event. A baseline marks its start with a record."""
    if contender.name != "ours":
        return next((record["time"] for record in contender.records()), None)
    lines = read_lines(Location.of(contender.metrics.with_name("events.jsonl")))
    return next((each["time"] for _, each in lines if each["event"] == event), None)


def spread(values, digits=0):
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f}-{max(values):.{digits}f})"
