"""What the controller knows of a node, and which nodes get rank groups."""

from __future__ import annotations

import enum
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any


class Agent(enum.Enum):
    """The state of the run's agent on a node."""

    NONE = enum.auto()
    STARTING = enum.auto()
    SILENT = enum.auto()
    ANSWERING = enum.auto()
    READY = enum.auto()  # it answers, and can fork ranks right now


@dataclass(frozen=True)
class Node:
    name: str
    room: int  # the rank groups that fit on it
    free_room: int  # those that other users of the cluster leave room for
    draining: bool = False
    agent: Agent = Agent.NONE
    preparing: bool = False  # its agent has been told to get it ready for ranks
    lost_an_agent: bool = False  # Ray takes a while to call such a node dead
    free_memory: int = 0  # bytes, with those of the run's own snapshots counted as free
    refusal: Exception | None = None  # why it cannot take part
    zone: str | None = None  # these two come from Ray's labels
    rack: str | None = None
    # The rest is known once the node has been ready.
    facts: Mapping[str, Any] = field(default_factory=dict, repr=False)  # from `node/probe.py`
    memory: int = 0  # the bytes that the run's ranks can have
    kind: str | None = None  # its devices' name, and after " / " any accelerator type that Ray gives it

    @property
    def answers(self) -> bool:
        return self.agent in (Agent.ANSWERING, Agent.READY)

    @property
    def is_trusted(self) -> bool:
        """Whether the node's agent answers, or can be expected to."""
        return self.answers or (self.agent in (Agent.NONE, Agent.STARTING) and not self.lost_an_agent)


def capacities(nodes: Mapping[str, Node], without: Collection[str]) -> dict[str, int]:
    """Return how many rank groups the run could have on each node that is staying and has room for any."""
    return {
        name: node.free_room
        for name, node in nodes.items()
        if node.free_room > 0 and not node.draining and node.refusal is None and name not in without
    }


def choose_nodes(
    capacity: Mapping[str, int],
    held: Mapping[str, int],
    replicas: int,
    stages: int,
    first: str = "",
    step: int = 1,
    context: int = 1,
) -> tuple[str, ...]:
    """Choose a node for each rank group of as many whole replicas as fit, up to `replicas`. Nodes in use come first.

    Equal nodes are taken in the order of their ids from `first` on, so that runs which start together seldom collide.
    The replicas come `step` at a time. Each run of `step` x `context` groups exchanges tokens or keys, and gets one
    node where it can.
    """
    order = sorted(capacity, key=lambda node: (-held.get(node, 0), -capacity[node], node < first, node))
    count = min(sum(capacity.values()) // stages, replicas) // step * step * stages
    run = step * context
    in_whole_runs = [node for node in order for _ in range(capacity[node] // run * run)][:count]
    if len(in_whole_runs) == count:
        return tuple(sorted(in_whole_runs))
    by_room_left = sorted(order, key=lambda node: -(capacity[node] % run))
    others = [node for node in by_room_left for _ in range(capacity[node] % run)][: count - len(in_whole_runs)]
    return *sorted(in_whole_runs), *others
