"""The controller's care of the rank groups: each is started and ended by itself, so the others keep their processes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from packtrain.elastic import actions
from packtrain.elastic.state import ControllerState
from packtrain.elastic.transition import Transition


def groups_for(state: ControllerState, nodes: Sequence[str]) -> tuple[int | None, ...]:
    """Return one of the run's rank groups on each of these nodes, or None where it lacks one. The oldest come first."""
    by_node: dict[str, list[int]] = {}
    for number, node in sorted(state.group_nodes.items(), reverse=True):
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


def are_warm(state: ControllerState, nodes: Sequence[str]) -> bool:
    """Return whether each of these nodes has a rank group whose processes could begin a generation at once."""
    statuses = (state.statuses.get(number or 0) for number in groups_for(state, nodes))
    return all(status and status.is_warm and status.number not in state.lost_groups for status in statuses)


def is_within(nodes: Sequence[str], others: Sequence[str]) -> bool:
    return Counter(nodes) <= Counter(others)
