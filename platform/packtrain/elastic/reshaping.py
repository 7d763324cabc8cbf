"""When a run that is training changes its shape of its own accord, and how it gets the next shape's groups ready."""

from __future__ import annotations

import statistics
from collections import Counter

from packtrain.elastic.holding import are_warm, end_groups, hold_groups, is_warm, overdue_groups, pause_after_a_race
from packtrain.elastic.nodes import blame, set_aside
from packtrain.elastic.shapes import RunShape
from packtrain.elastic.state import ControllerState, WaitingCost
from packtrain.elastic.transition import Aim, Transition

SETTLE_SECONDS = 1.0  # how long a better shape must stay possible, so that nodes which come together are all seen
RETRY_SECONDS = 5.0  # after a rank group that was to join has been lost
_LEAST_GAIN = 0.01  # of an iteration's time
_PATIENCE_WITH_MORE_COMING = 3  # pauses that waiting may cost while further nodes get ready


def warm_up_the_next(step: Transition) -> None:
    """Start the rank groups that the next shape needs, so that they warm up while the present ones train."""
    state = step.state
    _end_failed_joiners(step)
    if state.now < state.joins_paused_until:
        return
    # The shape that is possible now may need a node which the shape for all nodes leaves out.
    aims = {aim.nodes for only_ready in (False, True) if _is_a_change(state, aim := step.aim(only_ready))}
    nodes: list[str] = []
    for wanted in (*sorted(aims, reverse=True, key=lambda each: (len(each), each)), _with_reserves(step)):
        nodes += (Counter(wanted) - Counter(nodes)).elements() if nodes else wanted
    if nodes or len(state.group_nodes) > len(state.placement):
        held = state.held
        hold_groups(step, nodes, spared=state.placement)
        if any(name in state.nodes and state.nodes[name].free_room < count for name, count in held.items()):
            state.joins_paused_until = state.now + pause_after_a_race(state) * (held != state.held)


def _with_reserves(step: Transition) -> tuple[str, ...]:
    """Return the placed nodes and some that the layout leaves idle, or none if the run needs no reserves.

    A run that has lost a node will probably lose another. Its next layout may want the idle devices, and would have to
    wait for their processes.
    """
    state = step.state
    if not (state.settings.chooses_its_layout and state.has_lost_a_node):
        return ()
    idle = Counter(step.room(only_ready=True)) - Counter(state.placed_nodes)
    most = min(len(state.placement), max(state.most_groups - len(state.placement), 0))
    reserves = sorted(idle.elements())[:most]
    return (*state.placed_nodes, *reserves) if reserves else ()


def _is_a_change(state: ControllerState, aim: Aim) -> bool:
    """Return False if the aim would only move the present layout to other nodes, although its own can stay."""
    if not (aim.shape and state.shape and aim.shape.choice == state.shape.choice):
        return True
    return not (state.aside | state.draining).isdisjoint(state.node_names)


def _end_failed_joiners(step: Transition) -> None:
    """End the groups that died or got stuck while they warmed up. They would keep the others from joining."""
    state = step.state
    joiners = state.group_nodes.keys() - state.placement
    overdue = overdue_groups(state, [number for number in joiners if not is_warm(state, number)])
    if failed := joiners & {*state.lost_groups, *overdue}:
        nodes = {state.group_nodes[number] for number in failed}
        end_groups(step, failed)
        state.joins_paused_until = state.now + RETRY_SECONDS
        for name in blame(step, nodes - state.node_names.keys(), at_once=bool(overdue)):
            set_aside(step, name, "its rank groups do not start")


def reason_to_reshape(step: Transition) -> str | None:
    """Return why the ranks should stop now for another shape, or None. Draining nodes are not dealt with here."""
    state = step.state
    best = step.aim(only_ready=True).shape
    aside = sorted(state.aside & state.node_names.keys())
    must_change = bool(aside) or len(state.placement) > state.most_groups
    if not must_change and not _pays(step, best):
        if state.resize_requested and not state.waiting_cost and len(step.room(only_ready=True)) == state.most_groups:
            state.resize_requested = None  # the run already has the best shape for that size
        return None
    need_not_wait = must_change and state.now < state.joins_paused_until
    if best and not need_not_wait and not are_warm(state, best.nodes):
        return None
    if aside:
        return f"node {state.node_names[aside[0]]} is set aside"
    if state.resize_requested:
        return f"a resize to {state.resize_requested} was requested"
    needs_no_more = best and Counter(best.nodes) <= Counter(state.placed_nodes)
    return "another layout is faster" if needs_no_more else "more nodes are ready"


def _gain(state: ControllerState, best: RunShape | None) -> float:
    """Return the share of an iteration's time that this shape would save. Stated layouts take any further replica."""
    if best is None or state.shape is None or best.choice == state.shape.choice:
        return 0.0
    if not state.settings.chooses_its_layout:
        return float(len(best.nodes) > len(state.placement))
    return 1 - best.choice.seconds / state.chooser.seconds(state.shape.choice, state.shape.devices, state.lessons)


def _pays(step: Transition, best: RunShape | None) -> bool:
    """Return whether a change to this shape is worth its pause.

    Nobody knows how long a cluster will stay as it is. So the run changes once waiting has cost as much as the change
    would, which is never worse than twice the best that hindsight allows. Nodes that arrive meanwhile join together.
    """
    state = step.state
    if (gain := _gain(state, best)) < _LEAST_GAIN:
        state.waiting_cost = None
        return False
    cost = state.waiting_cost or WaitingCost(state.now, state.now, 0.0)
    cost = state.waiting_cost = WaitingCost(cost.since, state.now, cost.seconds + gain * (state.now - cost.until))
    if state.now - cost.since < SETTLE_SECONDS:
        return False
    if state.resize_requested or not state.settings.chooses_its_layout:
        return True
    if state.clock.is_writing(state.now):  # the ranks would stand still until that checkpoint is written
        return False
    if state.typical_seconds:
        seconds_left = (state.settings.iterations - state.iteration) * statistics.median(state.typical_seconds)
        if gain * seconds_left < state.pause_seconds:
            return False
    more_are_coming = not are_warm(state, step.aim(only_ready=False).nodes)
    return cost.seconds >= state.pause_seconds * (_PATIENCE_WITH_MORE_COMING if more_are_coming else 1)
