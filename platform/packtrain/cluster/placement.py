"""Which nodes get rank groups, and where their snapshots are copied to. Pure arithmetic."""

from __future__ import annotations

from collections.abc import Mapping, Sequence


def room(resources: Mapping[str, float], need: Mapping[str, int]) -> int:
    return int(min((resources.get(name, 0) + 1e-6) // amount for name, amount in need.items()))


def choose_nodes(capacity: Mapping[str, int], held: Mapping[str, int], replicas: int, stages: int) -> tuple[str, ...]:
    """A node for each group of as many whole replicas as fit, up to `replicas`. Nodes in use come first."""
    order = sorted(capacity, key=lambda node: (-held.get(node, 0), -capacity[node], node))
    nodes = [node for node in order for _ in range(capacity[node])]
    return tuple(sorted(nodes[: min(len(nodes) // stages, replicas) * stages]))


def choose_peers(hosts: Sequence[str], spares: Sequence[str], leaving: set[str]) -> dict[str, str]:
    """Each host's next in a ring of the hosts that are staying; failing that, a node without ranks."""
    ring, peers = sorted(set(hosts)), {}
    for index, host in enumerate(ring):
        others = [node for node in (*ring[index + 1 :], *ring[:index], *spares) if node != host and node not in leaving]
        if others:
            peers[host] = others[0]
    return peers
