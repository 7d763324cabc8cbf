"""Bare ranks that keep their processes from one generation to the next, and restore from each other's snapshots."""

import time
from dataclasses import dataclass, field
from typing import NamedTuple

import psutil

from packtrain.checkpoint.snapshot import Slot
from packtrain.elastic.snapshots import newest_complete
from packtrain.metrics.records import Collator, RankRecord
from packtrain.node.launch import TRAIN, Generation
from packtrain.node.messages import Done, Failure, Finish, ReadSnapshot, Replicated, Taken
from packtrain.node.processes import RankProcesses

PATIENCE = 300  # seconds


@dataclass
class Stretch:
    """What one generation has reported."""

    pids: dict
    records: list = field(default_factory=list)
    failures: list = field(default_factory=list)
    others: list = field(default_factory=list)
    done: int = 0
    collator: Collator = field(default_factory=Collator)


class KeptRanks:
    """Plays the rank group and the node's agent for one run."""

    def __init__(self, bare):
        self.bare, self.processes = bare, RankProcesses()
        self.records = {}  # by iteration, the last one
        self.stretch = None
        self.snapshots = []  # that rank 0 has taken
        self._slots = {}  # by key, each with its snapshot
        self._generations = 0

    def start(self, recipe, entry=TRAIN, attempt=None, **settings):
        """Start a generation from the newest complete snapshot."""
        intact = [snapshot for snapshot, slot in self._slots.values() if slot.stamp == snapshot.progress.iteration]
        newest = newest_complete({"local": intact}, max(self.records, default=0))
        for key in self._slots.keys() - {snapshot.key for snapshot, _ in (newest.parts if newest else ())}:
            self._slots.pop(key)[1].close()
        self._generations += 1
        self.restored = newest.state if newest else None
        generation = Generation(self._generations, attempt or f"attempt-{self._generations}", self.restored, **settings)
        prepared, launch = self.bare.launch(recipe, generation, entry)
        self.bare.start(prepared, launch, self.processes)
        self.stretch = Stretch(dict(self.processes.pids))
        return self.stretch

    def follow(self, until):
        deadline = time.monotonic() + PATIENCE
        while not until():
            assert time.monotonic() < deadline, self.stretch
            for rank, message in self.processes.receive(0.5):
                self._handle(rank, message)

    def train(self, iterations):
        """Follow the ranks until this generation has trained so many iterations."""
        self.follow(lambda: len(self.stretch.records) >= iterations or self.stretch.failures)
        assert not self.stretch.failures, self.stretch.failures[0].traceback

    def finish(self):
        """Have the ranks end after the iteration in hand, as they do for a join or a drain."""
        for rank in self.stretch.pids:
            self.processes.send(rank, Finish(checkpoint=False))
        self.follow(lambda: self.stretch.done == len(self.stretch.pids) or self.stretch.failures)
        assert not self.stretch.failures, self.stretch.failures[0].traceback

    def release(self, keep=True):
        self.processes.release(keep)
        self.follow(lambda: self.processes.is_idle)

    def close(self):
        self.processes.close()
        for _, slot in self._slots.values():
            slot.close()

    def _handle(self, rank, message):
        stretch = self.stretch
        if isinstance(message, Taken):
            snapshot = message.snapshot
            self.snapshots += [snapshot] if rank == 0 else []
            held = self._slots.get(snapshot.key)
            try:
                self._slots[snapshot.key] = snapshot, held[1] if held else Slot(snapshot.shard.size, message.path)
            except OSError:
                assert not psutil.pid_exists(stretch.pids[rank]), "a living rank has closed a slot that it announced"
            self.processes.send(rank, Replicated(0.0, 0.0))
        elif isinstance(message, ReadSnapshot):
            slot = self._slots[message.key][1]
            self.processes.send(rank, slot.read_if(self.restored.progress.iteration, message.offset, message.length))
        elif isinstance(message, RankRecord):
            if record := stretch.collator.add(message):
                stretch.records.append(record)
                self.records[record["iteration"]] = record
        elif isinstance(message, Failure):
            stretch.failures.append(message)
        elif isinstance(message, Done):
            stretch.done += 1
        else:
            stretch.others.append(message)


class Footprint(NamedTuple):
    resident_bytes: int
    threads: int
    descriptors: int


def footprint(pid):
    process = psutil.Process(pid)
    return Footprint(process.memory_info().rss, process.num_threads(), process.num_fds())


def assert_no_growth(footprints):
    """A thread that has been joined may still be counted for a moment, so the fewest of the last three count."""
    first, last = footprints[0], footprints[-1]
    assert last.resident_bytes < 1.05 * first.resident_bytes, f"the process has grown from {first} to {last}"
    assert last.descriptors <= first.descriptors, f"descriptors leak, from {first} to {last}"
    assert min(each.threads for each in footprints[-3:]) <= first.threads, f"threads leak, from {first} to {last}"
