"""When a training run changes its shape of its own accord, and what it learns from the shape that it has."""

from __future__ import annotations

import statistics

from packtrain.elastic import actions
from packtrain.elastic.holding import are_warm, end_groups, hold_groups, is_within
from packtrain.elastic.shapes import RunShape
from packtrain.elastic.transition import Transition

SETTLE_SECONDS = 1.0  # how long a better shape must stay possible, so that nodes which come together are all seen
_RETRY_SECONDS = 5.0  # after a rank group that was to join has been lost
_LEAST_GAIN = 0.01  # of an iteration's time
_TIMED_AFTER = (5, 50, 500)  # iterations of a generation


def warm_up_the_next(step: Transition) -> None:
    """Start the rank groups that the next shape needs, so that they warm up while the present ones train."""
    state = step.state
    if lost := state.lost_groups.keys() & state.group_nodes.keys() - set(state.placement):
        end_groups(step, lost)
        state.joins_paused_until = state.now + _RETRY_SECONDS
    if state.now >= state.joins_paused_until:
        hold_groups(step, step.aim(only_ready=False), spared=state.placement)


def reason_to_reshape(step: Transition) -> str | None:
    """Return why the ranks should stop now for another shape, or None. Draining nodes are not dealt with here."""
    state = step.state
    assert state.shape is not None
    best = step.shape_on(step.offer(only_ready=True))
    is_ready = best is not None and are_warm(state, best.nodes)
    can_leave = is_ready or best is None or state.now < state.joins_paused_until
    if aside := sorted(state.aside & set(state.placed_nodes)):
        return f"node {state.node_names[aside[0]]} is set aside" if can_leave else None
    is_too_large = len(state.placement) > state.replicas[1] * state.settings.stages
    if not (is_too_large and can_leave) and not _pays(step, best if is_ready else None):
        return None
    if state.resize_requested:
        return f"a resize to {state.resize_requested} was requested"
    return "another layout is faster" if best and is_within(best.nodes, state.placed_nodes) else "more nodes are ready"


def _pays(step: Transition, best: RunShape | None) -> bool:
    """Return whether a change to this shape is worth its pause.

    Nobody knows how long a cluster will stay as it is. So the run changes once waiting has cost as much as the change
    would, which is never worse than twice the best that hindsight allows. Nodes that arrive meanwhile join together.
    """
    state = step.state
    assert state.shape is not None
    if best is None or best.choice == state.shape.choice:
        gain = 0.0
    elif state.settings.chooses_its_layout:
        gain = 1 - best.choice.seconds / state.chooser.seconds(state.shape.choice, state.shape.devices, state.lessons)
    else:
        gain = float(len(best.nodes) > len(state.placement))
    if gain < _LEAST_GAIN:
        state.better_since = None
        return False
    if state.better_since is None:
        state.better_since = state.weighed_at = state.now
        state.forgone_seconds = 0.0
    state.forgone_seconds += gain * (state.now - state.weighed_at)
    state.weighed_at = state.now
    if state.now - state.better_since < SETTLE_SECONDS:
        return False
    if state.resize_requested or not state.settings.chooses_its_layout:
        return True
    more_are_coming = not are_warm(state, step.aim(only_ready=False))
    return state.forgone_seconds >= state.pause_seconds * (3 if more_are_coming else 1)


def learn_from_timings(step: Transition) -> None:
    """Correct the speed model by the present shape's iterations, a few times in each generation."""
    state = step.state
    due = max((count for count in _TIMED_AFTER if count <= state.timed_iterations), default=0)
    if state.shape and state.settings.chooses_its_layout and due > state.learned_after:
        state.learned_after = due
        seconds = statistics.median(state.typical_seconds)
        lessons = state.lessons.after_timing(state.shape.choice, state.shape.devices, seconds)
        if lessons is not state.lessons:
            state.lessons = lessons
            step.actions.append(actions.StoreLessons(lessons))


def take_leaner_settings(step: Transition) -> bool:
    """Remember that the present shape ran out of memory. Return False, and learn nothing, if no leaner one is left."""
    state = step.state
    if state.shape is None:
        return False
    lessons = state.lessons.after_running_out(state.shape.choice, state.shape.devices)
    if state.chooser.choose(state.shape.devices, lessons) in (None, state.shape.choice):
        return False
    state.lessons = lessons
    step.actions.append(actions.StoreLessons(lessons))
    return True
