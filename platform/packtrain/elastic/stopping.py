"""The controller's decisions once the ranks have finished or failed: STOPPING_RANKS and JUDGING."""

from __future__ import annotations

from collections.abc import Collection

from packtrain.elastic import actions
from packtrain.elastic.ending import end_run
from packtrain.elastic.faults import root_cause
from packtrain.elastic.gathering import gather_groups
from packtrain.elastic.holding import end_groups
from packtrain.elastic.judging import count_fault, find_cause
from packtrain.elastic.state import ControllerState, Lifecycle
from packtrain.elastic.transition import Transition
from packtrain.node.messages import Failure, FailureKind

STOP_SECONDS = 5.0  # for a rank group to report that it has released its ranks, or is releasing them
GRACE_SECONDS = 0.2  # for one whose node has lost its agent
_DOUBTFUL_SILENCE_SECONDS = 2.0  # for such a one, once it has said that it is releasing them


def await_stop(step: Transition) -> None:
    """Wait until the rank groups are idle, and end those that will not be."""
    state = step.state
    silent = state.groups_not_idle
    if any(_is_worth_waiting_for(state, number) for number in silent):
        return
    loss = state.group_loss
    if silent and state.failures:
        node = state.group_nodes[silent[0]]
        failure = loss or Failure(FailureKind.GROUP, None, f"rank group {silent[0]} does not answer", node=node)
        explains_the_silence = root_cause(state.failures).kind in (FailureKind.ERROR, FailureKind.DEVICE)
        if failure.kind == FailureKind.HOST_MEMORY or not explains_the_silence:
            state.failures += (failure,)
    state.lost_a_group = bool(silent)
    end_groups(step, silent)
    if state.failures and not state.is_complete:
        step.enter(Lifecycle.JUDGING, actions.ListSnapshots())
    else:
        step.enter(Lifecycle.PLACING_GROUPS)
        gather_groups(step)


def _is_worth_waiting_for(state: ControllerState, number: int) -> bool:
    """Return whether a rank group may still report that it is idle.

    One that says it is stopping has a limit of its own. One whose node has lost its agent too is hardly waited for,
    although Ray takes many seconds longer to call that node dead.
    """
    node = state.nodes.get(state.group_nodes[number])
    if node is None or number in state.lost_groups:
        return False
    status = state.statuses.get(number)
    longest_silence = STOP_SECONDS if node.is_trusted else _DOUBTFUL_SILENCE_SECONDS
    if status and status.state == "stopping" and status.silent_s < longest_silence:
        return True
    return state.now - state.since < (STOP_SECONDS if node.is_trusted else GRACE_SECONDS)


def judge(step: Transition, answered: Collection[str]) -> None:
    """Find the fault's cause, and then try again or end the run. `answered` holds the nodes that are still there."""
    state = step.state
    failure = find_cause(state, answered)
    step.enter(Lifecycle.PLACING_GROUPS)
    if failure.kind == FailureKind.DAMAGED and state.restored_checkpoint:
        return step.actions.append(actions.SetCheckpointAside(state.restored_checkpoint, failure.cause))
    if failure.kind == FailureKind.MISCOMPUTED:
        state.distrusted = state.generation, failure.last_update
        if state.newest_checkpoint > failure.last_update:  # only one that was made from a snapshot is unchecked
            step.actions.append(actions.SetCheckpointAside(state.newest_checkpoint, failure.cause))
    count_fault(step, failure, state.failures)
    if state.error:
        end_run(step)
    else:
        gather_groups(step)
