"""Which nodes get rank groups, and where their snapshots are copied to."""

from __future__ import annotations

import enum
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

from packtrain.layout.host_memory import SNAPSHOT_SHARE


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
        """Whether the node's agent answers, or can be expected to."""
        return self.answers or (self.agent in (Agent.NONE, Agent.STARTING) and not self.lost_an_agent)


def capacities(nodes: Mapping[str, Node], held: Mapping[str, int]) -> dict[str, int]:
    """Return how many rank groups the run could have on each node that is staying."""
    return {
        name: min(node.room, held.get(name, 0) + node.free_room)
        for name, node in nodes.items()
        if not node.draining and node.refusal is None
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
    by_room_left = sorted(order, key=lambda node: -(capacity[node] % run))
    others = [node for node in by_room_left for _ in range(capacity[node] % run)][: count - len(in_whole_runs)]
    return *sorted(in_whole_runs), *others


def _room_for_snapshots(
    state_bytes: int, hosts: Sequence[str], nodes: Mapping[str, Node], offload_bytes: int
) -> dict[str, float]:
    """Return for how many other rank groups' snapshots each node has memory, beside those of the groups it hosts.

    Each rank needs two slots.
    """
    groups_on_node = Counter(hosts)
    per_group = 2 * state_bytes / len(hosts)
    left = {name: node.free_memory - groups_on_node[name] * offload_bytes / len(hosts) for name, node in nodes.items()}
    return {name: SNAPSHOT_SHARE * free / per_group - groups_on_node[name] for name, free in left.items()}


def snapshots_fit(state_bytes: int, hosts: Sequence[str], nodes: Mapping[str, Node], offload_bytes: int = 0) -> bool:
    """Return whether the snapshots fit in the memory of the nodes that take them.

    `hosts` has a node for each rank group, and the ranks will take `offload_bytes`.
    """
    room = _room_for_snapshots(state_bytes, hosts, nodes, offload_bytes)
    return all(room[host] >= 0 for host in hosts)


def choose_partners(
    state_bytes: int,
    hosts: Sequence[str],
    nodes: Mapping[str, Node],
    aside: Collection[str],
    before: Mapping[str, str],
    offload_bytes: int = 0,
) -> dict[str, str]:
    """Choose for each host a node that is staying, and that has the memory for a second copy of its snapshots.

    That is its partner from `before`, else the next such in a ring of the hosts, else the roomiest without ranks.
    """
    staying = {name for name, node in nodes.items() if node.answers and not node.draining and name not in aside}
    groups = Counter(hosts)
    ring = sorted(set(hosts))
    partners = {host: partner for host, partner in before.items() if partner in staying}
    if len(partners) == len(ring):
        return partners
    room = _room_for_snapshots(state_bytes, hosts, nodes, offload_bytes)
    for host, partner in partners.items():
        room[partner] -= groups[host]
    spares = sorted(staying - set(ring), key=lambda name: (-room[name], name))
    for index, host in enumerate(ring):
        others = chain(ring[index + 1 :], ring[:index], spares) if host not in partners else ()
        if found := next((name for name in others if name in staying and room[name] >= groups[host]), None):
            partners[host] = found
            room[found] -= groups[host]
    return partners
