"""What is really so: the nodes, the rank groups, the ranks, the snapshots and the storage."""

import itertools
from collections import Counter
from dataclasses import dataclass, field

from packtrain.checkpoint.snapshot import Snapshot
from packtrain.checkpoint.state import Progress, Shard
from packtrain.elastic.placement import Agent
from packtrain.node.messages import Failure, FailureKind

NEVER = float("inf")
CHECKPOINT_EVERY = 20
_SHARD = Shard("", 0, ())


@dataclass
class Machine:
    room: int
    memory: int
    dies_at: float = NEVER
    noticed_at: float = NEVER  # when Ray calls it dead
    draining_from: float = NEVER
    bad: bool = False  # every rank that starts on it dies
    slowdown: float = 1.0
    unfit: bool = False
    agent_since: float | None = None
    preparing_since: float | None = None
    lost_an_agent: bool = False
    refused: bool = False
    snapshots: dict = field(default_factory=dict)  # by generation, rank group and slot, the state's Progress

    def agent(self, now):
        if self.agent_since is None:
            return Agent.NONE
        if now < self.agent_since + 0.5 or self.dies_at < self.agent_since + 0.5:
            return Agent.STARTING
        if now > self.dies_at + 10:
            return Agent.SILENT
        is_ready = self.preparing_since is not None and min(now, self.dies_at) > self.preparing_since + 2
        return Agent.READY if is_ready and not self.unfit else Agent.ANSWERING

    def answers(self, now):
        return now < self.dies_at and self.agent(now) in (Agent.ANSWERING, Agent.READY)

    def lose_agent(self):
        self.agent_since = self.preparing_since = None
        self.snapshots = {}


@dataclass
class Ranks:
    """One generation. Its ranks move in step, so one that is dead or stuck holds up all."""

    generation: int
    nodes: tuple
    progress: Progress
    takes_snapshots: bool
    next_at: float
    state: str = "starting"
    taken: int = 0
    replicated: int = 0
    last_checkpoint: int = 0
    held_up_by: tuple | None = None  # a rank group, since when, and whether its heartbeat goes on
    answers: int = 0
    calls: list | None = None  # of the user's own loop, that they have not begun: a number, and any step's rows


