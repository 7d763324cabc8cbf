"""Finding the newest complete snapshot among those that the nodes hold."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from packtrain.checkpoint.snapshot import Snapshot
from packtrain.checkpoint.state import SavedState


@dataclass(frozen=True)
class CompleteSnapshot:
    parts: list[tuple[Snapshot, list[str]]]  # each rank's, with the nodes that hold it

    @property
    def iteration(self) -> int:
        return self.parts[0][0].progress.iteration

    @property
    def generation(self) -> int:
        return self.parts[0][0].generation

    @property
    def state(self) -> SavedState:
        shards = tuple(replace(snapshot.shard, location=snapshot.key) for snapshot, _ in self.parts)
        return SavedState(self.parts[0][0].progress, shards, folder=None)

    def holders(self, draining: Collection[str]) -> dict[str, str]:
        """Return the node to read each part from, by the part's key.

        A node that is not draining is preferred, and the parts are spread so that all nodes' links share the work.
        """
        holders = {}
        load = Counter[str]()
        for snapshot, nodes in sorted(self.parts, key=lambda part: len(part[1])):
            holder = holders[snapshot.key] = min(nodes, key=lambda node: (node in draining, load[node]))
            load[holder] += 1
        return holders


def newest_complete(held: Mapping[str, Sequence[Snapshot]], latest: int) -> CompleteSnapshot | None:
    """Return the newest snapshot up to iteration `latest` of which every rank's part is on some node, or None."""
    sets: dict[tuple[int, int], dict[int, tuple[Snapshot, list[str]]]] = {}
    for node, snapshots in held.items():
        for each in snapshots:
            ranks = sets.setdefault((each.progress.iteration, each.generation), {})
            chosen, holders = ranks.setdefault(each.rank, (each, []))
            if each.key == chosen.key:  # ranks that finish while they wait have the same state in both slots
                holders.append(node)
    for (iteration, _), ranks in sorted(sets.items(), reverse=True):
        if iteration <= latest and len(ranks) == next(iter(ranks.values()))[0].world_size:
            return CompleteSnapshot([ranks[rank] for rank in sorted(ranks)])
    return None
