"""One step of the controller in the making, and what it asks about the nodes in any lifecycle state."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from packtrain.elastic.actions import Action
from packtrain.elastic.placement import Agent, capacities, choose_nodes
from packtrain.elastic.shapes import RunShape, arrange, describe_devices
from packtrain.elastic.state import ControllerState, Lifecycle
from packtrain.layout.devices import Devices


@dataclass
class Transition:
    state: ControllerState
    actions: list[Action] = field(default_factory=list)

    def enter(self, lifecycle: Lifecycle, *to_do: Action) -> None:
        self.state.lifecycle = lifecycle
        self.state.since = self.state.now
        self.actions += to_do

    def capacities(self) -> dict[str, int]:
        """Return how many rank groups the run could have on each node that it may use."""
        state = self.state
        aside = state.aside
        usable = {name: count for name, count in capacities(state.nodes).items() if name not in aside}
        if kind := state.settings.keeps_to_one_kind and (state.device_kind or self._commonest_kind(usable)):
            return {name: count for name, count in usable.items() if state.nodes[name].kind in (kind, None)}
        return usable

    def _commonest_kind(self, capacity: dict[str, int]) -> str | None:
        """Return the kind of device to start an exact run on: the one that it had before, or else the most numerous."""
        groups = Counter[str]()
        for name, count in capacity.items():
            if count and (kind := self.state.nodes[name].kind):
                groups[kind] += count
        earlier = self.state.settings.earlier_kind
        return max(sorted(groups), key=lambda kind: (kind.partition(" / ")[0] == earlier, groups[kind]), default=None)

    def offer(self, only_ready: bool, without: Collection[str] = ()) -> tuple[str, ...]:
        """Return a node for each rank group that the run could have now, or none if those are too few."""
        nodes = self.room(only_ready, without)
        return nodes if len(nodes) >= self.state.fewest_groups else ()

    def room(self, only_ready: bool, without: Collection[str] = ()) -> tuple[str, ...]:
        """Return a node for each rank group that there is room for, up to the most that the recipe allows."""
        state = self.state
        usable = {
            name: groups
            for name, groups in self.capacities().items()
            if (state.nodes[name].agent == Agent.READY if only_ready else state.nodes[name].is_trusted)
            and name not in without
        }
        settings = state.settings
        return choose_nodes(
            usable, state.held, state.replicas[1], settings.stages, settings.first_node, settings.step, settings.context
        )

    def devices_of(self, offer: Sequence[str]) -> Devices | None:
        settings = self.state.settings
        return describe_devices(settings.device, offer, settings.group_size, self.state.nodes)

    def shape_on(self, offer: Sequence[str]) -> RunShape | None:
        """Return the best shape for these rank groups, or None if none fits or their devices are not known yet."""
        state = self.state
        current = state.shape.choice if state.shape else None
        if (devices := self.devices_of(offer)) and (choice := state.chooser.choose(devices, state.lessons, current)):
            return RunShape(choice, devices, arrange(choice, offer, state.settings.group_size, state.held))
        return None

    def aim(self, only_ready: bool, without: Collection[str] = ()) -> tuple[str, ...]:
        """Return a node for each rank group that the run should have. Until a layout can be chosen, that is all."""
        offer = self.offer(only_ready, without)
        if self.devices_of(offer) is None:
            return offer
        return shape.nodes if (shape := self.shape_on(offer)) else ()

    def can_go_on_without(self, nodes: Collection[str]) -> bool:
        return bool(self.aim(only_ready=False, without=nodes))
