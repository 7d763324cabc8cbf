"""Which checkpoint a run goes on from, and committing a new one once all of its shards are written."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from packtrain.checkpoint.state import Progress, SavedState, Shard
from packtrain.checkpoint.store import Checkpoint, CheckpointStore
from packtrain.errors import InputError, RunError
from packtrain.node.messages import Saved
from packtrain.runs.events import EventLog
from packtrain_models.parameters import ParameterTable


class Committer:
    """Making one only reads the store."""

    def __init__(self, store: CheckpointStore, parameters: ParameterTable, keep: int) -> None:
        self._store, self._parameters, self._keep = store, parameters, keep
        self._damaged: dict[int, str] = {}  # found so, and not yet set aside
        self._shards: dict[Progress, dict[int, Shard]] = {}
        self.newest: Checkpoint | None = next(store.newest_first(self._damaged.__setitem__), None)
        if self._damaged and self.newest is None:
            raise InputError(self._nothing_left(*next(iter(self._damaged.items()))))

    @property
    def iteration(self) -> int:
        return self.newest.iteration if self.newest else 0

    @property
    def state(self) -> SavedState | None:
        return self.newest.state if self.newest else None

    def tidy(self, events: EventLog) -> None:
        """At a driver's start: deal with what the last one left damaged or half written."""
        self._set_damaged_aside(events)
        for iteration in self._store.remove_unfinished():
            text = f"warning: the checkpoint of iteration {iteration} is half written and is passed over"
            events.add("checkpoint_damaged", text, iteration=iteration, cause="half written")

    def forget_shards(self) -> None:
        """Those of earlier ranks, whose checkpoints will never be complete."""
        self._shards.clear()

    def add_shard(self, saved: Saved) -> None:
        if saved.progress.iteration > self.iteration:
            self._shards.setdefault(saved.progress, {})[saved.rank] = saved.shard

    def take_complete(self, world_size: int, recorded: int) -> list[tuple[Progress, list[Shard]]]:
        """The checkpoints that have every rank's shard, oldest first, up to the iteration that is `recorded`."""
        complete = [
            (progress, [shards[rank] for rank in sorted(shards)])
            for progress, shards in sorted(self._shards.items(), key=lambda item: item[0].iteration)
            if len(shards) == world_size and progress.iteration <= recorded
        ]
        for progress, _ in complete:
            del self._shards[progress]
        return [(progress, shards) for progress, shards in complete if progress.iteration > self.iteration]

    def commit(self, progress: Progress, shards: Sequence[Shard], about: dict[str, Any], events: EventLog) -> None:
        self.newest = self._store.commit(progress, shards, about, self._parameters, self._keep)
        path = self.newest.state.folder
        events.add("checkpoint", f"checkpoint: {path}", iteration=progress.iteration, path=path)

    def go_back(self, iteration: int, problem: str, events: EventLog) -> None:
        """To the checkpoint before a damaged one. The last is never set aside: that would start the run afresh."""
        self._damaged[iteration] = problem
        older = self._store.newest_first(self._damaged.__setitem__)
        checkpoint = next((each for each in older if each.iteration < iteration), None)
        if checkpoint is None:
            raise RunError(self._nothing_left(iteration, problem))
        self.newest = checkpoint
        self._set_damaged_aside(events)

    def _set_damaged_aside(self, events: EventLog) -> None:
        for iteration, problem in self._damaged.items():
            self._store.set_aside(iteration)
            text = f"warning: the checkpoint of iteration {iteration} is damaged ({problem}) and is passed over"
            events.add("checkpoint_damaged", text, iteration=iteration, cause=problem)
        self._damaged.clear()

    def _nothing_left(self, iteration: int, problem: str) -> str:
        return (
            f"{self._store.folder(iteration)} is damaged ({problem}) and no older checkpoint is whole; "
            "restore it from a copy, or change run.dir to start again"
        )
