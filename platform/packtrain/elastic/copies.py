"""Which nodes hold the further copies of each node's snapshots."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from packtrain.elastic.placement import Node
from packtrain.layout.host_memory import SNAPSHOT_SHARE

MOST_PARTNERS = 2  # of one node; each further copy takes the network and the memory of another snapshot

Partners = Mapping[str, tuple[str, ...]]  # by each node that has ranks, the nodes that copy its snapshots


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
    before: Partners,
    offload_bytes: int = 0,
    most: int = MOST_PARTNERS,
) -> Partners:
    """Choose up to `most` partners for each host, among the nodes that are staying and have the memory for it.

    Partners from `before` stay. Every host gets its first partner before any gets a second. A node in another zone is
    preferred, then one in another rack, then one that has ranks, and then the one with the fewest copies so far.
    """
    staying = {name for name, node in nodes.items() if node.answers and not node.draining and name not in aside}
    groups = Counter(hosts)
    partners = {host: tuple(name for name in before.get(host, ()) if name in staying) for host in sorted(groups)}
    if any(len(chosen) < min(most, len(staying) - (host in staying)) for host, chosen in partners.items()):
        room = _room_for_snapshots(state_bytes, hosts, nodes, offload_bytes)
        copies = Counter[str]()
        for host, name in ((host, name) for host, chosen in partners.items() for name in chosen):
            copies[name] += groups[host]
        for host in (host for count in range(most) for host in partners if len(partners[host]) == count):
            holders = [nodes[name] for name in (host, *partners[host])]
            free = (name for name in staying - {host, *partners[host]} if room[name] - copies[name] >= groups[host])
            ranked = (
                (_nearness(nodes[name], holders), name not in groups, copies[name], name < host, name) for name in free
            )
            if best := min(ranked, default=None):
                partners[host] += (best[-1],)
                copies[best[-1]] += groups[host]
    return {host: chosen for host, chosen in partners.items() if chosen}


def _nearness(node: Node, holders: Sequence[Node]) -> tuple[int, int]:
    """Count the holders that may fail with this node: those in its zone, and those in its rack.

    Nodes that have no label for one of these count as sharing it with every node.
    """

    def are_apart(one: str | None, other: str | None) -> bool:
        return bool(one and other and one != other)

    in_its_zone = [each for each in holders if not are_apart(node.zone, each.zone)]
    return len(in_its_zone), sum(not are_apart(node.rack, each.rack) for each in in_its_zone)
