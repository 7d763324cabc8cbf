"""What is really so: the nodes, the rank groups, the ranks, the snapshots and the storage."""

import functools
import itertools
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from packtrain.checkpoint.snapshot import Snapshot
from packtrain.checkpoint.state import Progress, Shard
from packtrain.elastic.groups import NO_ROOM
from packtrain.elastic.placement import Agent
from packtrain.node.messages import Failure, FailureKind

NEVER = float("inf")
KEPT_PROCESS_BROKE = "a kept process broke"
_SHARD = Shard("", 0, ())


class Held(NamedTuple):
    """One rank group's snapshots in one slot, and the first of the metrics records that their holder has with them."""

    progress: Progress
    first_record: int


@dataclass
class Machine:
    room: int
    memory: int
    zone: str | None = None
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
    taken: int = 0  # the room that another run has
    taken_until: float = 0.0
    snapshots: dict = field(default_factory=dict)  # by generation, the rank group's place and slot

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
class Group:
    """A rank group's actor, with its processes."""

    node: str
    up_at: float
    warm_seconds: float  # from when it is up on a node that is ready
    is_reserved: bool = True
    warm_at: float = NEVER
    idle_at: float = 0.0  # when it will have released its last ranks
    has_had_ranks: bool = False
    breaks_with: FailureKind | None = None  # if its processes are kept for another generation
    is_silent: bool = False  # it has died or frozen
    lost_at: float = NEVER  # when Ray says so
    loss: Failure | None = None


@dataclass
class Ranks:
    """One generation. Its ranks move in step, so one that is dead or stuck holds up all."""

    generation: int
    groups: tuple  # their numbers
    nodes: tuple
    micro_size: int
    progress: Progress
    takes_snapshots: bool
    next_at: float
    state: str = "starting"
    taken: int = 0
    replicated: int = 0
    last_checkpoint: int = 0
    checkpoint_after: int = 0  # the driver's order
    stored_records: int = 0  # the last that they know to be in the storage, or to be an earlier generation's
    breaks: tuple | None = None  # a rank group with spoilt processes, how it fails, and after which iteration
    held_up_by: tuple | None = None  # a rank group, since when, and whether its heartbeat goes on
    answers: int = 0
    calls: list | None = None  # of the user's own loop, that they have not begun: a number, and any step's rows


def newest_held(held):
    """Return the newest iteration that has all its parts, of tuples of generation, iteration, part and parts in all.

    It is worked out without the product's code.
    """
    counts = Counter((generation, iteration, parts) for generation, iteration, _, parts in held)
    return max((iteration for (_, iteration, parts), count in counts.items() if count == parts), default=0)


@functools.lru_cache(1024)
def _described(generation, group, slot, groups, group_size, progress):
    ranks = range(group * group_size, (group + 1) * group_size)
    return [Snapshot(generation, rank, groups * group_size, slot, progress, _SHARD) for rank in ranks]


