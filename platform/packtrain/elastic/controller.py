"""The controller: from a state and an event to the next state and what to do. One method a phase."""

from __future__ import annotations

import copy
from collections import Counter
from dataclasses import replace

from packtrain.elastic import actions, events
from packtrain.elastic.actions import Action
from packtrain.elastic.faults import root_cause
from packtrain.elastic.groups import Placement
from packtrain.elastic.placement import Agent, capacities, choose_nodes, choose_partners, snapshots_fit
from packtrain.elastic.snapshots import newest_complete
from packtrain.elastic.state import Phase, State
from packtrain.errors import RunError
from packtrain.node.messages import Failure, FailureKind, Finish

STOP_SECONDS = 5.0  # for a rank group to report that it has ended its ranks, or is ending them
GRACE_SECONDS = 1.0
SETTLE_SECONDS = 1.0  # how long a larger layout must stay possible; Ray's count of free resources lags
REMINDER_SECONDS = 60.0


def step(state: State, event: events.Event) -> tuple[State, list[Action]]:
    transition = _Transition(copy.copy(state))
    match event:
        case events.TimePassed(now):
            transition.state.now = now
            transition.tend_agents()
            transition.decide()
        case events.SnapshotsListed():
            transition.snapshots_listed(event)
        case events.SnapshotSaved():
            transition.snapshot_saved()
        case _:
            _observe(transition.state, event)
    return transition.state, transition.actions


def _observe(state: State, event: events.Observation) -> None:
    match event:
        case events.NodesSeen(nodes):
            state.nodes = nodes
        case events.GroupsSeen(groups, lost, fresh):
            epoch = state.placement.epoch if state.placement else 0
            state.groups = tuple(sorted((each for each in groups if each.epoch == epoch), key=lambda each: each.index))
            state.workers_lost, state.groups_are_fresh = lost.get(epoch), fresh
        case events.ProgressSeen(iteration, furthest, last_checkpoint):
            state.iteration, state.furthest, state.last_checkpoint = iteration, furthest, last_checkpoint
        case events.IterationTimed(seconds):
            state.watchdog = state.watchdog.after_iteration(seconds)
        case events.RankFailed(generation, failure) if generation == state.generation:
            state.failures += (failure,)
        case events.StopRequested(reason):
            state.stop_reason = state.stop_reason or reason
        case events.ResizeRequested(replicas):
            state.replicas, state.resize_requested = (min(state.settings.fewest_replicas, replicas), replicas), True


