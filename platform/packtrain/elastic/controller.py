"""The controller: from a state and an event to the next state and what to do. One method for each lifecycle state."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from packtrain.elastic import actions, events
from packtrain.elastic.actions import Action
from packtrain.elastic.faults import Retries, root_cause
from packtrain.elastic.groups import NO_ROOM, GroupStatus, WorkerSet
from packtrain.elastic.judging import count_fault, find_cause
from packtrain.elastic.nodes import readmit_nodes, release_idle_agents, set_stragglers_aside, tend_agents
from packtrain.elastic.placement import Agent, choose_partners, snapshots_fit
from packtrain.elastic.snapshots import newest_complete
from packtrain.elastic.state import ControllerState, Lifecycle
from packtrain.elastic.transition import Transition
from packtrain.errors import RunError
from packtrain.node.messages import Failure, FailureKind, Finish

STOP_SECONDS = 5.0  # for a rank group to report that it has ended its ranks, or is ending them
GRACE_SECONDS = 1.0
SETTLE_SECONDS = 1.0  # how long a larger layout must stay possible; Ray's count of free resources lags
REMINDER_SECONDS = 60.0
REPORTED_OUTAGE_SECONDS = 10.0
MAX_BACKLOG_BYTES = 256 << 20
_SAVING_ATTEMPTS = 3


def step(state: ControllerState, event: events.Event) -> tuple[ControllerState, list[Action]]:
    transition = _LifecycleSteps(copy.copy(state))
    match event:
        case events.TimePassed(now):
            transition.state.now = now
            for part in (_LifecycleSteps.watch_storage, tend_agents, _LifecycleSteps.decide):
                if transition.state.lifecycle != Lifecycle.ENDED:
                    part(transition)
        case events.SnapshotsListed():
            transition.snapshots_listed(event)
        case events.SnapshotSaved():
            transition.snapshot_saved()
        case _:
            _observe(transition.state, event)
    return transition.state, transition.actions


def _observe(state: ControllerState, event: events.Observation) -> None:
    match event:
        case events.NodesSeen():
            state.nodes = event.nodes
            if state.settings.driver_node in state.draining and not state.stop_reason:
                # It ends as a failure, so that whatever started it starts it again.
                state.stop_reason = "the driver's node is draining"
                state.error = state.error or RunError(f"{state.stop_reason}; run the same command to continue")
        case events.GroupsSeen(groups, lost, fresh):
            epoch = state.placement.epoch if state.placement else 0
            state.groups = tuple(sorted((each for each in groups if each.epoch == epoch), key=lambda each: each.index))
            state.workers_lost = lost.get(epoch)
            state.groups_are_fresh = fresh
        case events.ProgressSeen(iteration, furthest, last_checkpoint, pending):
            state.iteration = iteration
            state.furthest = furthest
            state.last_checkpoint = last_checkpoint
            state.pending_checkpoint = pending
        case events.StorageSeen(stalled_for, backlog_bytes):
            state.storage_stalled_for = stalled_for
            state.backlog_bytes = backlog_bytes
        case events.StragglersSeen(slowdowns):
            state.stragglers = slowdowns
        case events.CallsSeen(is_idle, ended_at):
            state.waits_for_the_loop = is_idle
            state.loop_ended_at = ended_at
        case events.IterationTimed(seconds):
            state.watchdog = state.watchdog.after_iteration(seconds)
            state.has_trained = True
        case events.RankFailed(generation, failure) if generation == state.generation:
            state.failures += (failure,)
        case events.StopRequested(reason):
            state.stop_reason = state.stop_reason or reason
        case events.ResizeRequested(replicas):
            replicas += -replicas % state.settings.step
            state.replicas = (min(state.settings.fewest_replicas, replicas), replicas)
            state.resize_requested = True


class _LifecycleSteps(Transition):
    def decide(self) -> None:
        """Take the step that the present lifecycle state calls for. The states not listed wait for an answer."""
        match self.state.lifecycle:
            case Lifecycle.WAITING_FOR_NODES | Lifecycle.PLACING_WORKERS:
                self.gather_workers()
            case Lifecycle.WAITING_FOR_STORAGE if self.can_read_checkpoint() or self.state.stop_reason:
                self.enter(Lifecycle.PLACING_WORKERS)
                self.gather_workers()
            case Lifecycle.STARTING_RANKS | Lifecycle.TRAINING:
                self.watch_ranks()
            case Lifecycle.STOPPING_RANKS:
                self.await_stop()

    def watch_storage(self) -> None:
        """Record an outage of the storage, and end the run if it lasts too long. This applies in every state."""
        state = self.state
        if state.storage_stalled_for > state.settings.storage_timeout or state.backlog_bytes > MAX_BACKLOG_BYTES:
            return self.enter(Lifecycle.ENDED, actions.GiveUpOnStorage())
        away = state.storage_is_away if state.outage_recorded else state.storage_stalled_for > REPORTED_OUTAGE_SECONDS
        if away != state.outage_recorded and (state.outage_recorded or state.lifecycle != Lifecycle.SAVING_SNAPSHOT):
            state.outage_recorded = away
            self.actions.append(actions.RecordStorage(away))

    # WAITING_FOR_NODES and PLACING_WORKERS.

    def gather_workers(self) -> None:
        state = self.state
        stages = self.state.settings.stages
        if state.is_complete or state.stop_reason:
            return self.end()
        if state.now < state.paused_until:
            return
        fewest = state.fewest_groups
        # After the first start, the run goes on with the nodes that are ready, and the others join later.
        nodes = self.choose(only_ready=True) if state.generation else ()
        if len(nodes) < fewest:
            if not self.can_go_on_without(()):
                readmit_nodes(self)
            nodes = self.choose(only_ready=False)
        if len(nodes) < fewest:
            if state.lifecycle != Lifecycle.WAITING_FOR_NODES or state.now - state.since > REMINDER_SECONDS:
                self.enter(Lifecycle.WAITING_FOR_NODES, actions.RecordWaiting(len(nodes) // stages, state.replicas[0]))
                self.save_snapshot_if_newer()  # the wait may be long
            return
        if state.lifecycle != Lifecycle.PLACING_WORKERS:
            self.enter(Lifecycle.PLACING_WORKERS)
        if nodes != state.placed_nodes or state.placement_is_broken:
            state.placement = WorkerSet(state.placement.epoch + 1 if state.placement else 1, nodes)
            state.held = Counter(nodes)
            state.placement_is_broken = False
            state.groups = ()
            state.workers_lost = None
            self.actions.append(actions.PlaceWorkers(state.placement))
        elif state.workers_lost:
            state.placement_is_broken = True
            failure = state.workers_lost
            if not state.groups:  # they never started, so the resources may be another run's
                state.held = {}
            is_taken = any(state.nodes[name].free_room < count for name, count in Counter(nodes).items())
            if failure.cause == NO_ROOM and is_taken:  # another run was quicker, which is no fault
                return self.gather_workers()
            if failure.kind != FailureKind.HOST_MEMORY and any(state.nodes[name].agent == Agent.NONE for name in nodes):
                failure = Failure(FailureKind.NODE, None, failure.cause)
            self.fault(failure, [failure])
        elif self.can_start():
            self.enter(Lifecycle.FINDING_STATE, actions.ListSnapshots())
        elif state.now - state.since > REMINDER_SECONDS:
            ready = {name for name in nodes if state.nodes[name].agent == Agent.READY}
            text = (
                f"still starting: {len(state.groups)} of {len(nodes)} rank groups are up, and "
                f"{len(ready)} of {len(set(nodes))} nodes are ready"
            )
            self.enter(Lifecycle.PLACING_WORKERS, actions.RecordSlowStart(text))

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
        if state.lifecycle not in (Lifecycle.FINDING_STATE, Lifecycle.JUDGING, Lifecycle.SAVING_SNAPSHOT):
            return
        # Only a state whose iteration is in the run's records can be restored, so that those have no gaps.
        generation, agreed = state.distrusted
        trusted = {
            node: [each for each in held if each.generation > generation or each.progress.iteration <= agreed]
            for node, held in listed.held.items()
        }
        found = newest_complete(trusted, state.iteration)
        state.snapshot = found if found and found.iteration >= state.newest_checkpoint else None
        if state.lifecycle == Lifecycle.JUDGING:
            self.judge(answered=set(listed.held))
        elif state.lifecycle == Lifecycle.SAVING_SNAPSHOT:
            if state.snapshot and state.snapshot.iteration > state.newest_checkpoint:
                state.saving_attempts += 1
                self.actions.append(actions.SaveSnapshot(state.snapshot, state.snapshot.holders(state.draining)))
            else:
                self.leave_saving()
        elif not state.snapshot and not self.can_read_checkpoint():
            self.enter(Lifecycle.WAITING_FOR_STORAGE)
        elif self.can_start() and listed.held.keys() >= set(state.placed_nodes):
            self.start_ranks()
        else:
            self.enter(Lifecycle.PLACING_WORKERS)

    def can_read_checkpoint(self) -> bool:
        return self.state.pending_checkpoint is None and not self.state.storage_is_away

    def start_ranks(self) -> None:
        state = self.state
        snapshot = self.state.snapshot
        nodes = self.state.placed_nodes
        state.generation += 1
        state.node_names = {name: state.nodes[name].name for name in nodes}
        state.takes_snapshots = snapshots_fit(
            state.settings.state_bytes, nodes, state.nodes, state.settings.host_bytes(len(nodes))
        )
        state.partners = {}
        state.partners = self.choose_partners()
        state.restored_checkpoint = None if snapshot else state.last_checkpoint or None
        state.layout_recorded = state.older_state_released = state.has_trained = False
        state.stragglers = {}
        state.slow_since = {}
        state.failures = ()
        state.finish = None
        state.larger_layout_since = None
        start = actions.StartRanks(
            generation=state.generation,
            groups=state.groups,
            snapshot=snapshot,
            holders=snapshot.holders(state.draining) if snapshot else {},
            partners=state.partners,
            take_snapshots=state.takes_snapshots,
        )
        free = actions.FreeSnapshots(state.generation, spared=snapshot.generation if snapshot else None)
        self.enter(Lifecycle.STARTING_RANKS, free, start)
        self.report_missing_partners()

    def choose_partners(self) -> dict[str, str]:
        state = self.state
        if not state.takes_snapshots:
            return {}
        settings = state.settings
        return choose_partners(
            settings.state_bytes,
            state.placed_nodes,
            state.nodes,
            state.aside,
            state.partners,
            settings.host_bytes(len(state.placed_nodes)),
        )

    def report_missing_partners(self) -> None:
        """Warn if a node's snapshots have no second copy, unless there is no other node that could hold one."""
        state = self.state
        staying = {name for name, node in state.nodes.items() if node.answers and not node.draining} - state.aside
        alone = sorted(name for name in set(state.placed_nodes) - state.partners.keys() if staying - {name})
        if alone and state.takes_snapshots:
            self.actions.append(actions.RecordNoPartner(state.node_names[alone[0]]))

    # STARTING_RANKS and TRAINING.

    def watch_ranks(self) -> None:
        state = self.state
        groups = tuple(each for each in state.groups if each.generation == state.generation)
        states = {each.state for each in groups} if len(groups) == len(state.placed_nodes) else {"idle"}
        if not state.layout_recorded and "idle" not in states:
            state.layout_recorded = True
            self.actions.append(actions.RecordLayout(groups))
        if state.lifecycle == Lifecycle.STARTING_RANKS and states <= {"running", "finished"}:
            self.enter(Lifecycle.TRAINING, actions.RecordTraining())
        superseded = "idle" not in states and not state.older_state_released and self.has_newer_state(groups)
        if state.lifecycle == Lifecycle.TRAINING and superseded:
            state.older_state_released = True
            self.actions.append(actions.FreeSnapshots(state.generation))
            release_idle_agents(self)
        if states != {"finished"} and not state.failures:
            state.watchdog = state.watchdog.after_seeing(groups, state.now)
            if state.lifecycle == Lifecycle.TRAINING and state.waits_for_the_loop and state.finish is None:
                # The wait is no hang, and faults on either side of it are not faults in a row.
                state.watchdog = replace(state.watchdog, advanced_at=state.now)
                state.retries = Retries()
            placed = ((name, state.nodes.get(name)) for name in state.placed_nodes)
            if state.workers_lost:
                state.failures += (state.workers_lost,)
            elif lost := next((name for name, node in placed if not node or node.agent == Agent.NONE), None):
                state.failures += (Failure(FailureKind.CRASH, None, "a node's agent died", node=lost),)
            elif state.groups_are_fresh and (
                hang := state.watchdog.hang(groups, state.now, state.settings.hang_timeout)
            ):
                state.failures += (hang,)
        if state.failures or states == {"finished"}:
            state.grace_until = state.now + GRACE_SECONDS
            self.enter(Lifecycle.STOPPING_RANKS, actions.StopRanks())
        else:
            self.plan_change()

    def has_newer_state(self, groups: Sequence[GroupStatus]) -> bool:
        """Return whether this generation could be restored without the snapshots of earlier ones."""
        state = self.state
        if any(name not in state.nodes or state.nodes[name].agent == Agent.NONE for name in state.placed_nodes):
            return False  # its rank group reports a snapshot all the same, which no agent holds
        if state.takes_snapshots:
            return all(0 < each.replicated <= state.iteration for each in groups)
        return state.snapshot is None or state.last_checkpoint >= state.snapshot.iteration

    def plan_change(self) -> None:
        """Ask the ranks to finish the iteration in hand, if the run should stop or take another layout."""
        state = self.state
        nodes = self.state.placed_nodes
        most = self.state.replicas[1]
        set_stragglers_aside(self)
        if (partners := self.choose_partners()) != state.partners:
            state.partners = partners
            self.actions.append(actions.SetPartners(partners))
            self.report_missing_partners()
        if len(self.choose(only_ready=True)) <= len(nodes):
            state.larger_layout_since = None
        elif state.larger_layout_since is None:
            state.larger_layout_since = state.now
        can_grow = state.larger_layout_since is not None and state.now - state.larger_layout_since >= SETTLE_SECONDS
        leaving = sorted(state.draining & set(nodes))
        has_ended = state.loop_ended_at is not None and state.iteration >= state.loop_ended_at
        if has_ended:
            reason = None
        elif state.stop_reason:
            reason = state.stop_reason
        elif leaving:
            reason = f"node {state.nodes[leaving[0]].name} is draining"
        elif aside := sorted(state.aside & set(nodes)):
            reason = f"node {state.node_names[aside[0]]} is set aside"
        elif len(nodes) > most * state.settings.stages or can_grow:
            reason = f"a resize to {most} replicas was requested" if state.resize_requested else "more nodes are ready"
        else:
            return
        is_the_end = has_ended or bool(state.stop_reason)
        finish = Finish(checkpoint=is_the_end or any(name not in partners for name in leaving))
        if state.finish is None or (finish.checkpoint and not state.finish.checkpoint):
            state.finish = finish
            state.resize_requested = False
            self.actions.append(actions.FinishIteration(finish, reason))

    # STOPPING_RANKS and JUDGING.

    def await_stop(self) -> None:
        state = self.state
        silent = self.groups_not_idle()
        # A group that says it is stopping has a limit of its own. Once Ray Train has given up, one that has not
        # stopped in a moment never will.
        stopping = any(each.state == "stopping" and each.silent_s < STOP_SECONDS for each in state.groups)
        expected = any(self.is_worth_waiting_for(index) for index in silent) and state.now - state.since < STOP_SECONDS
        if silent and not state.workers_lost and (stopping or expected):
            state.grace_until = state.now + GRACE_SECONDS
            return
        if state.workers_lost and len(silent) > 1 and state.now < state.grace_until:
            return
        state.placement_is_broken |= bool(silent)
        if silent and state.failures and root_cause(state.failures).kind not in (FailureKind.ERROR, FailureKind.DEVICE):
            cause = f"rank group {silent[0]} does not answer"
            node = state.placed_nodes[silent[0]]
            state.failures += (state.workers_lost or Failure(FailureKind.GROUP, None, cause, node=node),)
        if state.failures and state.workers_lost and state.workers_lost.kind == FailureKind.HOST_MEMORY:
            state.failures += (state.workers_lost,)
            state.placement_is_broken = True
        if state.failures and not state.is_complete:
            self.enter(Lifecycle.JUDGING, actions.ListSnapshots())
        else:
            self.enter(Lifecycle.PLACING_WORKERS)
            self.gather_workers()

    def is_worth_waiting_for(self, index: int) -> bool:
        """Return whether a rank group is still worth waiting for, which it is not if its node has lost its agent too.

        Ray takes many seconds longer to call such a node dead.
        """
        node = self.state.nodes.get(self.state.placed_nodes[index])
        return node is not None and (node.is_trusted or self.state.now - self.state.since < GRACE_SECONDS)

    def judge(self, answered: set[str]) -> None:
        state = self.state
        failure = find_cause(self.state, answered)
        self.enter(Lifecycle.PLACING_WORKERS)
        if failure.kind == FailureKind.DAMAGED and state.restored_checkpoint:
            self.actions.append(actions.SetCheckpointAside(state.restored_checkpoint, failure.cause))
            return
        if failure.kind == FailureKind.MISCOMPUTED:
            state.distrusted = state.generation, failure.last_update
            if state.newest_checkpoint > failure.last_update:  # only one that was made from a snapshot is unchecked
                self.actions.append(actions.SetCheckpointAside(state.newest_checkpoint, failure.cause))
        self.fault(failure, state.failures)
        self.decide()

    def fault(self, cause: Failure, failures: Sequence[Failure]) -> None:
        count_fault(self, cause, failures)
        if self.state.error:
            self.end(save=cause.kind not in (FailureKind.STORAGE, FailureKind.DIVERGED))

    # SAVING_SNAPSHOT and ENDED.

    def end(self, save: bool = True) -> None:
        if not (save and self.save_snapshot_if_newer()):
            error = None if self.state.is_complete else self.state.error
            self.enter(Lifecycle.ENDED, actions.End(error, self.state.fatal_failure))

    def save_snapshot_if_newer(self, attempts: int = 0) -> bool:
        if newer := self.state.iteration > self.state.newest_checkpoint:
            self.state.saving_attempts = attempts
            self.enter(Lifecycle.SAVING_SNAPSHOT, actions.ListSnapshots())
        return newer

    def snapshot_saved(self) -> None:
        """Go on after an attempt to save a snapshot, or try again.

        If a holder died while it wrote, the other copy may still be there.
        """
        state = self.state
        if state.lifecycle == Lifecycle.SAVING_SNAPSHOT and not (
            state.saving_attempts < _SAVING_ATTEMPTS and self.save_snapshot_if_newer(state.saving_attempts)
        ):
            self.leave_saving()

    def leave_saving(self) -> None:
        if self.state.error or self.state.stop_reason:
            self.end(save=False)
        else:
            self.enter(Lifecycle.WAITING_FOR_NODES)
