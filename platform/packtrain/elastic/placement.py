"""Which nodes get rank groups, and where their snapshots are copied to."""

from __future__ import annotations

import enum
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

_SNAPSHOT_SHARE = 0.5  # of a node's free memory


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
    free_room: int  # those that its free resources could take now
    draining: bool = False
    agent: Agent = Agent.NONE
    preparing: bool = False  # its agent has been told to get it ready for ranks
    lost_an_agent: bool = False  # Ray takes a while to call such a node dead
    free_memory: int = 0  # bytes, with those of the run's own snapshots counted as free
    refusal: Exception | None = None  # why it cannot take part

    @property
    def answers(self) -> bool:
        return self.agent in (Agent.ANSWERING, Agent.READY)

    @property
    def is_trusted(self) -> bool:
        """Whether it answers, or can be expected to."""
        return self.answers or (self.agent in (Agent.NONE, Agent.STARTING) and not self.lost_an_agent)


def capacities(nodes: Mapping[str, Node], held: Mapping[str, int]) -> dict[str, int]:
    """How many rank groups the run could have on each node that is staying."""
    return {
        name: min(node.room, held.get(name, 0) + node.free_room)
        for name, node in nodes.items()
        if not node.draining and node.refusal is None
    }


def choose_nodes(capacity: Mapping[str, int], held: Mapping[str, int], replicas: int, stages: int) -> tuple[str, ...]:
    """A node for each group of as many whole replicas as fit, up to `replicas`. Nodes in use come first."""
    order = sorted(capacity, key=lambda node: (-held.get(node, 0), -capacity[node], node))
    nodes = [node for node in order for _ in range(capacity[node])]
    return tuple(sorted(nodes[: min(len(nodes) // stages, replicas) * stages]))


def choose_partners(hosts: Sequence[str], nodes: Mapping[str, Node]) -> dict[str, str]:
    """For each host, the next in a ring of the hosts that are staying; failing that, a node without ranks."""
    staying = {name for name, node in nodes.items() if node.answers and not node.draining}
    ring, partners = sorted(set(hosts)), {}
    for index, host in enumerate(ring):
        others = (node for part in (ring[index + 1 :], ring[:index], sorted(staying - set(ring))) for node in part)
        if partner := next((node for node in others if node in staying), None):
            partners[host] = partner
    return partners


def snapshots_fit(
    state_bytes: int, hosts: Sequence[str], partners: Mapping[str, str], nodes: Mapping[str, Node]
) -> bool:
    """Two slots for each rank, on its node and on that node's partner. `hosts` has a node for each rank group."""
    per_group = 2 * state_bytes / len(hosts)
    groups = Counter(hosts) + Counter(partners[node] for node in hosts if node in partners)
    return all(count * per_group <= _SNAPSHOT_SHARE * nodes[node].free_memory for node, count in groups.items())
