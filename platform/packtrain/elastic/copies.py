"""Which nodes hold the further copies of each node's snapshots."""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from packtrain.elastic.placement import Node
from packtrain.layout.host_memory import SNAPSHOT_SHARE

MOST_PARTNERS = 2  # of one node; each further copy takes the network and the memory of another snapshot
WITH_A_SPARE_BUFFER = 3 / 2  # of the memory that two buffers take

Partners = Mapping[str, tuple[str, ...]]  # by each node that has ranks, the nodes that copy its snapshots


def _room_for_snapshots(
    state_bytes: float, hosts: Sequence[str], nodes: Mapping[str, Node], offload_bytes: int
) -> dict[str, float]:
    """Return for how many other rank groups' snapshots each node has memory, beside those of the groups it hosts.

    Each rank needs two slots.
    """
    groups_on_node = Counter(hosts)
    per_group = 2 * state_bytes / len(hosts)
    left = {name: node.free_memory - groups_on_node[name] * offload_bytes / len(hosts) for name, node in nodes.items()}
    return {name: SNAPSHOT_SHARE * free / per_group - groups_on_node[name] for name, free in left.items()}


def snapshots_fit(state_bytes: float, hosts: Sequence[str], nodes: Mapping[str, Node], offload_bytes: int = 0) -> bool:
    """Return whether the snapshots fit in the memory of the nodes that take them.

    `hosts` has a node for each rank group, and the ranks will take `offload_bytes`.
    """
    room = _room_for_snapshots(state_bytes, hosts, nodes, offload_bytes)
    return all(room[host] >= 0 for host in hosts)


def all_fit(
    state_bytes: float, hosts: Sequence[str], partners: Partners, nodes: Mapping[str, Node], offload_bytes: int
) -> bool:
    """Return whether every node has the memory for its own snapshots and for its copies of others."""
    room = _room_for_snapshots(state_bytes, hosts, nodes, offload_bytes)
    copies = Counter(name for host in hosts for name in partners.get(host, ()))
    return all(room[name] >= copies[name] for name in {*hosts, *copies})


def staying_nodes(nodes: Mapping[str, Node], aside: Collection[str]) -> set[str]:
    """Return the nodes that can be given copies."""
    return {name for name, node in nodes.items() if node.answers and not node.draining and name not in aside}


def choose_partners(
    state_bytes: float,
    hosts: Sequence[str],
    nodes: Mapping[str, Node],
    aside: Collection[str],
    before: Partners,
    offload_bytes: int = 0,
    most: int = MOST_PARTNERS,
) -> Partners:
    """Choose up to `most` partners for each host, among the nodes that are staying and have the memory for it.

    Partners from `before` stay. Every host gets its first partner before any gets a second. A node in another zone is
    preferred, then one in another rack, then one that has ranks, then one of the host's circle, and then the one with
    the fewest copies so far.
    """
    staying = staying_nodes(nodes, aside)
    groups = Counter(hosts)
    partners = {host: tuple(filter(staying.__contains__, before.get(host, ()))) for host in sorted(groups)}
    if any(len(chosen) < min(most, len(staying) - (host in staying)) for host, chosen in partners.items()):
        room = _room_for_snapshots(state_bytes, hosts, nodes, offload_bytes)
        affordable = int(statistics.median_low(room[host] / count for host, count in groups.items()))
        circles = _circles([*groups], nodes, 1 + max(min(most, affordable), 1))
        copies = Counter[str]()
        for host, name in ((host, name) for host, chosen in partners.items() for name in chosen):
            copies[name] += groups[host]
        staying = {name for name in staying if room[name] - copies[name] >= 1}
        for host in (host for count in range(most) for host in partners if len(partners[host]) == count):
            holders = [nodes[name] for name in (host, *partners[host])]
            free = (name for name in staying - {host, *partners[host]} if room[name] - copies[name] >= groups[host])
            preference = {
                name: (_nearness(nodes[name], holders), name not in groups, circles.get(name) != circles[host])
                for name in free
            }
            if best := min(preference, key=lambda it: (preference[it], copies[it], it < host, it), default=None):
                partners[host] += (best,)
                copies[best] += groups[host]
    return {host: chosen for host, chosen in partners.items() if chosen}


def _circles(hosts: Sequence[str], nodes: Mapping[str, Node], size: int) -> dict[str, int]:
    """Divide the hosts into circles of at least `size` that copy each other's snapshots, and return each one's number.

    A snapshot is lost once all holders of any one part are. With two partners each, 30 nodes in a ring have 30 such
    sets of holders, and in circles they have 10. Nodes of one zone or rack go to different circles.
    """
    in_order = sorted(hosts, key=lambda name: (nodes[name].zone or "", nodes[name].rack or "", name))
    count = max(len(hosts) // size, 1)
    return {name: index % count for index, name in enumerate(in_order)}


def _nearness(node: Node, holders: Sequence[Node]) -> tuple[int, int]:
    """Count the holders that may fail with this node: those in its zone, and those in its rack.

    Nodes that have no label for one of these count as sharing it with every node.
    """
    in_its_zone = in_its_rack = 0
    for holder in holders:
        if not (node.zone and holder.zone and node.zone != holder.zone):
            in_its_zone += 1
            in_its_rack += not (node.rack and holder.rack and node.rack != holder.rack)
    return in_its_zone, in_its_rack
