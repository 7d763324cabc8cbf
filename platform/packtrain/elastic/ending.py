"""The controller's decisions in SAVING_SNAPSHOT, which comes before a long wait and before the run's end."""

from __future__ import annotations

from packtrain.elastic import actions
from packtrain.elastic.state import Lifecycle
from packtrain.elastic.transition import Transition
from packtrain.node.messages import FailureKind

_SAVING_ATTEMPTS = 3


def end_run(step: Transition) -> None:
    """End the run, after making a checkpoint of its newest snapshot if that is of any use."""
    failure = step.state.fatal_failure
    is_useless = failure and failure.kind in (FailureKind.STORAGE, FailureKind.DIVERGED)
    if is_useless or not save_snapshot_if_newer(step):
        _end_at_once(step)


def _end_at_once(step: Transition) -> None:
    state = step.state
    step.enter(Lifecycle.ENDED, actions.End(None if state.is_complete else state.error, state.fatal_failure))


def save_snapshot_if_newer(step: Transition, attempts: int = 0) -> bool:
    """Begin to save a snapshot, and return True, if the run has trained beyond its newest checkpoint."""
    if is_newer := step.state.iteration > step.state.newest_checkpoint:
        step.state.saving_attempts = attempts
        step.enter(Lifecycle.SAVING_SNAPSHOT, actions.ListSnapshots())
    return is_newer


def save_the_snapshot(step: Transition) -> None:
    """Have the snapshot that was just found written, or go on if there is none."""
    state = step.state
    if state.snapshot and state.snapshot.iteration > state.newest_checkpoint:
        state.saving_attempts += 1
        step.actions.append(actions.SaveSnapshot(state.snapshot, state.snapshot.holders(state.draining)))
    else:
        _leave_saving(step)


def after_an_attempt_to_save(step: Transition) -> None:
    """Go on, or try again. If a holder died while it wrote, another copy may still be there."""
    state = step.state
    if state.lifecycle == Lifecycle.SAVING_SNAPSHOT and not (
        state.saving_attempts < _SAVING_ATTEMPTS and save_snapshot_if_newer(step, state.saving_attempts)
    ):
        _leave_saving(step)


def _leave_saving(step: Transition) -> None:
    if step.state.error or step.state.stop_reason:
        _end_at_once(step)
    else:
        step.enter(Lifecycle.WAITING_FOR_NODES)
