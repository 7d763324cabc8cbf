"""One step of the controller in the making, and what it asks about the nodes in any lifecycle state."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field

from packtrain.elastic.actions import Action
from packtrain.elastic.placement import Agent, capacities, choose_nodes
from packtrain.elastic.state import ControllerState, Lifecycle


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
        aside = self.state.aside
        return {
            name: count for name, count in capacities(self.state.nodes, self.state.held).items() if name not in aside
        }

    def choose(self, only_ready: bool, without: Collection[str] = ()) -> tuple[str, ...]:
        """Choose a node for each rank group that the run could have now."""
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

    def can_go_on_without(self, nodes: Collection[str]) -> bool:
        return len(self.choose(only_ready=False, without=nodes)) >= self.state.fewest_groups
