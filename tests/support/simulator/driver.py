"""Stands where `driver/loop.py` does, between the controller and the world, and checks each of its orders."""

import functools
import itertools

from packtrain import InputError
from packtrain.checkpoint.state import Progress
from packtrain.elastic import actions, events
from packtrain.elastic.checkpoint_clock import CheckpointClock
from packtrain.elastic.controller import step
from packtrain.elastic.groups import GroupStatus, RankStatus
from packtrain.elastic.placement import Agent, Node
from packtrain.elastic.state import ControllerState
from packtrain.layout.lessons import Lessons
from packtrain.node.messages import Failure, FailureKind, Heartbeat
from tests.support.simulator.world import Ranks

_FACTS = {"core_flops": 5e10, "cores": 1}
_ELSEWHERE = {"space": "another machine"}  # a process of which only its reports tell whether it lives
_UNFIT = InputError("unfit")


class Stored:
    """The run folder, which outlives a driver."""

    def __init__(self):
        self.records = []  # the samples of each iteration
        self.checkpoint = Progress()
        self.ticket = None  # for a rescue
        self.lessons = Lessons()
        self.steps, self.counted = {}, 0  # of the user's own loop: each one's rows, and the last that counts

    def commit(self, progress):
        records = self.records[: progress.iteration]
        assert len(records) == progress.iteration, "a checkpoint lies beyond the records"
        is_unbroken = all(one.stop == other.start for one, other in itertools.pairwise(records))
        assert is_unbroken and progress.consumed_samples == records[-1].stop, "a sample was lost or repeated"
        self.checkpoint = progress


@functools.lru_cache(1024)
def _node(name, room, free_room, draining, agent, preparing, lost_an_agent, memory, refused, zone, is_known):
    hardware = {"facts": _FACTS, "memory": 1 << 36, "kind": "CPU / "} if is_known else {}
    refusal = _UNFIT if refused else None
    return Node(name, room, free_room, draining, agent, preparing, lost_an_agent, memory, refusal, zone, **hardware)


@functools.lru_cache(16)
def _rank_status(activity, steps, waiting, silent_s):
    return RankStatus(1, Heartbeat(activity, steps, waiting, where="f"), silent_s)