class World:
    def __init__(self, draw, settings, checkpoint_every, zones):
        self.draw = draw
        self.settings = settings
        self.checkpoint_every = checkpoint_every
        self.zones = zones
        self.now = 0.0
        self.machines = {"head": Machine(0, draw.choice((1 << 20, 1 << 40)))}
        self._names = itertools.count()
        self.storage_away_from = NEVER
        self.storage_back_at = 0.0
        self.bad_data_at = None
        self.largest_micro_size = NEVER  # that the devices have memory for
        self.forget_the_driver()

    def forget_the_driver(self):
        """A driver's agents, rank groups and ranks end with it."""
        for machine in self.machines.values():
            machine.lose_agent()
            machine.lost_an_agent = machine.refused = False
        self.groups = {}  # by number
        self.ranks = self.finish = None
        self.generation = 0
        self.partners = {}
        self.hosts_of = {}  # by generation, the node of each rank group
        self.rows_of = {}  # by generation and iteration
        self.in_flight = []  # when it arrives, its generation, and a message

    def add_machine(self, room, **traits):
        memory = self.draw.choices((1 << 40, 6 * self.settings.state_bytes, 1 << 20), (90, 9, 1))[0]
        self.machines[f"n{next(self._names):06d}"] = Machine(room, memory, self.draw.choice(self.zones), **traits)

    def free_room(self, name):
        machine = self.machines[name]
        return machine.room - machine.taken - sum(it.node == name and it.is_reserved for it in self.groups.values())

    def start_group(self, number, name):
        group = Group(name, self.now + self.draw.uniform(0.2, 2), self.draw.choice((0, 1, 5)))
        if self.free_room(name) < 1:
            group.is_reserved = False
            self.silence(group, 10, NO_ROOM)
        self.groups[number] = group

    def silence(self, group, noticed_after, cause="lost"):
        group.is_silent = True
        if self.now + noticed_after < group.lost_at:
            group.lost_at = self.now + noticed_after
            group.loss = Failure(FailureKind.GROUP, None, cause, node=group.node)
        places = enumerate(self.ranks.groups if self.ranks else ())
        if (place := next((place for place, number in places if self.groups[number] is group), None)) is not None:
            self.fail(place, None)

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

    def fail(self, group, kind, cause="it broke"):
        ranks, size = self.ranks, self.settings.group_size
        ranks.held_up_by = ranks.held_up_by or (group, self.now, False)
        if kind:
            self.send(Failure(kind, group * size, cause), may_be_lost=kind == FailureKind.CRASH)
        if len(ranks.nodes) > 1 and self.draw.random() < 0.8:
            other = (group + 1) % len(ranks.nodes)
            self.send(Failure(FailureKind.COLLECTIVE, other * size, "its peer has gone"), may_be_lost=True)

    def advance(self, seconds):
        now = self.now = self.now + seconds
        for group in self.groups.values():
            if group.lost_at == NEVER and not self.is_alive(group.node):
                self.silence(group, self.draw.uniform(1, 60))
            elif group.warm_at == NEVER and not group.is_silent and self.machines[group.node].agent(now) == Agent.READY:
                group.warm_at = max(now, group.up_at) + group.warm_seconds
        for name, machine in list(self.machines.items()):
            machine.taken *= now < machine.taken_until
            if machine.noticed_at <= now:
                del self.machines[name]
        ranks = self.ranks
        if ranks and ranks.state != "finished" and not ranks.held_up_by and now >= ranks.next_at:
            self._move(ranks)

    def _move(self, ranks):
        machines = [self.machines[name] for name in ranks.nodes]
        ranks.next_at = self.now + max(machine.slowdown for machine in machines)
        if broken := [index for index, machine in enumerate(machines) if machine.bad]:
            for index in broken:
                self.fail(index, FailureKind.CRASH)
        elif ranks.breaks and ranks.progress.iteration >= ranks.breaks[2]:
            self.fail(*ranks.breaks[:2], KEPT_PROCESS_BROKE)
        elif ranks.state == "starting":
            ranks.state = "running"
            is_in_time = ranks.calls is not None or self.draw.random() < 0.5  # else the first iteration's overtakes it
            if ranks.takes_snapshots and ranks.progress.iteration and is_in_time:
                self._take_snapshots(ranks)
        elif ranks.progress.iteration == self.settings.iterations:  # a fault cut the last checkpoint short
            if not self.storage_is_away:
                ranks.state = "finished"
                self.send(("shards", ranks.progress))
        elif ranks.calls is not None and not (ranks.calls and ranks.calls[0][1]):
            self._between_steps(ranks)
        elif ranks.micro_size > self.largest_micro_size:
            self.fail(self.draw.randrange(len(machines)), FailureKind.MEMORY)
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
        self.rows_of[ranks.generation][iteration] = rows
        self.send(("record", iteration, rows))
        if ranks.takes_snapshots and (self.finish or self.draw.random() < 0.6):
            self._take_snapshots(ranks)
        due = iteration // self.checkpoint_every > ranks.last_checkpoint // self.checkpoint_every
        due = due or 0 < ranks.checkpoint_after >= ranks.last_checkpoint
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
        held = Held(ranks.progress, ranks.stored_records + 1)
        answering = {name: each for name, each in self.machines.items() if each.answers(self.now)}
        for group, host in enumerate(ranks.nodes):
            for name in (host, *self.partners.get(host, ())):
                if name in answering:
                    answering[name].snapshots[ranks.generation, group, ranks.taken % 2] = held
        ranks.taken, ranks.replicated = ranks.taken + 1, ranks.progress.iteration

    def inventory(self, machine):
        size = self.settings.group_size
        return [
            snapshot
            for key, held in machine.snapshots.items()
            for snapshot in _described(*key, len(self.hosts_of[key[0]]), size, held.progress)
        ]

    def holds(self, name, part):
        key = part.generation, part.rank // self.settings.group_size, part.slot
        held = self.is_alive(name) and self.machines[name].snapshots.get(key)
        return bool(held) and held.progress == part.progress

    def best_snapshot(self, recorded):
        return newest_held(
            {
                (generation, held.progress.iteration, group, len(self.hosts_of[generation]))
                for machine in self.machines.values()
                if self.now < machine.dies_at
                for (generation, group, _), held in machine.snapshots.items()
                if held.progress.iteration <= recorded
            }
        )
