"""What a run learns from the shape that it has: how fast that really is, and whether it runs out of memory."""

from __future__ import annotations

import statistics
from dataclasses import replace

from packtrain.elastic import actions
from packtrain.elastic.state import ControllerState
from packtrain.elastic.transition import Transition
from packtrain.layout.lessons import Lessons

_TIMED_AFTER = (5, 50, 500)  # iterations of a generation


def follow_the_phase(state: ControllerState) -> None:
    """Describe the present shape anew if a phase has changed the batch, so that lessons go under the right one."""
    if shape := state.shape:
        choice = state.chooser.carried_over(shape.choice, shape.devices, state.lessons)
        if choice is not shape.choice:
            state.shape = replace(shape, choice=choice)
            state.timed_iterations = state.learned_after = 0
            state.typical_seconds = ()


def learn_from_timings(step: Transition) -> None:
    """Correct the speed model by the present shape's iterations, a few times in each generation.

    Iterations that a straggler holds up say nothing about the layout.
    """
    state = step.state
    follow_the_phase(state)
    if not state.shape or not state.settings.chooses_its_layout or state.stragglers:
        return
    due = max((count for count in _TIMED_AFTER if count <= state.timed_iterations), default=0)
    if due > state.learned_after:
        state.learned_after = due
        seconds = statistics.median(state.typical_seconds)
        _remember(step, state.lessons.after_timing(state.shape.choice, state.shape.devices, seconds))


def take_leaner_settings(step: Transition) -> bool:
    """Remember that the present shape ran out of memory. Return False, and learn nothing, if no leaner one is left."""
    state = step.state
    follow_the_phase(state)
    if state.shape is None:
        return False
    lessons = state.lessons.after_running_out(state.shape.choice, state.shape.devices)
    if state.chooser.choose(state.shape.devices, lessons) in (None, state.shape.choice):
        return False
    _remember(step, lessons)
    return True


def _remember(step: Transition, lessons: Lessons) -> None:
    if lessons is not step.state.lessons:
        step.state.lessons = lessons
        step.actions.append(actions.StoreLessons(lessons))
