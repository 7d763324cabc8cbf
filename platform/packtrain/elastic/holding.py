"""The controller's care of the rank groups: each is started and ended by itself, so the others keep their processes."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Iterable, Sequence

from packtrain.elastic import actions
from packtrain.elastic.placement import Agent
from packtrain.elastic.state import ControllerState
from packtrain.elastic.transition import Transition
from packtrain.elastic.watchdog import SHORTEST_TIMEOUT

START_SECONDS = 300.0  # for a rank group to come up and warm up, once its node is ready
_LONGEST_PAUSE_AFTER_A_RACE = 10.0  # seconds; Ray takes a few to show that a reservation has ended


def groups_for(state: ControllerState, nodes: Sequence[str]) -> tuple[int | None, ...]:
    """Return one of the run's rank groups on each of these nodes, or None where it lacks one. The oldest come first."""
    by_node: dict[str, list[int]] = {}
    for number, node in reversed(list(state.group_nodes.items())):
        by_node.setdefault(node, []).append(number)
    return tuple(by_node[node].pop() if by_node.get(node) else None for node in nodes)


def hold_groups(step: Transition, nodes: Sequence[str], spared: Collection[int] = ()) -> tuple[int, ...]:
    """Have a rank group on each of these nodes, and return their numbers. End all others that are not `spared`."""
    state = step.state
    found = groups_for(state, nodes)
    end_groups(step, state.group_nodes.keys() - {*found, *spared})
    numbers = []
    for place, (node, number) in enumerate(zip(nodes, found, strict=True)):
        if number is None:
            number = state.groups_started = state.groups_started + 1
            state.group_nodes = {**state.group_nodes, number: node}
            step.actions.append(actions.StartGroup(number, node, place))
        numbers.append(number)
    return tuple(numbers)


def end_groups(step: Transition, numbers: Iterable[int]) -> None:
    state = step.state
    if ending := state.group_nodes.keys() & numbers:
        state.group_nodes = {number: node for number, node in state.group_nodes.items() if number not in ending}
        step.actions += (actions.EndGroup(number) for number in sorted(ending))


def is_warm(state: ControllerState, number: int | None) -> bool:
    """Return whether this rank group's processes could begin a generation at once."""
    status = state.statuses.get(number or 0)
    return bool(status and status.is_warm and status.silent_s < SHORTEST_TIMEOUT and number not in state.lost_groups)


def are_warm(state: ControllerState, nodes: Sequence[str]) -> bool:
    """Return whether the run has a warm rank group for each of these nodes."""
    return all(is_warm(state, number) for number in groups_for(state, nodes))


def overdue_groups(state: ControllerState, awaited: Iterable[int]) -> list[int]:
    """Note which groups the run now waits for, and return those that have taken too long on a node that is ready."""
    nodes = ((number, state.nodes.get(state.group_nodes[number])) for number in awaited)
    timed = (number for number, node in nodes if node and node.agent == Agent.READY)
    state.awaited_since = {number: state.awaited_since.get(number, state.now) for number in timed}
    late = (number for number, since in state.awaited_since.items() if state.now - since > START_SECONDS)
    return sorted(late) if state.groups_are_fresh else []


def pause_after_a_race(state: ControllerState) -> float:
    """Return the seconds to wait after another run took some of the wanted devices. It may be giving up its own too."""
    drawn = hashlib.sha256(f"{state.settings.first_node} {state.groups_started}".encode()).digest()[0]
    return drawn / 255 * _LONGEST_PAUSE_AFTER_A_RACE
