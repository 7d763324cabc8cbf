"""One step of the controller in the making, and what it asks about the nodes in any lifecycle state."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from packtrain.elastic.actions import Action
from packtrain.elastic.placement import Agent, capacities, choose_nodes
from packtrain.elastic.shapes import RunShape, arrange, describe_devices
from packtrain.elastic.state import ControllerState, Lifecycle
from packtrain.layout.devices import Devices


class Aim(NamedTuple):
    """The rank groups that the run should have."""

    nodes: tuple[str, ...]  # one for each; none if no layout fits
    shape: RunShape | None  # None until one of the nodes has been looked at


@dataclass
class Transition:
    state: ControllerState
    actions: list[Action] = field(default_factory=list)
    _aims: dict[Hashable, Aim] = field(default_factory=dict)  # those worked out in this step, by what they depend on

    def enter(self, lifecycle: Lifecycle, *to_do: Action) -> None:
        self.state.lifecycle = lifecycle
        self.state.since = self.state.now
        self.actions += to_do

    def capacities(self) -> dict[str, int]:
        """Return how many rank groups the run could have on each node that it may use."""
        state = self.state
        usable = capacities(state.nodes, without=state.aside)
        if kind := state.settings.keeps_to_one_kind and (state.device_kind or self._first_kind(usable)):
            return {name: count for name, count in usable.items() if state.nodes[name].kind in (kind, None)}
        return usable

    def _first_kind(self, capacity: Mapping[str, int]) -> str | None:
        """Return the kind of device to start an exact run on: the one that it had before, or else the most numerous."""
        nodes = self.state.nodes
        groups = Counter[str]()
        for name, count in capacity.items():
            if kind := nodes[name].kind:
                groups[kind] += count
        earlier = self.state.settings.earlier_kind
        as_before = [kind for kind in groups if kind.partition(" / ")[0] == earlier]
        if earlier and not as_before and any(not nodes[name].kind and nodes[name].is_trusted for name in capacity):
            return earlier  # a node that has not been looked at yet may have it
        return max(sorted(as_before or groups), key=groups.__getitem__, default=None)

    def _usable(self, only_ready: bool, without: Collection[str]) -> dict[str, int]:
        nodes = self.state.nodes
        return {
            name: groups
            for name, groups in self.capacities().items()
            if (nodes[name].agent is Agent.READY if only_ready else nodes[name].is_trusted) and name not in without
        }

    def claims(self) -> Counter[str]:
        """Return how much the run wants to keep each node. Placed rank groups count for more than any spare ones."""
        claims = self.state.held
        spare_at_most = len(self.state.group_nodes)
        for name, count in Counter(self.state.placed_nodes).items():
            claims[name] += count * spare_at_most
        return claims

    def room(self, only_ready: bool) -> tuple[str, ...]:
        """Return a node for each rank group that there is room for, up to the most that the recipe allows."""
        return self._room_on(self._usable(only_ready, ()), self.claims())

    def _room_on(self, capacity: Mapping[str, int], claims: Mapping[str, int]) -> tuple[str, ...]:
        settings = self.state.settings
        most = self.state.replicas[1]
        return choose_nodes(
            capacity, claims, most, settings.stages, settings.first_node, settings.step, settings.context
        )

    def devices_of(self, room: Sequence[str]) -> Devices | None:
        settings = self.state.settings
        return describe_devices(settings.device, room, settings.group_size, self.state.nodes)

    def aim(self, only_ready: bool, without: Collection[str] = ()) -> Aim:
        """Return the best shape on the nodes that are ready, or on all that can be expected to become so."""
        capacity = self._usable(only_ready, without)
        key = tuple(capacity), id(self.state.lessons)
        if key not in self._aims:
            self._aims[key] = self._aim_on(capacity)
        return self._aims[key]

    def _aim_on(self, capacity: Mapping[str, int]) -> Aim:
        state = self.state
        claims = self.claims()
        if len(room := self._room_on(capacity, claims)) < state.fewest_groups:
            return Aim((), None)
        if not (devices := self.devices_of(room)):
            return Aim(room, None)
        if not (choice := state.chooser.choose(devices, state.lessons, state.shape.choice if state.shape else None)):
            return Aim((), None)
        nodes = arrange(choice, room, state.settings.group_size, claims)
        return Aim(nodes, RunShape(choice, devices, nodes))

    def can_go_on_without(self, nodes: Collection[str]) -> bool:
        return bool(self.aim(only_ready=False, without=nodes).nodes)
