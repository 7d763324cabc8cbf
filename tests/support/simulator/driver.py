"""Stands where `driver/loop.py` does, between the controller and the world, and checks each of its orders."""

from collections import Counter

from packtrain import InputError
from packtrain.checkpoint.state import Progress
from packtrain.elastic import actions, events
from packtrain.elastic.groups import GroupStatus, RankStatus
from packtrain.elastic.placement import Node
from packtrain.elastic.state import ControllerState
from packtrain.node.messages import Failure, FailureKind, Heartbeat
from tests.support.simulator.world import NEVER, Ranks


class Stored:
    """The run folder, which outlives a driver."""

    def __init__(self):
        self.samples = []  # of each iteration
        self.checkpoint = Progress()
        self.steps, self.counted = {}, 0  # of the user's own loop: each one's rows, and the last that counts


class SimulatedDriver:
    def __init__(self, step, world, stored, replicas, counts):
        self.step, self.world, self.stored, self.counts = step, world, stored, counts
        self.state = ControllerState(world.settings, replicas, now=world.now, since=world.now)
        self.furthest, self.faults_in_a_row, self.ending = stored.checkpoint.iteration, 0, None
        self.early, self.written, self.commits = {}, [], []  # records, complete shards, and manifests to write
        self.saving = None
        self.heard, self.aggregator_back_at = {}, 0.0

    def tell(self, *observed):
        pending = list(observed)
        while pending and not self.ending:
            self.state, to_do = self.step(self.state, pending.pop(0))
            for action in to_do:
                if answer := self.perform(action):
                    pending += [self.progress(), self.nodes(), *[answer] * (1 + (self.world.draw.random() < 0.03))]

    def tick(self):
        world, away = self.world, self.world.now < self.aggregator_back_at
        if not away:
            self.receive()
        while self.commits and not world.storage_is_away and world.draw.random() < 0.7:
            self.commit(self.commits.pop(0))
        saved = self.save_snapshot() if self.saving and not self.commits and not world.storage_is_away else []
        stalled = world.now - world.storage_away_from if world.storage_is_away else 0
        slow = {name: world.machines[name].slowdown for name in self.state.placed_nodes if name in world.machines}
        stragglers = {name: by for name, by in slow.items() if by > 1 and self.state.has_trained}
        seen = events.StorageSeen(stalled, 0), events.StragglersSeen(stragglers), self.groups(away), self.nodes()
        seen += self.poll_the_loop(away)
        self.tell(self.progress(), *saved, *seen, events.TimePassed(world.now))

    def poll_the_loop(self, aggregator_is_away):
        return ()

    def add_answer(self, number, consumed):
        raise AssertionError("nothing was asked")

    # What the controller is told.

    def receive(self):
        world, samples = self.world, self.stored.samples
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
        return events.ProgressSeen(len(self.stored.samples), self.furthest, self.stored.checkpoint.iteration, pending)

    def nodes(self):
        world, nodes = self.world, {}
        given_up = not world.placement or world.lost.get(world.placement.epoch, (NEVER,))[0] <= world.now
        used = Counter(() if given_up else world.placement.nodes)  # Ray Train frees the workers that it gives up
        for name, each in world.machines.items():
            if each.agent_since is not None and each.agent_since < each.dies_at < world.now - 1.5:
                each.lose_agent()
                each.lost_an_agent = True
            each.refused |= each.unfit and each.preparing_since is not None and world.now > each.preparing_since + 2
            nodes[name] = Node(
                name=name,
                room=each.room,
                free_room=each.room - used[name],
                draining=world.now >= each.draining_from,
                agent=each.agent(world.now),
                preparing=each.preparing_since is not None,
                lost_an_agent=each.lost_an_agent,
                free_memory=each.memory,
                refusal=InputError("unfit") if each.refused else None,
            )
        return events.NodesSeen(nodes)

    def groups(self, away):
        world, now = self.world, self.world.now
        lost = {epoch: failure for epoch, (at, failure) in world.lost.items() if at <= now}
        if away:
            return events.GroupsSeen(self.state.groups, {}, fresh=False)
        if world.placement and now >= world.workers_up_at and world.placement.epoch not in lost:
            late = world.draw.randrange(10 * len(world.placement.nodes))
            for index in set(range(len(world.placement.nodes))) - world.dead_groups - {late}:
                self.heard[index] = now, self.status(index)
        groups = [GroupStatus(**fields, silent_s=now - at) for at, fields in self.heard.values()]
        return events.GroupsSeen(groups, lost)

    def status(self, index):
        world, ranks = self.world, self.world.ranks
        fields = {"epoch": world.placement.epoch, "index": index, "node": world.placement.nodes[index]}
        fields["generation"] = world.generation
        if ranks:
            group, since, beating = ranks.held_up_by or (None, 0, True)
            waits_to_write = world.storage_is_away and group is None
            activity = "starting" if ranks.state == "starting" else "saving" if waits_to_write else "training"
            activity = "waiting" if activity == "training" and ranks.calls == [] and not world.finish else activity
            heartbeat = Heartbeat(activity, ranks.progress.iteration + ranks.answers, waiting=group != index, where="f")
            rank = RankStatus(1, heartbeat, silent_s=world.now - since if group == index and not beating else 0)
            fields |= {"state": ranks.state, "replicated": ranks.replicated}
            fields["ranks"] = {index * world.settings.tensor: rank}
        return fields

    # What it orders.

    def best(self):
        """While ranks run, a snapshot counts although its record is still on the way."""
        ranks = self.world.ranks
        recorded = max(len(self.stored.samples), ranks.progress.iteration if ranks else 0)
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
            case actions.PlaceWorkers(placement):
                assert not world.ranks, "workers were replaced under running ranks"
                assert all(count <= world.machines[name].room for name, count in Counter(placement.nodes).items())
                world.placement, world.workers_up_at = placement, world.now + world.draw.uniform(0.2, 2)
                world.dead_groups, self.heard = set(), {}
            case actions.StartRanks():
                self.start_ranks(action)
            case actions.SetPartners(partners):
                world.partners = partners
            case actions.FinishIteration(finish):
                world.finish = finish
            case actions.StopRanks():
                world.ranks = None
            case actions.ListSnapshots():
                assert not world.ranks, "snapshots were listed while ranks could overwrite them"
                answering = {name: each for name, each in world.machines.items() if each.answers(world.now)}
                return events.SnapshotsListed({name: world.inventory(each) for name, each in answering.items()})
            case actions.SaveSnapshot():
                self.saving = action
            case actions.RecordFault(failure):
                self.faults_in_a_row += 1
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
        world, stored, settings = self.world, self.stored, self.world.settings
        nodes = tuple(group.node for group in order.groups)
        restored = order.snapshot.state.progress if order.snapshot else stored.checkpoint
        assert restored.iteration <= len(stored.samples), "the records would have a hole"
        assert restored.iteration >= self.best(), f"the state of iteration {self.best()} was given up"
        assert self.state.replicas[0] <= len(nodes) / settings.stages <= self.state.replicas[1]
        assert len(nodes) % (settings.stages * settings.step) == 0
        assert all(world.holds(order.holders[part.key], part) for part, _ in getattr(order.snapshot, "parts", ()))
        self.counts["from a snapshot" if order.snapshot else "from a checkpoint"] += 1
        self.counts["most ranks"] = max(self.counts["most ranks"], len(nodes) * settings.tensor)
        del stored.samples[restored.iteration :]
        self.early, self.written = {}, []
        world.generation, world.finish, world.partners = order.generation, None, order.partners
        world.groups_of[order.generation] = len(nodes)
        world.ranks = Ranks(order.generation, nodes, restored, order.take_snapshots, world.now + 0.5)
        world.ranks.last_checkpoint = stored.checkpoint.iteration
        if world.dead_groups:
            world.fail(min(world.dead_groups), None)
        elif not order.snapshot and restored.iteration and world.storage_is_away:
            world.fail(0, FailureKind.TRANSIENT)

    def commit(self, progress):
        samples = self.stored.samples
        assert progress.iteration <= len(samples), "a checkpoint lies beyond the records"
        assert progress.consumed_samples == samples[progress.iteration - 1].stop
        self.stored.checkpoint = progress

    def save_snapshot(self):
        order, self.saving = self.saving, None
        if all(self.world.holds(order.holders[part.key], part) for part, _ in order.snapshot.parts):
            self.commit(order.snapshot.state.progress)
        return [events.SnapshotSaved()]
