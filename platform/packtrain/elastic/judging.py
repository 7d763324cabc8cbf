"""What the controller makes of a fault: its cause, the nodes to blame, and whether the run ends."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from packtrain.elastic import actions
from packtrain.elastic.faults import (
    HOST_MEMORY_PAUSE,
    MAX_FRESH_STARTS,
    MAY_BE_A_KEPT_PROCESS,
    MAY_BE_THE_NODES,
    MAY_BE_THE_NODES_AT_FIRST,
    WOULD_REPEAT,
    root_cause,
)
from packtrain.elastic.learning import take_leaner_settings
from packtrain.elastic.nodes import blame, set_aside
from packtrain.elastic.state import ControllerState
from packtrain.elastic.transition import Transition
from packtrain.errors import RunError
from packtrain.node.messages import Failure, FailureKind


def _node_of(state: ControllerState, failure: Failure) -> str | None:
    if failure.rank is None:
        return failure.node
    return state.placed_nodes[failure.rank // state.settings.group_size]


def find_cause(state: ControllerState, answered: Collection[str]) -> Failure:
    """Return the root cause of the present fault. `answered` holds the nodes whose agents still answered."""
    lost = [name for node, name in state.node_names.items() if node not in answered and state.lost_a_group]
    cause = root_cause([*state.failures, *(Failure(FailureKind.NODE, None, f"node {name} was lost") for name in lost)])
    if cause.kind == FailureKind.DAMAGED and not state.restored_checkpoint:  # a snapshot went missing while it was read
        return replace(cause, kind=FailureKind.TRANSIENT)
    if cause.kind == FailureKind.DEVICE and (node := _node_of(state, cause)):
        return replace(cause, cause=f"the GPU or the driver of node {state.node_names[node]} failed: {cause.cause}")
    return cause


def count_fault(step: Transition, cause: Failure, failures: Sequence[Failure]) -> None:
    """Count a fault against the run and its nodes, and set the state's error if the run is to end."""
    state = step.state
    if cause.kind == FailureKind.TRANSIENT and state.storage_is_away:  # the outage has a limit of its own
        return step.actions.append(actions.RecordFault(cause, _node_of(state, cause), fatal=False))
    partners = min((len(state.partners.get(name, ())) for name in state.node_names), default=0)
    state.clock = state.clock.after_fault(lost_a_node=cause.kind == FailureKind.NODE, partners=partners)
    state.has_lost_a_node |= cause.kind == FailureKind.NODE
    may_be_the_processes = cause.kind in MAY_BE_A_KEPT_PROCESS and not cause.is_the_users
    state.wants_new_processes |= may_be_the_processes
    # A kept process must never end a run that a new one could have continued, nor teach it a wrong lesson. A device's
    # failure does neither, and still counts against its node.
    has_excuse = may_be_the_processes and state.has_kept_processes and cause.kind != FailureKind.DEVICE
    came_while_training = state.was_excused_while_training  # and comes again now, so it is no trouble with starting
    state.was_excused_while_training = has_excuse and state.has_trained
    if (
        (has_excuse and not state.has_trained)
        or (cause.kind == FailureKind.MEMORY and take_leaner_settings(step))
        or (has_excuse and cause.kind in WOULD_REPEAT)
    ):
        return step.actions.append(actions.RecordFault(cause, _node_of(state, cause), fatal=False))
    state.retries = state.retries.after(cause, state.furthest)
    state.wants_new_processes |= state.retries.attempts > 1
    if cause.kind == FailureKind.HOST_MEMORY:
        state.paused_until = state.now + HOST_MEMORY_PAUSE * 2 ** (state.retries.attempts - 1)
    nodes = {node for each in failures if each.kind == cause.kind and (node := _node_of(state, each))}
    suspects = list[str]()
    why = None
    if cause.kind in MAY_BE_THE_NODES and state.retries.fresh_starts < MAX_FRESH_STARTS:
        suspects = blame(step, nodes, at_once=False)
    elif (
        cause.kind in MAY_BE_THE_NODES_AT_FIRST
        and _may_be_fault_of_one_node(state, cause, nodes)
        and not cause.is_the_users
        and not came_while_training
    ):
        suspects = blame(step, nodes, at_once=True)
        why = "a rank could not start on it"
    elif cause.kind == FailureKind.MISCOMPUTED and (node := _node_of(state, cause)):
        suspects = blame(step, [node], at_once=True)
        why = "it computes wrongly"
    reason = None if suspects else state.retries.reason_to_end(cause)
    step.actions.append(actions.RecordFault(cause, _node_of(state, cause), fatal=reason is not None))
    for name in suspects:
        set_aside(step, name, why)
    if suspects:
        state.retries = state.retries.fresh_start()
    if reason:
        state.error = RunError(f"{reason} The traceback is in the run's events.jsonl." if cause.traceback else reason)
        state.fatal_failure = cause


def _may_be_fault_of_one_node(state: ControllerState, cause: Failure, nodes: Collection[str]) -> bool:
    """Return whether a failure may be the fault of a single node.

    If it comes again on another node, it follows the code or the data.
    """
    shares_experts = state.shape and state.shape.choice.layout.expert > 1
    if cause.kind == FailureKind.MEMORY and shares_experts:  # the rank with the popular experts runs out first
        return False
    return len(nodes) == 1 and not state.has_trained and not state.retries.fresh_starts
