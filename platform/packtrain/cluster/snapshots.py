"""Finding the newest complete snapshot among the keepers."""

from __future__ import annotations

import contextlib
from collections.abc import Collection
from dataclasses import dataclass, replace

import ray
from ray.exceptions import RayError

from packtrain.checkpoint.snapshot import Snapshot, newest_complete
from packtrain.checkpoint.state import SavedState, Shard
from packtrain.checkpoint.store import CheckpointStore
from packtrain.cluster.fleet import Fleet

_ROLL_CALL_SECONDS = 5.0


@dataclass(frozen=True)
class FoundSnapshot:
    parts: list[tuple[Snapshot, list[str]]]  # each rank's, with the nodes that hold it
    paths: dict[str, dict[str, str]]  # by node and key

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

    def holders(self, leaving: Collection[str]) -> dict[str, str]:
        return {snapshot.key: min(nodes, key=lambda node: node in leaving) for snapshot, nodes in self.parts}

    def persist(self, fleet: Fleet, store: CheckpointStore, attempt: str) -> list[Shard]:
        """Have the keepers write it as a checkpoint's shards."""
        holders, calls = self.holders(fleet.draining), []
        for snapshot, _ in self.parts:
            file = store.shard_file(self.iteration, snapshot.rank, attempt)
            calls.append(fleet.members[holders[snapshot.key]].keeper.persist.remote(snapshot, file))
        return ray.get(calls)


def roll_call(fleet: Fleet, latest: int) -> FoundSnapshot | None:
    """Only while no rank runs. A keeper that does not answer is given up."""
    calls = {node: each.keeper.inventory.remote() for node, each in fleet.members.items() if each.heard is not None}
    answered = ray.wait(list(calls.values()), num_returns=len(calls), timeout=_ROLL_CALL_SECONDS)[0] if calls else []
    held: dict[str, list[tuple[Snapshot, str]]] = {}
    for node, call in calls.items():
        with contextlib.suppress(RayError):
            if call in answered:
                held[node] = ray.get(call)
        if node not in held:
            fleet.members[node].gone.set()
    parts = newest_complete({node: [snapshot for snapshot, _ in each] for node, each in held.items()}, latest)
    if not parts:
        return None
    wanted = {(snapshot.key, snapshot.progress) for snapshot, _ in parts}
    paths = {node: {s.key: path for s, path in each if (s.key, s.progress) in wanted} for node, each in held.items()}
    return FoundSnapshot(parts, paths)
