"""The controller: from a state and an event to the next state and what to do.

This file takes in the events. The decisions of each lifecycle state are in `gathering.py` (up to the start of the
ranks), `supervising.py` (while they run), `stopping.py` (after that) and `ending.py`.
"""

from __future__ import annotations

import statistics

from packtrain.elastic import actions, ending, events, gathering, stopping, supervising
from packtrain.elastic.actions import Action
from packtrain.elastic.nodes import tend_agents
from packtrain.elastic.snapshots import newest_complete
from packtrain.elastic.state import ControllerState, Lifecycle
from packtrain.elastic.transition import Transition
from packtrain.errors import HeadDraining

REPORTED_OUTAGE_SECONDS = 10.0
MAX_BACKLOG_BYTES = 256 << 20
_TYPICAL_ITERATIONS = 15


def step(state: ControllerState, event: events.Event) -> tuple[ControllerState, list[Action]]:
    transition = Transition(state.copy())
    match event:
        case events.TimePassed(now):
            transition.state.now = now
            for part in (_watch_storage, tend_agents, _decide):
                if transition.state.lifecycle != Lifecycle.ENDED:
                    part(transition)
        case events.SnapshotsListed():
            _take_the_listing(transition, event)
        case events.SnapshotSaved():
            ending.after_an_attempt_to_save(transition)
        case _:
            _observe(transition.state, event)
    return transition.state, transition.actions


def _observe(state: ControllerState, event: events.Observation) -> None:
    match event:
        case events.NodesSeen():
            state.nodes = event.nodes
            driver_node = state.nodes.get(state.settings.driver_node)
            if driver_node and driver_node.draining and not state.stop_reason:
                # It ends as a failure, so that whatever started it starts it again.
                state.stop_reason = "the driver's node is draining"
                state.error = state.error or HeadDraining(f"{state.stop_reason}; run the same command to continue")
        case events.GroupsSeen(groups, lost, fresh):
            state.statuses = {each.number: each for each in groups if each.number in state.group_nodes}
            state.lost_groups = lost
            state.groups_are_fresh = fresh
        case events.ProgressSeen(iteration, furthest, last_checkpoint, pending, is_out_of_patience):
            state.is_out_of_patience = is_out_of_patience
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
            if state.typical_seconds and is_typical and state.clock.asked_after:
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


def _decide(transition: Transition) -> None:
    """Take the step that the present lifecycle state calls for. The states not listed wait for an answer."""
    state = transition.state
    match state.lifecycle:
        case Lifecycle.WAITING_FOR_NODES | Lifecycle.PLACING_GROUPS:
            gathering.gather_groups(transition)
        case Lifecycle.WAITING_FOR_STORAGE if state.can_read_checkpoint or state.stop_reason:
            transition.enter(Lifecycle.PLACING_GROUPS)
            gathering.gather_groups(transition)
        case Lifecycle.STARTING_RANKS | Lifecycle.TRAINING:
            supervising.watch_ranks(transition)
        case Lifecycle.STOPPING_RANKS:
            stopping.await_stop(transition)


def _take_the_listing(transition: Transition, listed: events.SnapshotsListed) -> None:
    """Find the snapshot that the run would go on from, and pass it to the lifecycle state that asked."""
    state = transition.state
    if state.lifecycle not in (Lifecycle.FINDING_STATE, Lifecycle.JUDGING, Lifecycle.SAVING_SNAPSHOT):
        return
    # Only a state whose iteration is in the run's records can be restored, so that those have no gaps.
    trusted = {node: [it for it in held if it.is_trusted(state.distrusted)] for node, held in listed.held.items()}
    found = newest_complete(trusted, state.iteration)
    state.snapshot = found if found and found.iteration >= state.newest_checkpoint else None
    if state.lifecycle == Lifecycle.JUDGING:
        stopping.judge(transition, answered=listed.held.keys())
    elif state.lifecycle == Lifecycle.SAVING_SNAPSHOT:
        ending.save_the_snapshot(transition)
    else:
        gathering.start_ranks_if_possible(transition, answered=listed.held.keys())


def _watch_storage(transition: Transition) -> None:
    """Record an outage of the storage, and end the run if it lasts too long. This applies in every state."""
    state = transition.state
    if state.storage_stalled_for > state.settings.storage_timeout or state.backlog_bytes > MAX_BACKLOG_BYTES:
        return transition.enter(Lifecycle.ENDED, actions.GiveUpOnStorage())
    away = state.storage_is_away if state.outage_recorded else state.storage_stalled_for > REPORTED_OUTAGE_SECONDS
    if away != state.outage_recorded and (state.outage_recorded or state.lifecycle != Lifecycle.SAVING_SNAPSHOT):
        state.outage_recorded = away
        transition.actions.append(actions.RecordStorage(away))