class SimulatedDriver:
    counts_steps = False

    def __init__(self, world, stored, replicas, counts):
        self.world, self.stored, self.counts = world, stored, counts
        self.state = ControllerState(
            world.settings,
            replicas,
            now=world.now,
            since=world.now,
            lessons=stored.lessons.for_a_new_start(),
            clock=CheckpointClock(world.now, stored.checkpoint.iteration, world.now),
        )
        self.samples = list(stored.records)  # the storage may lag behind these
        self.furthest, self.faults_in_a_row, self.ending = stored.checkpoint.iteration, 0, None
        self.early, self.written, self.commits = {}, [], []  # records, complete shards, and manifests to write
        self.saving = self.last_start = None
        self.heard, self.aggregator_back_at = {}, 0.0
        self.known = set()  # the nodes that have been ready
        self.needs_no_new_processes = True
        self.has_kept_processes = False
        self.undisturbed_from = 0  # an iteration after which nothing has kept a checkpoint from being written

    def tell(self, *observed):
        pending = list(observed)
        while pending and not self.ending:
            self.state, to_do = step(self.state, pending.pop(0))
            for action in to_do:
                if answer := self.perform(action):
                    pending += [self.progress(), self.nodes(), *[answer] * (1 + (self.world.draw.random() < 0.03))]

    def tick(self):
        world, away = self.world, self.world.now < self.aggregator_back_at
        if not away:
            self.receive()
        if not world.storage_is_away and world.draw.random() < 0.3:
            self.flush()
        while self.commits and not world.storage_is_away and world.draw.random() < 0.7:
            self.commit(self.commits.pop(0))
        saved = self.save_snapshot() if self.saving and not self.commits and not world.storage_is_away else []
        stalled = world.now - world.storage_away_from if world.storage_is_away else 0
        slow = {name: world.machines[name].slowdown for name in self.state.placed_nodes if name in world.machines}
        stragglers = {name: by for name, by in slow.items() if by > 1 and self.state.has_trained}
        seen = events.StorageSeen(stalled, 0), events.StragglersSeen(stragglers), self.groups(away), self.nodes()
        seen += self.poll_the_loop(away)
        self.tell(self.progress(), *saved, *seen, events.TimePassed(world.now))
        self.check_the_work_at_risk(is_disturbed=away or world.storage_is_away or world.finish)

    def flush(self):
        """The writer's thread catches up with the records and the rescue's ticket, and the ranks hear of it."""
        world = self.world
        self.stored.records = list(self.samples)
        if world.generation:
            rescuers = {name: _ELSEWHERE for name, machine in world.machines.items() if machine.answers(world.now)}
            self.stored.ticket = {"rescuers": rescuers, "counts_steps": self.counts_steps}
        if world.ranks:
            world.ranks.stored_records = len(self.samples)

    def check_the_work_at_risk(self, is_disturbed):
        """An iteration takes at least a second. A checkpoint's records and shards may each come 6 s late, twice."""
        ranks, interval = self.world.ranks, self.world.settings.checkpoint_interval
        if ranks and is_disturbed:
            self.undisturbed_from = ranks.progress.iteration
        elif ranks and interval not in (0, "auto"):
            at_risk = ranks.progress.iteration - max(self.stored.checkpoint.iteration, self.undisturbed_from)
            assert at_risk < interval + 24, f"{at_risk} iterations are at risk"

    def poll_the_loop(self, aggregator_is_away):
        return ()

    def add_answer(self, number, consumed):
        raise AssertionError("nothing was asked")

    # What the controller is told.

    def receive(self):
        world, samples = self.world, self.samples
        due = [each for each in world.in_flight if each[0] <= world.now]
        world.in_flight = [each for each in world.in_flight if each[0] > world.now]
        for _, generation, message in due:
            if isinstance(message, Failure):
                self.tell(events.RankFailed(generation, message))
            elif generation == self.state.generation and message[0] == "shards":
                self.written.append(message[1])
            elif generation == self.state.generation and message[0] == "answer":
                self.add_answer(*message[1:])
            elif generation == self.state.generation:
                self.early[message[1]] = message[2]
                self.tell(events.IterationTimed(1.0))
        while following := self.early.pop(len(samples) + 1, None):
            assert following.start == (samples[-1].stop if samples else 0), "a sample was lost or repeated"
            samples.append(following)
            if len(samples) > self.furthest:
                self.furthest, self.faults_in_a_row = len(samples), 0
        for progress in self.written:
            if self.promised < progress.iteration <= len(samples):
                self.commits.append(progress)
        self.written = [progress for progress in self.written if progress.iteration > self.promised]

    @property
    def promised(self):
        return max(each.iteration for each in (self.stored.checkpoint, *self.commits))

    def progress(self):
        pending = self.promised if self.commits or self.saving else None
        return events.ProgressSeen(len(self.samples), self.furthest, self.stored.checkpoint.iteration, pending)

    def nodes(self):
        now, nodes = self.world.now, {}
        for name, each in self.world.machines.items():
            if each.agent_since is not None and each.agent_since < each.dies_at < now - 1.5:
                each.lose_agent()
                each.lost_an_agent = True
            preparing = each.preparing_since is not None
            each.refused |= each.unfit and preparing and now > each.preparing_since + 2
            if (agent := each.agent(now)) is Agent.READY:
                self.known.add(name)
            seen = now >= each.draining_from, agent, preparing, each.lost_an_agent, each.memory, each.refused
            nodes[name] = _node(name, each.room, each.room - each.taken, *seen, each.zone, name in self.known)
        return events.NodesSeen(nodes)

    def groups(self, away):
        world, now = self.world, self.world.now
        lost = {number: group.loss for number, group in world.groups.items() if group.lost_at <= now}
        if away:
            return events.GroupsSeen(list(self.state.statuses.values()), lost, fresh=False)
        late = world.draw.randrange(10 * len(world.groups) + 1)
        places = {number: place for place, number in enumerate(world.ranks.groups)} if world.ranks else {}
        statuses = []
        for index, (number, group) in enumerate(world.groups.items()):
            if now >= group.up_at and not group.is_silent and index != late:
                status = self.status(number, group, places.get(number))
                self.heard[number] = now, status
                statuses.append(status)
            elif number in self.heard:
                at, status = self.heard[number]
                statuses.append(GroupStatus(**vars(status) | {"silent_s": now - at}))
        return events.GroupsSeen(statuses, lost)

    def status(self, number, group, place):
        world, ranks = self.world, self.world.ranks
        is_warm = world.now >= group.warm_at
        if place is None:
            state = "idle" if world.now >= group.idle_at else "stopping"
            return GroupStatus(number, group.node, is_warm=is_warm, generation=world.generation, state=state)
        stuck, since, beating = ranks.held_up_by or (None, 0, True)
        waits_to_write = world.storage_is_away and stuck is None
        activity = "starting" if ranks.state == "starting" else "saving" if waits_to_write else "training"
        activity = "waiting" if activity == "training" and ranks.calls == [] and not world.finish else activity
        silent_s = world.now - since if stuck == place and not beating else 0
        rank = _rank_status(activity, ranks.progress.iteration + ranks.answers, stuck != place, silent_s)
        running = {"state": ranks.state, "ranks": {place * world.settings.group_size: rank}}
        return GroupStatus(
            number, group.node, is_warm=True, generation=world.generation, replicated=ranks.replicated, **running
        )

    # What it orders.

    def best(self):
        """While ranks run, a snapshot counts although its record is still on the way."""
        ranks = self.world.ranks
        recorded = max(len(self.samples), ranks.progress.iteration if ranks else 0)
        return max(self.promised, self.world.best_snapshot(recorded))

    def perform(self, action):
        world = self.world
        match action:
            case actions.StartAgent(name, prepare):
                machine = world.machines[name]
                machine.agent_since = world.now if machine.agent_since is None else machine.agent_since
                if prepare and machine.preparing_since is None:
                    machine.preparing_since = world.now
            case actions.EndAgent() | actions.FreeSnapshots():
                self.free(action)
            case actions.StartGroup(number, name):
                assert number not in world.groups
                world.start_group(number, name)
                held = sum(group.node == name for group in world.groups.values())
                assert held <= world.machines[name].room, "a node got more rank groups than it has room for"
            case actions.EndGroup(number):
                assert not (world.ranks and number in world.ranks.groups), "a group was ended under running ranks"
                del world.groups[number]
            case actions.RequestCheckpoint(after):
                world.ranks.checkpoint_after = after
                self.counts["timed checkpoints"] += 1
            case actions.StoreLessons(lessons):
                if lessons.shortages != self.stored.lessons.shortages:
                    self.counts["leaner settings"] += 1
                    too_large = (each.candidate.micro_size > world.largest_micro_size for each in lessons.shortages)
                    assert all(too_large), "the run learned of a shortage that there never was"
                self.stored.lessons = lessons
            case actions.StartRanks():
                self.start_ranks(action)
            case actions.SetPartners(partners):
                world.partners = partners
            case actions.FinishIteration(finish):
                world.finish = finish
            case actions.StopRanks():
                if world.draw.random() < 0.2:
                    world.groups[world.draw.choice(world.ranks.groups)].idle_at = world.now + world.draw.uniform(0, 8)
                world.ranks = None
            case actions.ListSnapshots():
                assert not world.ranks, "snapshots were listed while ranks could overwrite them"
                answering = {name: each for name, each in world.machines.items() if each.answers(world.now)}
                return events.SnapshotsListed({name: world.inventory(each) for name, each in answering.items()})
            case actions.SaveSnapshot():
                self.saving = action
            case actions.RecordFault(failure):
                self.faults_in_a_row += 1
                self.needs_no_new_processes = False
                self.counts[f"judged {failure.kind}"] += 1
            case actions.RecordSetAside():
                self.counts["set aside"] += 1
            case actions.End() | actions.GiveUpOnStorage():
                self.ending = action
        return None

    def free(self, action):
        before = self.best()
        if isinstance(action, actions.EndAgent):
            self.world.machines[action.node].lose_agent()
        else:
            for machine in self.world.machines.values():
                held = machine.snapshots.items()
                machine.snapshots = {k: v for k, v in held if k[0] >= action.newest or k[0] == action.spared}
        ranks = self.world.ranks
        if ranks and (ranks.held_up_by or not all(map(self.world.is_alive, ranks.nodes))):
            return  # a fault that the controller cannot have heard of yet may have taken the newer state
        # An earlier generation may have got further than the iteration that was restored; that part was rolled back.
        needed = min(before, ranks.replicated) if ranks and ranks.replicated else before
        assert self.best() >= needed, f"{action} gave up the state of iteration {needed}"

    def start_ranks(self, order):
        world, stored = self.world, self.stored
        restored = order.snapshot.state.progress if order.snapshot else stored.checkpoint
        assert restored.iteration <= len(self.samples), "the records would have a hole"
        assert restored.iteration >= self.best(), f"the state of iteration {self.best()} was given up"
        parts = [part for part, _ in order.snapshot.parts] if order.snapshot else []
        assert all(world.holds(order.holders[part.key], part) for part in parts), "it gave up the state to restore"
        self.check_the_shape(order)
        self.counts["from a snapshot" if order.snapshot else "from a checkpoint"] += 1
        del self.samples[restored.iteration :]
        self.early, self.written = {}, []
        self.undisturbed_from = restored.iteration
        world.generation, world.finish, world.partners = order.generation, None, order.partners
        world.hosts_of[order.generation] = order.shape.nodes
        world.rows_of[order.generation] = {}
        numbers = tuple(group.number for group in order.groups)
        described = order.shape.nodes, order.shape.choice.micro_size, restored, order.take_snapshots
        ranks = world.ranks = Ranks(order.generation, numbers, *described, world.now + 0.5)
        ranks.last_checkpoint = stored.checkpoint.iteration
        ranks.stored_records = restored.iteration
        self.hand_over_the_processes(ranks, order.keep_processes)
        if silent := [place for place, number in enumerate(numbers) if world.groups[number].is_silent]:
            world.fail(silent[0], None)
        elif not order.snapshot and restored.iteration and world.storage_is_away:
            world.fail(0, FailureKind.TRANSIENT)
        self.last_start = order

    def check_the_shape(self, order):
        settings, layout, nodes = self.world.settings, order.shape.choice.layout, order.shape.nodes
        assert tuple(self.world.groups[group.number].node for group in order.groups) == nodes
        assert len({group.number for group in order.groups}) * settings.group_size == layout.world_size
        fewest, most = self.state.replicas
        assert (0 if settings.chooses_its_layout else fewest) <= len(nodes) / settings.stages <= most
        assert len(nodes) % (settings.stages * settings.step) == 0
        together = layout.tensor // settings.group_size
        on_one_node = (len(set(nodes[at : at + together])) == 1 for at in range(0, len(nodes), together))
        assert all(on_one_node), "a tensor-parallel group lies on several nodes"
        self.counts["most ranks"] = max(self.counts["most ranks"], layout.world_size)
        before = self.last_start and self.last_start.shape.choice.layout
        self.counts["other replicas"] += bool(before) and before.replica_size != layout.replica_size

    def hand_over_the_processes(self, ranks, keep):
        assert keep or not self.needs_no_new_processes, "healthy ranks lost their processes"
        self.needs_no_new_processes = True
        self.has_kept_processes = False
        for place, group in enumerate(map(self.world.groups.get, ranks.groups)):
            is_kept = keep and group.has_had_ranks
            self.has_kept_processes |= is_kept
            self.counts["groups with kept processes" if is_kept else "groups with new processes"] += 1
            group.has_had_ranks = True
            group.warm_at = min(group.warm_at, self.world.now)
            group.breaks_with = group.breaks_with if is_kept else None
            if group.breaks_with:
                later = self.world.draw.choice((0, 2)) if group.breaks_with == FailureKind.ERROR else 0
                ranks.breaks = place, group.breaks_with, ranks.progress.iteration + later

    def commit(self, progress):
        self.flush()
        self.stored.commit(progress)

    def save_snapshot(self):
        order, self.saving = self.saving, None
        if all(self.world.holds(order.holders[part.key], part) for part, _ in order.snapshot.parts):
            self.commit(order.snapshot.state.progress)
        return [events.SnapshotSaved()]
