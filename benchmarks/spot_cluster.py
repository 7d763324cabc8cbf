"""A cluster of GPU nodes that follows a spot trace, with the real controller on it and a time for everything else.

`benchmarks/spot_simulation.py` is the benchmark. Here a snapshot has one part for each node, and not for each rank.
"""

import heapq
import itertools
import math
import random
from collections import Counter
from dataclasses import dataclass, field

from packtrain.checkpoint.snapshot import Snapshot
from packtrain.checkpoint.state import Progress, Shard
from packtrain.elastic import actions, events
from packtrain.elastic.controller import step
from packtrain.elastic.groups import GroupStatus
from packtrain.elastic.placement import Agent, Node
from packtrain.elastic.reshaping import SETTLE_SECONDS
from packtrain.elastic.state import ControllerState, Lifecycle
from packtrain.layout.gpus import named_gpu
from packtrain.layout.lessons import Lessons

GPUS_ON_A_NODE = 8
_GROUP_SECONDS = 1.0  # for a rank group's actor to come up
_JUST_BEFORE = 0.01  # seconds before an iteration's end, when the controller has its last chance to give an order
_SHARD = Shard("", 0, ())

# What a device's time can go into. All but the first is lost.
KEPT = "iterations that count"
SLOWER = "a layout that is slower than the shipped one"
REPEATED = "whole iterations that are repeated"
CUT_SHORT = "iterations that a fault cuts short"
PAUSED = "pauses"
IDLE = "devices that the layout leaves idle"
GETTING_READY = "nodes that get ready"
USES = KEPT, SLOWER, REPEATED, CUT_SHORT, PAUSED, IDLE, GETTING_READY


@dataclass
class _Machine:
    added_at: float
    ready_at: float = math.inf
    died_at: float = math.inf
    # By generation, part and slot: the snapshot, when it is whole here, and the machine that it comes from.
    held: dict = field(default_factory=dict)


@dataclass
class _Ranks:
    order: actions.StartRanks
    hosts: list  # each node once
    seconds: float  # of an iteration
    iteration: int
    last_checkpoint: int
    state: str = "starting"
    began_at: float | None = None  # of the iteration in hand
    checkpoint_after: int = 0
    finish: object = None
    newest_slot: int | None = None
    replicated: int = 0
    copied_at: float = 0.0
    written_at: float = 0.0
    slot_being_written: int = 0
    delay: float = 0.0  # that a checkpoint has added to the iteration in hand
    is_broken: bool = False