class _Transition:
    def __init__(self, state: State) -> None:
        self.state, self.actions = state, list[Action]()

    def enter(self, phase: Phase, *to_do: Action) -> None:
        self.state.phase, self.state.since = phase, self.state.now
        self.actions += to_do

    def decide(self) -> None:
        """The other phases wait for an answer."""
        match self.state.phase:
            case Phase.WAITING_FOR_NODES | Phase.PLACING_WORKERS:
                self.gather_workers()
            case Phase.STARTING_RANKS | Phase.TRAINING:
                self.watch_ranks()
            case Phase.STOPPING_RANKS:
                self.await_stop()

    # Nodes, in every phase.

    def choose(self, only_ready: bool) -> tuple[str, ...]:
        """A node for each rank group that the run could have now."""
        state = self.state
        usable = {
            name: groups
            for name, groups in capacities(state.nodes, state.held).items()
            if (state.nodes[name].agent == Agent.READY if only_ready else state.nodes[name].is_trusted)
        }
        return choose_nodes(usable, state.held, state.replicas[1], state.settings.stages)

    def draining(self) -> set[str]:
        return {name for name, node in self.state.nodes.items() if node.draining}

    def tend_agents(self) -> None:
        """An agent goes wherever a rank group could, and to the driver's node, which can hold second copies."""
        state, most_groups = self.state, self.state.replicas[1] * self.state.settings.stages
        if state.phase == Phase.ENDED:
            return
        everywhere = capacities(state.nodes, state.held)
        trusted = {name: groups for name, groups in everywhere.items() if state.nodes[name].is_trusted}
        # Single groups, so that a replica's nodes get ready one by one; and doubtful nodes, to learn whether they live.
        wanted = {name for each in (trusted, everywhere) for name in choose_nodes(each, state.held, most_groups, 1)}
        for name, node in state.nodes.items():
            if node.refusal and not state.generation:  # before any rank has run, it is a mistake in the set-up
                state.error = node.refusal
                return self.enter(Phase.ENDED, actions.End(node.refusal))
            if node.refusal and name not in state.refusals_recorded:
                state.refusals_recorded |= {name}
                self.actions.append(actions.RecordRefusal(name, str(node.refusal)))
            elif name in wanted and not node.preparing:
                self.actions.append(actions.StartAgent(name, prepare=True))
            elif name == state.settings.driver_node and node.agent == Agent.NONE and not node.refusal:
                self.actions.append(actions.StartAgent(name, prepare=False))
        if state.requested_groups != most_groups:
            state.requested_groups = most_groups
            self.actions.append(actions.RequestGroups(most_groups))

    # WAITING_FOR_NODES and PLACING_WORKERS.

    def gather_workers(self) -> None:
        state, stages = self.state, self.state.settings.stages
        if state.is_complete or state.stop_reason:
            return self.end()
        fewest = state.replicas[0] * stages
        # After the first start, the run goes on with the nodes that are ready, and the others join later.
        nodes = self.choose(only_ready=True) if state.generation else ()
        if len(nodes) < fewest:
            nodes = self.choose(only_ready=False)
        if len(nodes) < fewest:
            if state.phase != Phase.WAITING_FOR_NODES or state.now - state.since > REMINDER_SECONDS:
                self.enter(Phase.WAITING_FOR_NODES, actions.RecordWaiting(len(nodes) // stages, state.replicas[0]))
                self.save_snapshot_if_newer()  # the wait may be long
            return
        if state.phase != Phase.PLACING_WORKERS:
            self.enter(Phase.PLACING_WORKERS)
        if nodes != state.placed_nodes or state.placement_is_broken:
            state.placement = Placement(state.placement.epoch + 1 if state.placement else 1, nodes)
            state.held, state.placement_is_broken, state.groups, state.workers_lost = Counter(nodes), False, (), None
            self.actions.append(actions.PlaceWorkers(state.placement))
        elif state.workers_lost:
            state.placement_is_broken = True
            if not state.groups:  # they never started, so the resources may be another run's
                state.held = {}
            has_agents = all(state.nodes[name].agent != Agent.NONE for name in nodes)
            self.fault(Failure(FailureKind.GROUP if has_agents else FailureKind.NODE, None, state.workers_lost))
        elif self.can_start():
            self.enter(Phase.FINDING_STATE, actions.ListSnapshots())
        elif state.now - state.since > REMINDER_SECONDS:
            ready = {name for name in nodes if state.nodes[name].agent == Agent.READY}
            text = (
                f"still starting: {len(state.groups)} of {len(nodes)} rank groups are up, and "
                f"{len(ready)} of {len(set(nodes))} nodes are ready"
            )
            self.enter(Phase.PLACING_WORKERS, actions.RecordSlowStart(text))

    def groups_not_idle(self) -> list[int]:
        state = self.state
        idle = {each.index for each in state.groups if (each.state, each.generation) == ("idle", state.generation)}
        return [index for index in range(len(state.placed_nodes)) if index not in idle]

    def can_start(self) -> bool:
        nodes = (self.state.nodes.get(name) for name in self.state.placed_nodes)
        return not self.groups_not_idle() and all(node and node.agent == Agent.READY for node in nodes)

    # FINDING_STATE, JUDGING and SAVING_SNAPSHOT all begin with a list of the snapshots.

    def snapshots_listed(self, listed: events.SnapshotsListed) -> None:
        state = self.state
        if state.phase not in (Phase.FINDING_STATE, Phase.JUDGING, Phase.SAVING_SNAPSHOT):
            return
        # Only a state whose iteration is in the run's records can be restored, so that those have no gaps.
        found = newest_complete(listed.held, state.iteration)
        state.snapshot = found if found and found.iteration >= state.last_checkpoint else None
        if state.phase == Phase.JUDGING:
            self.judge(answered=set(listed.held))
        elif state.phase == Phase.SAVING_SNAPSHOT:
            if state.snapshot and state.snapshot.iteration > state.last_checkpoint:
                self.actions.append(actions.SaveSnapshot(state.snapshot, state.snapshot.holders(self.draining())))
            else:
                self.snapshot_saved()
        elif self.can_start() and listed.held.keys() >= set(state.placed_nodes):
            self.start_ranks()
        else:
            self.enter(Phase.PLACING_WORKERS)

    def start_ranks(self) -> None:
        state, snapshot, nodes = self.state, self.state.snapshot, self.state.placed_nodes
        state.generation += 1
        state.node_names = {name: state.nodes[name].name for name in nodes}
        state.partners = choose_partners(nodes, state.nodes)
        state.takes_snapshots = snapshots_fit(state.settings.state_bytes, nodes, state.partners, state.nodes)
        state.restored_checkpoint = None if snapshot else state.last_checkpoint or None
        state.layout_recorded = state.older_state_released = False
        state.failures, state.finish, state.larger_layout_since = (), None, None
        start = actions.StartRanks(
            generation=state.generation,
            groups=state.groups,
            snapshot=snapshot,
            holders=snapshot.holders(self.draining()) if snapshot else {},
            partners=state.partners,
            take_snapshots=state.takes_snapshots,
        )
        free = actions.FreeSnapshots(state.generation, spared=snapshot.generation if snapshot else None)
        self.enter(Phase.STARTING_RANKS, free, start)

    # STARTING_RANKS and TRAINING.

    def watch_ranks(self) -> None:
        state = self.state
        groups = tuple(each for each in state.groups if each.generation == state.generation)
        states = {each.state for each in groups} if len(groups) == len(state.placed_nodes) else {"idle"}
        if not state.layout_recorded and "idle" not in states:
            state.layout_recorded = True
            self.actions.append(actions.RecordLayout(groups))
        if state.phase == Phase.STARTING_RANKS and states <= {"running", "finished"}:
            self.enter(Phase.TRAINING, actions.RecordTraining())
        replicated = "idle" not in states and (not state.takes_snapshots or all(each.replicated for each in groups))
        if state.phase == Phase.TRAINING and replicated and not state.older_state_released:
            self.release_older_state()
        if states != {"finished"} and not state.failures:
            state.watchdog = state.watchdog.after_seeing(groups, state.now)
            if state.workers_lost:
                state.failures += (Failure(FailureKind.GROUP, None, state.workers_lost),)
            elif any(name not in state.nodes or state.nodes[name].agent == Agent.NONE for name in state.placed_nodes):
                state.failures += (Failure(FailureKind.CRASH, None, "a node's agent died"),)
            elif state.groups_are_fresh and (
                hang := state.watchdog.hang(groups, state.now, state.settings.hang_timeout)
            ):
                state.failures += (hang,)
        if state.failures or states == {"finished"}:
            state.grace_until = state.now + GRACE_SECONDS
            self.enter(Phase.STOPPING_RANKS, actions.StopRanks())
        else:
            self.plan_change()

    def release_older_state(self) -> None:
        """Once this generation has a snapshot, nodes that only held older ones can drain or be scaled down."""
        state = self.state
        state.older_state_released = True
        self.actions.append(actions.FreeSnapshots(state.generation))
        needed = {*state.placed_nodes, *state.partners.values(), *self.choose(only_ready=False)}
        for name, node in state.nodes.items():
            idle = node.agent == Agent.READY or (node.draining and node.agent != Agent.NONE)
            if idle and name not in needed and name != state.settings.driver_node:
                self.actions.append(actions.EndAgent(name))

    def plan_change(self) -> None:
        """Ask the ranks to finish the iteration in hand, if the run should stop or take another layout."""
        state, nodes, most = self.state, self.state.placed_nodes, self.state.replicas[1]
        if (partners := choose_partners(nodes, state.nodes)) != state.partners:
            state.partners = partners
            self.actions.append(actions.SetPartners(partners))
        if len(self.choose(only_ready=True)) <= len(nodes):
            state.larger_layout_since = None
        elif state.larger_layout_since is None:
            state.larger_layout_since = state.now
        can_grow = state.larger_layout_since is not None and state.now - state.larger_layout_since >= SETTLE_SECONDS
        leaving = sorted(self.draining() & set(nodes))
        if state.stop_reason:
            reason = state.stop_reason
        elif leaving:
            reason = f"node {state.nodes[leaving[0]].name} is draining"
        elif len(nodes) > most * state.settings.stages or can_grow:
            reason = f"a resize to {most} replicas was requested" if state.resize_requested else "more nodes are ready"
        else:
            return
        finish = Finish(checkpoint=bool(state.stop_reason) or any(name not in partners for name in leaving))
        if state.finish is None or (finish.checkpoint and not state.finish.checkpoint):
            state.finish, state.resize_requested = finish, False
            self.actions.append(actions.FinishIteration(finish, reason))

    # STOPPING_RANKS and JUDGING.

    def await_stop(self) -> None:
        state, silent = self.state, self.groups_not_idle()
        # A group that says it is stopping has a limit of its own. Once Ray Train has given up, one that has not
        # stopped in a moment never will.
        stopping = any(each.state == "stopping" and each.silent_s < STOP_SECONDS for each in state.groups)
        if silent and not state.workers_lost and (stopping or state.now - state.since < STOP_SECONDS):
            state.grace_until = state.now + GRACE_SECONDS
            return
        if len(silent) > 1 and state.now < state.grace_until:
            return
        state.placement_is_broken |= bool(silent)
        if silent and state.failures and root_cause(state.failures).kind not in (FailureKind.ERROR, FailureKind.DEVICE):
            cause = state.workers_lost or f"rank group {silent[0]} does not answer"
            state.failures += (Failure(FailureKind.GROUP, None, cause),)
        if state.failures and not state.is_complete:
            self.enter(Phase.JUDGING, actions.ListSnapshots())
        else:
            self.enter(Phase.PLACING_WORKERS)
            self.gather_workers()

    def judge(self, answered: set[str]) -> None:
        state = self.state
        lost = [name for node, name in state.node_names.items() if node not in answered and state.placement_is_broken]
        failure = root_cause(
            [*state.failures, *(Failure(FailureKind.NODE, None, f"node {name} was lost") for name in lost)]
        )
        node = None if failure.rank is None else state.placed_nodes[failure.rank // state.settings.tensor]
        self.enter(Phase.PLACING_WORKERS)
        if failure.kind == FailureKind.DAMAGED and state.restored_checkpoint:
            self.actions.append(actions.SetCheckpointAside(state.restored_checkpoint, failure.cause))
            return
        if failure.kind == FailureKind.DAMAGED:  # a snapshot went missing while it was read
            failure = replace(failure, kind=FailureKind.TRANSIENT)
        elif failure.kind == FailureKind.DEVICE and node:
            cause = f"the GPU or the driver of node {state.node_names[node]} failed: {failure.cause}"
            failure = replace(failure, cause=cause)
        self.fault(failure, node)
        self.decide()

    def fault(self, failure: Failure, node: str | None = None) -> None:
        state = self.state
        state.retries = state.retries.after(failure, state.furthest)
        reason = state.retries.reason_to_end(failure)
        self.actions.append(actions.RecordFault(failure, node, fatal=reason is not None))
        if reason:
            state.error = RunError(
                f"{reason} The traceback is in the run's events.jsonl." if failure.traceback else reason
            )
            self.end(save=failure.kind != FailureKind.STORAGE)

    # SAVING_SNAPSHOT and ENDED.

    def end(self, save: bool = True) -> None:
        if not (save and self.save_snapshot_if_newer()):
            self.enter(Phase.ENDED, actions.End(self.state.error))

    def save_snapshot_if_newer(self) -> bool:
        if newer := self.state.iteration > self.state.last_checkpoint:
            self.enter(Phase.SAVING_SNAPSHOT, actions.ListSnapshots())
        return newer

    def snapshot_saved(self) -> None:
        state = self.state
        if state.phase == Phase.SAVING_SNAPSHOT and (state.error or state.stop_reason):
            self.end(save=False)
        elif state.phase == Phase.SAVING_SNAPSHOT:
            self.enter(Phase.WAITING_FOR_NODES)
