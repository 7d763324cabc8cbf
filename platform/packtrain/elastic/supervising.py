"""The controller's decisions while ranks run: STARTING_RANKS and TRAINING."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from packtrain.elastic import actions
from packtrain.elastic.faults import Retries
from packtrain.elastic.groups import GroupStatus, unanswering_group
from packtrain.elastic.learning import learn_from_timings
from packtrain.elastic.nodes import (
    choose_the_partners,
    release_idle_agents,
    report_missing_partners,
    set_stragglers_aside,
)
from packtrain.elastic.placement import Agent
from packtrain.elastic.reshaping import reason_to_reshape, warm_up_the_next
from packtrain.elastic.state import ControllerState, Lifecycle
from packtrain.elastic.transition import Transition
from packtrain.elastic.watchdog import SHORTEST_TIMEOUT
from packtrain.node.messages import Failure, FailureKind, Finish

# A first start also compiles, reads a checkpoint and may score a corpus, so it says little about a change's pause.
_LONGEST_FIRST_PAUSE = 30.0

_MISSING_SECONDS = 30.0  # for a rank group to report to an aggregator that has been started again


def watch_ranks(step: Transition) -> None:
    state = step.state
    groups = tuple(each for each in state.groups if each.generation == state.generation)
    states = {each.state for each in groups} if len(groups) == len(state.placed_nodes) else {"idle"}
    if not state.layout_recorded and "idle" not in states:
        state.layout_recorded = True
        step.actions.append(actions.RecordLayout(groups))
    if state.lifecycle == Lifecycle.STARTING_RANKS and states <= {"running", "finished"}:
        _note_the_pause(state)
        step.enter(Lifecycle.TRAINING, actions.RecordTraining())
    superseded = "idle" not in states and not state.older_state_released and _has_newer_state(state, groups)
    if state.lifecycle == Lifecycle.TRAINING and superseded:
        state.older_state_released = True
        step.actions.append(actions.FreeSnapshots(state.generation))
        release_idle_agents(step)
    if states != {"finished"} and not state.failures and (failure := _unreported_failure(state, groups)):
        state.failures = (failure,)
    state.clock = state.clock.after_seeing(state.iteration, state.last_checkpoint, state.now)
    if state.failures or states == {"finished"}:
        state.paused_at = None if state.failures else state.now
        step.enter(Lifecycle.STOPPING_RANKS, actions.StopRanks())
    else:
        learn_from_timings(step)
        _plan_change(step)
        _ask_for_a_checkpoint_if_due(step)


def _note_the_pause(state: ControllerState) -> None:
    if state.paused_at is not None:
        seconds = state.now - state.paused_at
        state.pause_seconds = min(seconds, _LONGEST_FIRST_PAUSE) if state.generation == 1 else seconds
        state.paused_at = None


def _node_without_an_agent(state: ControllerState) -> str | None:
    placed = ((name, state.nodes.get(name)) for name in state.node_names)
    return next((name for name, node in placed if not node or node.agent == Agent.NONE), None)


def _unreported_failure(state: ControllerState, groups: Sequence[GroupStatus]) -> Failure | None:
    """Return a failure that no rank can tell of: a lost rank group, a lost agent or a hang."""
    state.watchdog = state.watchdog.after_seeing(groups, state.now)
    if state.lifecycle == Lifecycle.TRAINING and state.waits_for_the_loop and state.finish is None:
        # The wait is no hang, and faults on either side of it are not faults in a row.
        state.watchdog = replace(state.watchdog, advanced_at=state.now)
        state.retries = Retries()
    if loss := state.group_loss:
        return loss
    if node := _node_without_an_agent(state):
        return Failure(FailureKind.CRASH, None, "a node's agent died", node=node)
    missing = [number for number in state.placement if number not in state.statuses]
    if not missing or not state.groups_are_fresh:
        state.none_missing_at = state.now
    if not state.groups_are_fresh:
        return None
    if missing and (silent := state.now - max(state.none_missing_at, state.since)) > _MISSING_SECONDS:
        return unanswering_group(missing[0], state.group_nodes[missing[0]], silent)
    for group in () if state.settings.hang_timeout else groups:
        # A machine that is switched off resets no connection, and the watchdog would wait for five iterations.
        if group.silent_s > SHORTEST_TIMEOUT and state.nodes[group.node].agent == Agent.SILENT:
            cause = f"node {state.node_names[group.node]} has not answered for {group.silent_s:.0f} s"
            return Failure(FailureKind.GROUP, None, cause, node=group.node)
    # A group that fell silent before it heard of this generation counts too.
    return state.watchdog.hang(state.groups, state.now, state.settings.hang_timeout)


def _has_newer_state(state: ControllerState, groups: Sequence[GroupStatus]) -> bool:
    """Return whether this generation could be restored without the snapshots of earlier ones."""
    if _node_without_an_agent(state):
        return False  # its rank group reports a snapshot all the same, which no agent holds
    if state.takes_snapshots:
        return all(0 < each.replicated <= state.iteration for each in groups)
    return state.snapshot is None or state.last_checkpoint >= state.snapshot.iteration


def _plan_change(step: Transition) -> None:
    """Ask the ranks to finish the iteration in hand, if the run should stop or take another layout."""
    state = step.state
    set_stragglers_aside(step)
    if (partners := choose_the_partners(state, before=state.partners)) != state.partners:
        state.partners = partners
        step.actions.append(actions.SetPartners(partners))
        report_missing_partners(step)
    leaving = sorted(state.draining & state.node_names.keys())
    has_ended = state.loop_ended_at is not None and state.iteration >= state.loop_ended_at
    is_the_end = has_ended or bool(state.stop_reason)
    if is_the_end:
        reason = None if has_ended else state.stop_reason
    else:
        warm_up_the_next(step)
        if not (reason := f"node {state.nodes[leaving[0]].name} is draining" if leaving else reason_to_reshape(step)):
            return
    finish = Finish(checkpoint=is_the_end or any(name not in partners for name in leaving))
    if state.finish is None or (finish.checkpoint and not state.finish.checkpoint):
        state.finish = finish
        state.resize_requested = None
        step.actions.append(actions.FinishIteration(finish, reason))


def _ask_for_a_checkpoint_if_due(step: Transition) -> None:
    state = step.state
    can_write = state.lifecycle == Lifecycle.TRAINING and state.finish is None and state.can_read_checkpoint
    if can_write and state.iteration > state.last_checkpoint:
        longest_iteration = max(state.watchdog.recent_seconds, default=0.0)
        if state.clock.is_due(state.settings.checkpoint_interval, state.now, longest_iteration):
            state.clock = state.clock.asking(state.iteration)
            step.actions.append(actions.RequestCheckpoint(state.iteration))