class SpotCluster:
    """Plays a trace, carries out the controller's orders, and books each second of each device to one of `USES`."""

    def __init__(self, trace, policy, assumed, settings, replicas, usual_device_seconds, seed):
        """What an iteration costs beyond `usual_device_seconds` is lost. `seed` draws the nodes' ids."""
        self.policy = policy
        self.assumed = assumed
        self.state = ControllerState(settings, replicas)
        self.device_seconds = Counter()
        self.counts = Counter()
        self.iteration = 0
        self._usual_device_seconds = usual_device_seconds
        self._now = 0.0
        self._end = trace[-1].seconds
        self._agenda = []
        self._order = itertools.count()
        self._machines = {}  # those that the driver takes to be there
        self._groups = {}  # by number: the node, and when the group is up
        self._used_groups = set()
        self._compiled = set()
        self._ranks = None
        self._generation = self._furthest = self._checkpoint = 0
        self._partners = {}
        self._costs = []  # of each iteration that counts so far, in device-seconds
        gpu = named_gpu(assumed.gpu)
        card = {"name": assumed.gpu, "memory": int(gpu.memory * 2**30), "capability": (gpu.capability, 0)}
        self._facts = {"gpus": [card]}
        for event in trace:
            name = f"{random.Random(f'{seed} {event.node}').getrandbits(48):012x}"  # Ray's ids have no order
            self._at(event.seconds, self._add if event.kind == "add" else self._remove, name)

    def run(self):
        while self._agenda and self._agenda[0][0] <= self._end and self.state.lifecycle != Lifecycle.ENDED:
            self._advance(self._agenda[0][0])
            while self._agenda and self._agenda[0][0] <= self._now:
                _, _, happen, arguments = heapq.heappop(self._agenda)
                happen(*arguments)
            self._tell_the_controller()
        if self.state.error:
            raise self.state.error
        self._book_the_iteration_in_hand(KEPT)
        for cost in self._costs:
            self.device_seconds[KEPT] += min(cost, self._usual_device_seconds)
            self.device_seconds[SLOWER] += max(cost - self._usual_device_seconds, 0)
        return self

    def _at(self, seconds, happen=lambda: None, *arguments):
        """Have something happen at this time. The controller gets to look then, even if nothing does."""
        heapq.heappush(self._agenda, (seconds, next(self._order), happen, arguments))

    # The books.

    def _advance(self, now):
        """Book the time until `now`. That of the devices which train is booked when their iteration ends."""
        seconds = now - self._now
        living = [each for each in self._machines.values() if each.died_at == math.inf]
        ready = GPUS_ON_A_NODE * sum(each.ready_at <= self._now for each in living)
        self.device_seconds[GETTING_READY] += seconds * (GPUS_ON_A_NODE * len(living) - ready)
        if self._ranks and self._ranks.began_at is not None:
            self.device_seconds[IDLE] += seconds * (ready - self._ranks.order.shape.choice.layout.world_size)
        else:
            self.device_seconds[PAUSED] += seconds * ready
        self._now = now

    def _take_the_iteration_in_hand(self):
        ranks = self._ranks
        if not ranks or ranks.began_at is None:
            return 0.0
        began_at, ranks.began_at = ranks.began_at, None
        return (self._now - began_at) * ranks.order.shape.choice.layout.world_size

    def _book_the_iteration_in_hand(self, use):
        self.device_seconds[use] += self._take_the_iteration_in_hand()

    # The nodes.

    def _add(self, name):
        self._machines[name] = _Machine(self._now)

    def _remove(self, name):
        """The node is gone without notice."""
        machine = self._machines[name]
        machine.died_at = self._now
        if self._ranks and name in self._ranks.hosts:
            self._ranks.is_broken = True
            self._book_the_iteration_in_hand(CUT_SHORT)
        self._at(self._now + self.assumed.noticing_seconds, self._forget, name, machine)

    def _forget(self, name, machine):
        if self._machines.get(name) is machine:
            del self._machines[name]

    def _is_alive(self, name):
        return name in self._machines and self._machines[name].died_at == math.inf

    def _warm_at(self, number):
        name, up_at = self._groups[number]
        if number in self._used_groups or self.policy.restarts:
            return up_at
        return max(up_at, self._machines[name].ready_at) + self.assumed.warm_up_seconds

    # What the controller is told.

    def _tell_the_controller(self, *answers):
        pending = [*self._observations(), *answers, events.TimePassed(self._now)]
        before = self.state
        while pending:
            self.state, to_do = step(self.state, pending.pop(0))
            for action in to_do:
                if answer := self._perform(action):
                    pending += [answer]
        if self.state.lifecycle != before.lifecycle or self.state.placement != before.placement:
            self._at(self._now + 0.05)
        elif self.state.waiting_cost and not before.waiting_cost:
            self._at(self._now + SETTLE_SECONDS + 0.05)
        elif self.state.lifecycle not in (Lifecycle.TRAINING, Lifecycle.STARTING_RANKS):
            self._at(math.floor(self._now) + 1)

    def _observations(self):
        now = self._now
        memory = int(self.assumed.host_memory_gb * 1e9)
        room = GPUS_ON_A_NODE // self.state.settings.group_size
        nodes = {}
        for name, machine in self._machines.items():
            preparing = machine.ready_at < math.inf
            is_ready = machine.ready_at <= min(now, machine.died_at)
            agent = Agent.READY if is_ready else Agent.STARTING if preparing else Agent.NONE
            hardware = {"facts": self._facts, "memory": memory, "free_memory": memory} if is_ready else {}
            nodes[name] = Node(name, room, room, agent=agent, preparing=preparing, **hardware)
        ranks = self._ranks
        placed = {group.number for group in ranks.order.groups} if ranks else ()
        statuses = []
        for number, (name, up_at) in self._groups.items():
            if up_at <= now and name in self._machines:
                running = {"state": ranks.state, "replicated": ranks.replicated} if number in placed else {}
                is_warm = self._warm_at(number) <= now
                statuses.append(GroupStatus(number, name, is_warm=is_warm, generation=self._generation, **running))
        progress = events.ProgressSeen(self.iteration, self._furthest, self._checkpoint)
        return progress, events.GroupsSeen(statuses, {}), events.NodesSeen(nodes)

    # What it orders.

    def _perform(self, action):
        now = self._now
        match action:
            case actions.StartAgent(name) if self._machines[name].ready_at == math.inf:
                self._machines[name].ready_at = now + self.assumed.ready_seconds
                self._at(now + self.assumed.ready_seconds)
                self._at(now + self.assumed.ready_seconds + self.assumed.warm_up_seconds)
            case actions.EndAgent(name):
                self._machines[name].ready_at = math.inf
                self._machines[name].held = {}
            case actions.StartGroup(number, name):
                self._groups[number] = name, now + _GROUP_SECONDS
                self._at(now + _GROUP_SECONDS)
                self._at(now + _GROUP_SECONDS + self.assumed.warm_up_seconds)
            case actions.EndGroup(number):
                del self._groups[number]
            case actions.StartRanks():
                self._start_ranks(action)
            case actions.SetPartners(partners) if not self.policy.saves_plainly:
                self._partners = partners
            case actions.RequestCheckpoint(after):
                self._ranks.checkpoint_after = after
            case actions.FinishIteration(finish):
                self.counts["planned changes"] += self._ranks.finish is None
                self._ranks.finish = finish
            case actions.StopRanks():
                self._book_the_iteration_in_hand(CUT_SHORT)
                self._ranks = None
            case actions.ListSnapshots():
                living = (name for name in self._machines if self._is_alive(name))
                return events.SnapshotsListed({name: self._inventory(self._machines[name]) for name in living})
            case actions.SaveSnapshot(snapshot, holders):
                writers = set(holders.values())
                self._at(now + self._storage_seconds(len(writers)), self._saved, snapshot.iteration, writers)
            case actions.FreeSnapshots(newest, spared):
                for machine in self._machines.values():
                    machine.held = {key: it for key, it in machine.held.items() if key[0] >= newest or key[0] == spared}
            case actions.RecordFault():
                self.counts["faults"] += 1
        return None

    def _inventory(self, machine):
        return [each for each, whole_at, source in machine.held.values() if whole_at <= min(self._now, source.died_at)]

    def _storage_seconds(self, nodes):
        rate = min(nodes * self.assumed.node_storage_gb_per_s, self.assumed.storage_gb_per_s)
        return self.state.settings.state_bytes / 1e9 / rate

    def _copy_seconds(self, nodes):
        return self.state.settings.state_bytes / 1e9 / nodes / self.assumed.copy_gb_per_s

    def _saved(self, iteration, writers):
        if all(map(self._is_alive, writers)):
            self._checkpoint = iteration
        self._tell_the_controller(events.SnapshotSaved())

    # The ranks.

    def _start_ranks(self, order):
        shape = order.shape
        restored = order.snapshot.iteration if order.snapshot else self._checkpoint
        self.counts["returns to a checkpoint"] += not order.snapshot and restored < self.iteration
        self.device_seconds[REPEATED] += sum(self._costs[restored:])
        del self._costs[restored:]
        self.iteration = restored
        self._generation = order.generation
        hosts = sorted(set(shape.nodes))
        seconds = self.assumed.slowdown * self.state.chooser.seconds(shape.choice, shape.devices, Lessons())
        ranks = self._ranks = _Ranks(order, hosts, seconds, restored, self._checkpoint)
        ranks.is_broken = not all(map(self._is_alive, hosts))
        ring = {host: (partner,) for host, partner in zip(hosts, [*hosts[1:], hosts[0]], strict=True)}
        self._partners = ring if self.policy.saves_plainly else order.partners
        if order.snapshot:
            reading = self._copy_seconds(len(hosts))
        else:
            reading = self._storage_seconds(len(hosts)) if restored else 0
        self._at(self._now + self._forming_seconds(order) + reading, self._unless_broken, ranks, self._begin_iteration)

    def _forming_seconds(self, order):
        """Return how long the ranks take before they can read their state."""
        assumed = self.assumed
        numbers = [group.number for group in order.groups]
        is_a_restart = self.policy.restarts or not order.keep_processes or self._used_groups.isdisjoint(numbers)
        warming_up = max(max(map(self._warm_at, numbers)) - self._now, 0)
        self._used_groups.update(numbers)
        choice = order.shape.choice
        kernels = choice.layout.tensor, choice.layout.context, choice.micro_size, choice.parallel.sequence
        compiling = assumed.compiling_seconds * (kernels not in self._compiled)
        self._compiled.add(kernels)
        return compiling + (assumed.restart_seconds if is_a_restart else warming_up + assumed.reforming_seconds)

    def _unless_broken(self, ranks, happen, *arguments):
        if ranks is self._ranks and not ranks.is_broken:
            happen(ranks, *arguments)

    def _begin_iteration(self, ranks):
        if (
            ranks.state == "starting"
            and ranks.iteration
            and ranks.order.take_snapshots
            and not self.policy.saves_plainly
        ):
            self._take_a_snapshot(ranks, 0)
        ranks.state = "running"
        ranks.began_at = self._now
        self._at(self._now + ranks.seconds - _JUST_BEFORE)
        self._at(self._now + ranks.seconds, self._unless_broken, ranks, self._end_iteration)

    def _end_iteration(self, ranks):
        """Save as `trainer/saving/` does: no snapshot while the last is being copied, or its slot is being written."""
        now = self._now
        self._costs.append(self._take_the_iteration_in_hand())
        self.iteration = ranks.iteration = ranks.iteration + 1
        self._furthest = max(self._furthest, self.iteration)
        self.state = step(self.state, events.IterationTimed(ranks.seconds + ranks.delay))[0]
        ranks.delay = 0.0
        every = self.assumed.checkpoint_every
        is_writing = now < ranks.written_at
        checkpoint = (
            ranks.iteration // every > ranks.last_checkpoint // every
            or (0 < ranks.checkpoint_after >= ranks.last_checkpoint and not is_writing)
            or bool(ranks.finish and (ranks.finish.checkpoint or not ranks.order.take_snapshots))
        )
        must_wait = is_writing and (checkpoint or self._free_slot(ranks) is None)
        if checkpoint or ranks.finish or not (must_wait or now < ranks.copied_at):
            self._at(ranks.written_at if must_wait else now, self._unless_broken, ranks, self._save, checkpoint)
        else:
            self._begin_iteration(ranks)

    def _save(self, ranks, checkpoint):
        now = self._now
        if checkpoint:
            ranks.last_checkpoint = ranks.iteration
            ranks.slot_being_written = self._free_slot(ranks)
            ranks.written_at = now + self.assumed.offloading_seconds + self._storage_seconds(len(ranks.hosts))
            self._at(ranks.written_at, self._unless_broken, ranks, self._commit, ranks.iteration)
        if ranks.order.take_snapshots:
            self._take_a_snapshot(ranks, ranks.slot_being_written if checkpoint else self._free_slot(ranks))
        if ranks.finish:
            self._at(
                max(now, ranks.copied_at, ranks.written_at), self._unless_broken, ranks, setattr, "state", "finished"
            )
        elif checkpoint and not ranks.order.take_snapshots:
            self._at(ranks.written_at, self._unless_broken, ranks, self._begin_iteration)
        elif checkpoint:
            ranks.delay = self.assumed.checkpoint_delay_seconds
            self._at(now + ranks.delay, self._unless_broken, ranks, self._begin_iteration)
        else:
            self._begin_iteration(ranks)

    def _commit(self, ranks, iteration):
        self._checkpoint = iteration
        self.counts["checkpoints"] += 1

    def _free_slot(self, ranks):
        busy = ranks.newest_slot, ranks.slot_being_written if self._now < ranks.written_at else None
        count = 3 if ranks.order.spare_buffer and not self.policy.saves_plainly else 2
        return next((slot for slot in range(count) if slot not in busy), None)

    def _take_a_snapshot(self, ranks, slot):
        """Each node copies its part to its partners, one after another."""
        taken_at = self._now + self.assumed.offloading_seconds
        copying_from = max(taken_at, ranks.copied_at)
        seconds = self._copy_seconds(len(ranks.hosts))
        generation = ranks.order.generation
        for part, host in enumerate(ranks.hosts):
            snapshot = Snapshot(generation, part, len(ranks.hosts), slot, Progress(ranks.iteration), _SHARD)
            for turn, name in enumerate((host, *self._partners.get(host, ()))):
                whole_at = copying_from + turn * seconds if turn else taken_at
                ranks.copied_at = max(ranks.copied_at, whole_at)
                if name in self._machines:
                    self._machines[name].held[generation, part, slot] = snapshot, whole_at, self._machines[host]
        ranks.newest_slot = slot
        if not ranks.replicated:  # the controller only waits for a generation's first
            self._at(ranks.copied_at, self._unless_broken, ranks, setattr, "replicated", ranks.iteration)