class World:
    def __init__(self, draw, settings):
        self.draw, self.settings, self.now = draw, settings, 0.0
        self.machines, self._names = {"head": Machine(0, draw.choice((1 << 20, 1 << 40)))}, itertools.count()
        self.placement, self.workers_up_at, self.dead_groups, self.lost = None, NEVER, set(), {}
        self.ranks, self.generation, self.finish, self.partners = None, 0, None, {}
        self.groups_of = {}  # by generation
        self.storage_away_from, self.storage_back_at = NEVER, 0.0
        self.bad_data_at = None
        self.in_flight = []  # when it arrives, its generation, and a message

    def add_machine(self, room, **traits):
        memory = self.draw.choices((1 << 40, 6 * self.settings.state_bytes, 1 << 20), (90, 9, 1))[0]
        self.machines[f"n{next(self._names):06d}"] = Machine(room, memory, **traits)

    def is_alive(self, name):
        return name in self.machines and self.now < self.machines[name].dies_at

    @property
    def storage_is_away(self):
        return self.now < self.storage_back_at

    def send(self, message, may_be_lost=False):
        """Mostly at once, but also late, twice or never."""
        fate = self.draw.random()
        delays = [0] if fate > 0.15 else [self.draw.uniform(0, 6)] if fate > 0.08 else [0, self.draw.uniform(0, 20)]
        for delay in [] if may_be_lost and fate < 0.03 else delays:
            self.in_flight.append((self.now + delay, self.generation, message))

    def fail(self, group, kind):
        ranks, tensor = self.ranks, self.settings.tensor
        ranks.held_up_by = ranks.held_up_by or (group, self.now, False)
        if kind:
            self.send(Failure(kind, group * tensor, "it broke"), may_be_lost=kind == FailureKind.CRASH)
        if len(ranks.nodes) > 1 and self.draw.random() < 0.8:
            other = (group + 1) % len(ranks.nodes)
            self.send(Failure(FailureKind.COLLECTIVE, other * tensor, "its peer has gone"), may_be_lost=True)

    def lose_workers(self, node, after):
        if self.placement.epoch not in self.lost:
            self.lost[self.placement.epoch] = self.now + after, Failure(FailureKind.GROUP, None, "lost", node=node)

    def advance(self, seconds):
        self.now += seconds
        for index, name in enumerate(self.placement.nodes if self.placement else ()):
            if index not in self.dead_groups and not self.is_alive(name):
                self.dead_groups.add(index)
                self.lose_workers(name, after=self.draw.uniform(1, 60))
                if self.ranks:
                    self.fail(index, None)
        for name in [name for name, machine in self.machines.items() if machine.noticed_at <= self.now]:
            del self.machines[name]
        ranks = self.ranks
        if ranks and ranks.state != "finished" and not ranks.held_up_by and self.now >= ranks.next_at:
            machines = [self.machines[name] for name in ranks.nodes]
            ranks.next_at = self.now + max(machine.slowdown for machine in machines)
            if broken := [index for index, machine in enumerate(machines) if machine.bad]:
                for index in broken:
                    self.fail(index, FailureKind.CRASH)
            elif ranks.state == "starting":
                ranks.state = "running"
                if ranks.calls is not None and ranks.takes_snapshots and ranks.progress.iteration:
                    self._take_snapshots(ranks)
            elif ranks.progress.iteration == self.settings.iterations:  # a fault cut the last checkpoint short
                if not self.storage_is_away:
                    ranks.state = "finished"
                    self.send(("shards", ranks.progress))
            elif ranks.calls is not None and not (ranks.calls and ranks.calls[0][1]):
                self._between_steps(ranks)
            elif ranks.progress.iteration + 1 == self.bad_data_at:
                self.fail(self.draw.randrange(len(machines)), FailureKind.ERROR)
            else:
                self._iterate(ranks)

    def _iterate(self, ranks):
        iteration, consumed = ranks.progress.iteration + 1, ranks.progress.consumed_samples
        last = iteration == self.settings.iterations
        must_write = last or (self.finish and (self.finish.checkpoint or not ranks.takes_snapshots))
        if must_write and self.storage_is_away:
            return
        rows = ranks.calls.pop(0)[1] if ranks.calls else range(consumed, consumed + self.settings.global_size)
        ranks.progress = Progress(iteration, consumed + len(rows))
        assert rows.start == consumed, "a step was lost or applied twice"
        self.send(("record", iteration, rows))
        if ranks.takes_snapshots and (self.finish or self.draw.random() < 0.6):
            self._take_snapshots(ranks)
        due = iteration // CHECKPOINT_EVERY > ranks.last_checkpoint // CHECKPOINT_EVERY
        if (must_write or due) and not self.storage_is_away:
            ranks.last_checkpoint = iteration
            self.send(("shards", ranks.progress))
        if last or self.finish:
            ranks.state = "finished"

    def _between_steps(self, ranks):
        """The ranks answer a call that trains nothing, finish, or wait."""
        if ranks.calls:
            ranks.answers += 1
            self.send(("answer", ranks.calls.pop(0)[0], ranks.progress.consumed_samples))
        elif self.finish:
            must_write = self.finish.checkpoint or not ranks.takes_snapshots
            if must_write and self.storage_is_away:
                return
            if ranks.takes_snapshots and ranks.replicated < ranks.progress.iteration:
                self._take_snapshots(ranks)
            if must_write and ranks.last_checkpoint < ranks.progress.iteration:
                self.send(("shards", ranks.progress))
            ranks.state = "finished"

    def _take_snapshots(self, ranks):
        for group, name in enumerate(ranks.nodes):
            for holder in (self.machines[name], self.machines.get(self.partners.get(name))):
                if holder and holder.answers(self.now):
                    holder.snapshots[ranks.generation, group, ranks.taken % 2] = ranks.progress
        ranks.taken, ranks.replicated = ranks.taken + 1, ranks.progress.iteration

    def inventory(self, machine):
        tensor = self.settings.tensor
        return [
            Snapshot(generation, group * tensor + rank, self.groups_of[generation] * tensor, slot, progress, _SHARD)
            for (generation, group, slot), progress in machine.snapshots.items()
            for rank in range(tensor)
        ]

    def holds(self, name, part):
        key = part.generation, part.rank // self.settings.tensor, part.slot
        return self.is_alive(name) and self.machines[name].snapshots.get(key) == part.progress

    def best_snapshot(self, recorded):
        """Worked out without the controller's code."""
        held = {
            (generation, progress.iteration, group)
            for machine in self.machines.values()
            if self.now < machine.dies_at
            for (generation, group, _), progress in machine.snapshots.items()
        }
        counts = Counter((generation, iteration) for generation, iteration, _ in held if iteration <= recorded)
        return max((n for (generation, n), count in counts.items() if count == self.groups_of[generation]), default=0)
