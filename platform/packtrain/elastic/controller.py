"""The controller: from a state and an event to the next state and what to do. One method for each lifecycle state."""

from __future__ import annotations

import copy
import random
import statistics
from collections.abc import Sequence
from dataclasses import replace

from packtrain.elastic import actions, events
from packtrain.elastic.actions import Action
from packtrain.elastic.copies import Partners, choose_partners, snapshots_fit
from packtrain.elastic.faults import Retries, root_cause
from packtrain.elastic.groups import GroupStatus
from packtrain.elastic.holding import end_groups, groups_for, hold_groups
from packtrain.elastic.judging import count_fault, find_cause
from packtrain.elastic.nodes import readmit_nodes, release_idle_agents, set_stragglers_aside, tend_agents
from packtrain.elastic.placement import Agent
from packtrain.elastic.reshaping import learn_from_timings, reason_to_reshape, warm_up_the_next
from packtrain.elastic.shapes import RunShape
from packtrain.elastic.snapshots import newest_complete
from packtrain.elastic.state import ControllerState, Lifecycle
from packtrain.elastic.transition import Transition
from packtrain.errors import InputError, RunError
from packtrain.node.messages import Failure, FailureKind, Finish

STOP_SECONDS = 5.0  # for a rank group to report that it has released its ranks, or is releasing them
GRACE_SECONDS = 0.2  # for one whose node has lost its agent
REMINDER_SECONDS = 60.0
REPORTED_OUTAGE_SECONDS = 10.0
MAX_BACKLOG_BYTES = 256 << 20
_SAVING_ATTEMPTS = 3
_TYPICAL_ITERATIONS = 15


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
            state.statuses = {each.number: each for each in groups if each.number in state.group_nodes}
            state.lost_groups = lost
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
        case events.IterationTimed(seconds, is_typical):
            if state.typical_seconds:
                state.clock = state.clock.after_iteration(seconds, statistics.median(state.typical_seconds))
            if state.has_trained and is_typical:  # a generation's first iteration is slower
                state.timed_iterations += 1
                state.typical_seconds = (*state.typical_seconds, seconds)[-_TYPICAL_ITERATIONS:]
            state.watchdog = state.watchdog.after_iteration(seconds)
            state.has_trained = True
        case events.RankFailed(generation, failure) if generation == state.generation:
            state.failures += (failure,)
        case events.StopRequested(reason):
            state.stop_reason = state.stop_reason or reason
        case events.ResizeRequested(size):
            settings = state.settings
            unit = settings.group_size * settings.stages if settings.chooses_its_layout else 1
            replicas = -(-size // (unit * settings.step)) * settings.step
            state.replicas = (min(settings.fewest_replicas, replicas), replicas)
            state.resize_requested = f"{replicas * unit} {'devices' if settings.chooses_its_layout else 'replicas'}"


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
        if state.is_complete or state.stop_reason:
            return self.end()
        if state.now < state.paused_until:
            return
        # After the first start, the run goes on with the nodes that are ready, and the others join later.
        if not (nodes := self.aim(only_ready=True) if state.generation else ()):
            if not self.can_go_on_without(()):
                readmit_nodes(self)
            nodes = self.aim(only_ready=False)
        if not nodes:
            return self.wait_for_nodes()
        if state.lifecycle != Lifecycle.PLACING_WORKERS:
            self.enter(Lifecycle.PLACING_WORKERS)
        # The groups that this shape leaves out stay for now, since they may be warming up for a later join.
        state.placement = hold_groups(self, nodes, spared=self.groups_on_offer())
        state.placed_nodes = nodes
        if failure := state.group_loss:
            end_groups(self, state.lost_groups)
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

    def groups_on_offer(self) -> set[int]:
        return {number for number in groups_for(self.state, self.offer(only_ready=False)) if number}

    def wait_for_nodes(self) -> None:
        """Give the devices back, since they are too few, and say what the run needs."""
        state = self.state
        settings = state.settings
        room = self.room(only_ready=False)
        devices = self.devices_of(room) if len(room) >= state.fewest_groups else None
        reason = devices and state.chooser.why_none(devices, state.lessons)
        if (
            reason
            and not state.generation
            and len(room) == state.replicas[1] * settings.stages
            and (all(state.nodes[name].facts for name in room) and not settings.autoscaled)
        ):
            state.error = InputError(f"{reason}; `packtrain plan` says what would fit")
            return self.end()
        if state.group_nodes.keys() - state.used_groups:  # another run may have taken the rest, and be doing the same
            state.paused_until = state.now + random.Random(f"{settings.first_node} {state.groups_started}").random() * 3
        end_groups(self, state.group_nodes)
        state.placement = state.placed_nodes = ()
        state.paused_at = None
        if state.lifecycle != Lifecycle.WAITING_FOR_NODES or state.now - state.since > REMINDER_SECONDS:
            waiting = actions.RecordWaiting(len(room) // settings.stages, state.replicas[0], reason)
            self.enter(Lifecycle.WAITING_FOR_NODES, waiting)
            self.save_snapshot_if_newer()  # the wait may be long

    def groups_not_idle(self) -> list[int]:
        state = self.state
        idle = {each.number for each in state.groups if (each.state, each.generation) == ("idle", state.generation)}
        return [number for number in state.placement if number not in idle or number in state.lost_groups]

    def can_start(self) -> bool:
        nodes = (self.state.nodes.get(name) for name in self.state.placed_nodes)
        return not self.groups_not_idle() and all(node and node.agent == Agent.READY for node in nodes)

    # FINDING_STATE, JUDGING and SAVING_SNAPSHOT all begin with a list of the snapshots.

    def snapshots_listed(self, listed: events.SnapshotsListed) -> None:
        state = self.state
        if state.lifecycle not in (Lifecycle.FINDING_STATE, Lifecycle.JUDGING, Lifecycle.SAVING_SNAPSHOT):
            return
        # Only a state whose iteration is in the run's records can be restored, so that those have no gaps.
        trusted = {node: [it for it in held if it.is_trusted(state.distrusted)] for node, held in listed.held.items()}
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
        elif self.can_start() and listed.held.keys() >= set(state.placed_nodes) and (shape := self.placed_shape()):
            self.start_ranks(shape)
        else:
            self.enter(Lifecycle.PLACING_WORKERS)

    def placed_shape(self) -> RunShape | None:
        """Return the shape that the placement was made for, or None if the nodes have changed since."""
        shapes = (self.shape_on(self.offer(only_ready)) for only_ready in (True, False))
        return next((shape for shape in shapes if shape and shape.nodes == self.state.placed_nodes), None)

    def can_read_checkpoint(self) -> bool:
        return self.state.pending_checkpoint is None and not self.state.storage_is_away

    def start_ranks(self, shape: RunShape) -> None:
        state = self.state
        snapshot = state.snapshot
        nodes = shape.nodes
        state.generation += 1
        state.shape = shape
        state.device_kind = state.nodes[nodes[0]].kind
        state.node_names = {name: state.nodes[name].name for name in nodes}
        host_bytes = state.settings.host_bytes(shape.choice)
        state.takes_snapshots = snapshots_fit(state.settings.state_bytes, nodes, state.nodes, host_bytes)
        state.partners = {}
        state.partners = self.choose_partners()
        state.restored_checkpoint = None if snapshot else state.last_checkpoint or None
        state.has_kept_processes = not state.wants_new_processes and not state.used_groups.isdisjoint(state.placement)
        state.used_groups = state.used_groups.intersection(state.group_nodes).union(state.placement)
        state.layout_recorded = state.older_state_released = state.has_trained = state.lost_a_group = False
        state.timed_iterations = state.learned_after = 0
        state.typical_seconds = ()
        state.stragglers = {}
        state.slow_since = {}
        state.failures = ()
        state.finish = state.better_since = None
        if state.generation == 1:
            state.paused_at = state.now
        clock = state.clock.with_a_first_guess(state.settings.state_bytes / len(state.node_names))
        lost_iterations = state.iteration - state.last_checkpoint if state.generation > 1 else 0
        state.clock = clock.after_start(state.now, snapshot is not None, lost_iterations)
        start = actions.StartRanks(
            generation=state.generation,
            shape=shape,
            groups=state.groups,
            snapshot=snapshot,
            holders=snapshot.holders(state.draining) if snapshot else {},
            partners=state.partners,
            take_snapshots=state.takes_snapshots,
            keep_processes=not state.wants_new_processes,
        )
        state.wants_new_processes = False
        free = actions.FreeSnapshots(state.generation, spared=snapshot.generation if snapshot else None)
        self.enter(Lifecycle.STARTING_RANKS, free, start)
        self.report_missing_partners()

    def choose_partners(self) -> Partners:
        state = self.state
        if not (state.takes_snapshots and state.shape):
            return {}
        settings = state.settings
        return choose_partners(
            settings.state_bytes,
            state.placed_nodes,
            state.nodes,
            state.aside,
            state.partners,
            settings.host_bytes(state.shape.choice),
            settings.most_partners,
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
            if state.paused_at is not None:
                state.pause_seconds, state.paused_at = state.now - state.paused_at, None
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
            if state.group_loss:
                state.failures += (state.group_loss,)
            elif lost := next((name for name, node in placed if not node or node.agent == Agent.NONE), None):
                state.failures += (Failure(FailureKind.CRASH, None, "a node's agent died", node=lost),)
            elif state.groups_are_fresh and (
                hang := state.watchdog.hang(groups, state.now, state.settings.hang_timeout)
            ):
                state.failures += (hang,)
        if state.failures or states == {"finished"}:
            state.paused_at = None if state.failures else state.now
            self.enter(Lifecycle.STOPPING_RANKS, actions.StopRanks())
        else:
            learn_from_timings(self)
            self.plan_change()
            self.watch_the_clock()

    def watch_the_clock(self) -> None:
        """Ask for a checkpoint if the newest is getting too old."""
        state = self.state
        state.clock = state.clock.after_seeing(state.iteration, state.last_checkpoint, state.now)
        can_write = state.lifecycle == Lifecycle.TRAINING and state.finish is None and self.can_read_checkpoint()
        longest = max(state.watchdog.recent_seconds, default=0.0)
        is_due = state.clock.is_due(state.settings.checkpoint_interval, state.now, longest)
        if can_write and is_due and state.iteration > state.last_checkpoint:
            state.clock = state.clock.asking(state.iteration, state.now)
            self.actions.append(actions.RequestCheckpoint(state.iteration))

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
        set_stragglers_aside(self)
        warm_up_the_next(self)
        if (partners := self.choose_partners()) != state.partners:
            state.partners = partners
            self.actions.append(actions.SetPartners(partners))
            self.report_missing_partners()
        leaving = sorted(state.draining & set(nodes))
        has_ended = state.loop_ended_at is not None and state.iteration >= state.loop_ended_at
        if has_ended:
            reason = None
        elif state.stop_reason:
            reason = state.stop_reason
        elif leaving:
            reason = f"node {state.nodes[leaving[0]].name} is draining"
        elif not (reason := reason_to_reshape(self)):
            return
        is_the_end = has_ended or bool(state.stop_reason)
        finish = Finish(checkpoint=is_the_end or any(name not in partners for name in leaving))
        if state.finish is None or (finish.checkpoint and not state.finish.checkpoint):
            state.finish = finish
            state.resize_requested = None
            self.actions.append(actions.FinishIteration(finish, reason))

    # STOPPING_RANKS and JUDGING.

    def await_stop(self) -> None:
        state = self.state
        silent = self.groups_not_idle()
        if any(map(self.is_worth_waiting_for, silent)):
            return
        loss = state.group_loss
        if silent and state.failures and root_cause(state.failures).kind not in (FailureKind.ERROR, FailureKind.DEVICE):
            node = state.placed_nodes[state.placement.index(silent[0])]
            cause = f"rank group {silent[0]} does not answer"
            state.failures += (loss or Failure(FailureKind.GROUP, None, cause, node=node),)
        if state.failures and loss and loss.kind == FailureKind.HOST_MEMORY:
            state.failures += (loss,)
        state.lost_a_group = bool(silent)
        end_groups(self, silent)
        if state.failures and not state.is_complete:
            self.enter(Lifecycle.JUDGING, actions.ListSnapshots())
        else:
            self.enter(Lifecycle.PLACING_WORKERS)
            self.gather_workers()

    def is_worth_waiting_for(self, number: int) -> bool:
        """Return whether a rank group may still report that it is idle.

        One that says it is stopping has a limit of its own. One whose node has lost its agent too is hardly waited for,
        although Ray takes many seconds longer to call that node dead.
        """
        state = self.state
        node = state.nodes.get(state.group_nodes[number])
        if node is None or number in state.lost_groups:
            return False
        status = state.statuses.get(number)
        if status and status.state == "stopping" and status.silent_s < (STOP_SECONDS if node.is_trusted else 2):
            return True
        return state.now - state.since < (STOP_SECONDS if node.is_trusted else GRACE_SECONDS)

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
