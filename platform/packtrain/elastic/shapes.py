"""The shape that a run could have on some nodes: the layout that is chosen, and the node of each rank group."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Protocol

from packtrain.elastic.placement import Node, choose_nodes
from packtrain.layout.choice import LayoutChoice
from packtrain.layout.devices import Devices, UsableNode
from packtrain.layout.lessons import Lessons


class Chooser(Protocol):
    """The part of `layout/choosing.py` that the controller uses. Its answers depend on their arguments alone."""

    def choose(
        self, devices: Devices, lessons: Lessons, current: LayoutChoice | None = None
    ) -> LayoutChoice | None: ...

    def in_phase_of(self, iteration: int) -> Chooser: ...

    def carried_over(self, choice: LayoutChoice, devices: Devices, lessons: Lessons) -> LayoutChoice: ...

    def seconds(self, choice: LayoutChoice, devices: Devices, lessons: Lessons) -> float: ...

    def why_none(self, devices: Devices, lessons: Lessons) -> str: ...

    def smallest_size_problem(self, like: Devices) -> str | None: ...


@dataclass(frozen=True)
class RunShape:
    choice: LayoutChoice
    devices: Devices  # that it was chosen from
    nodes: tuple[str, ...]  # one for each rank group, in the order of the ranks


def describe_devices(device: str, offer: Sequence[str], group_size: int, nodes: Mapping[str, Node]) -> Devices | None:
    """Describe the devices of these rank groups, or return None if no node has been looked at yet.

    A node that is not ready yet is assumed to be like one that is known.
    """
    groups = Counter(offer)
    candidates = chain(map(nodes.__getitem__, groups), nodes.values())
    if not (groups and (known := next((node for node in candidates if node.facts and not node.refusal), None))):
        return None
    described = ((nodes[name] if nodes[name].facts else known, count) for name, count in groups.items())
    usable = [UsableNode(node.facts, count * group_size, node.memory) for node, count in described]
    return Devices.of_nodes(device, usable)


def arrange(choice: LayoutChoice, offer: Sequence[str], group_size: int, held: Mapping[str, int]) -> tuple[str, ...]:
    """Return a node from `offer` for each rank group of the layout. Each tensor-parallel group lies on one node."""
    layout = choice.layout
    together = layout.tensor // group_size
    capacity = {name: count // together for name, count in Counter(offer).items()}
    stages = layout.context * layout.pipeline
    nodes = choose_nodes(capacity, held, layout.data, stages, step=layout.expert, context=layout.context)
    return tuple(name for name in nodes for _ in range(together))
