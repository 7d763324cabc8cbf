"""Which checkpoint a run goes on from, and committing a new one once all of its shards are written."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Sequence

from packtrain.checkpoint.about import About
from packtrain.checkpoint.retention import CheckpointScore, best_of, to_keep
from packtrain.checkpoint.state import Progress, SavedState, Shard
from packtrain.checkpoint.store import MANIFEST, StoredCheckpoint
from packtrain.errors import InputError, RunError
from packtrain.node.messages import Saved
from packtrain.recipe.cadence import Cadence
from packtrain.recipe.running import Checkpoint as Policy
from packtrain.runs.commits.keeping import kept_for_good, rankings
from packtrain.runs.folder import RunFolder
from packtrain.runs.records.events import EventLog
from packtrain.runs.records.journal import read_lines
from packtrain.runs.records.writer import Writer
from packtrain_models.parameters import ParameterTable

_MOST_INTERIM = 4  # of the newest checkpoints; pruning leaves no older interim one
_MOST_WAITING = 4  # checkpoints, for their manifests


class Committer:
    """Commits, prunes and sets aside a run's checkpoints, and knows the newest.

    Creating one only reads the folder. Changes to it are queued on `writer`, and `newest` follows when they are done.
    """

    events: EventLog  # from `open` on
    cadence = Cadence()  # the run's own, once its length is known

    def __init__(
        self, folder: RunFolder, parameters: ParameterTable, policy: Policy, writer: Writer, validates: bool = False
    ) -> None:
        self._folder = folder
        self._store = folder.checkpoints
        self._writer = writer
        self._parameters = parameters
        self._policy = policy
        self._damaged: dict[int, str] = {}  # found so, and not yet set aside
        self._shards: dict[Progress, dict[int, Shard]] = {}
        self._queued = self._finished = self._pruned_for = 0
        self.newest: StoredCheckpoint | None = next(self._store.newest_first(self._damaged.__setitem__), None)
        self.promised = self.iteration  # the newest, counting those that are queued
        if self._damaged and self.newest is None:
            raise InputError(self._nothing_left(*next(iter(self._damaged.items()))))
        self._unexplained = [iteration for iteration in self._store.unexplained() if iteration > self.iteration]
        with_rescued = [each for each in self._store.unexplained(with_rescued=True) if each > self.iteration]
        if with_rescued or self.newest is None:
            self._refuse_a_partial_copy(with_rescued)
        self._inherited: StoredCheckpoint | None = None
        self._rankings = rankings(self._store, policy.best_by) if validates or policy.best_by else {}
        self._committed = set(self._store.iterations())
        recent = itertools.islice(self._store.newest_first(lambda *_: None), _MOST_INTERIM)
        self._interim = {each.iteration for each in recent if each.about.get("is_interim")}
        self.asked_after = 0  # the clock has called for a checkpoint of any iteration after this one
        self.kept = kept_for_good(folder, self.newest, policy)

    def inherit(self, checkpoint: StoredCheckpoint) -> None:
        """Let a branch go on from its parent's checkpoint, until its ranks have written that state into the branch."""
        self.newest = self._inherited = checkpoint
        self.promised = checkpoint.iteration - 1

    @property
    def is_inherited(self) -> bool:
        return self.newest is not None and self.newest is self._inherited

    def _refuse_a_partial_copy(self, without_manifest: Collection[int]) -> None:
        """Refuse a folder that has lost checkpoints or their manifests, as after a partial copy.

        An earlier release marked no unfinished write, so for its folders only the run's events can tell.
        """
        events = [event for _, event in read_lines(self._folder.events)]
        committed = {event["iteration"] for event in events if event["event"] == "checkpoint"}
        ended_cleanly = (self._folder.read_summary() or {}).get("state") in ("finished", "stopped")
        rescued = {event["iteration"] for event in events if event["event"] == "rescued"}
        lost = [iteration for iteration in self._unexplained if iteration in committed or ended_cleanly or not events]
        lost += rescued.intersection(without_manifest)
        if lost:
            raise InputError(
                f"{self._store.folder(max(lost))} has weights but no {MANIFEST}, as after a partial copy. Nothing was "
                "changed; copy the manifest too, or move that folder away to go on without it"
            )
        if committed and self.newest is None:
            raise InputError(
                f"{self._folder.location} had a checkpoint of iteration {max(committed)} and now has none, as after a "
                "partial copy. Nothing was changed; restore its checkpoints folder, or change run.dir to start again"
            )

    @property
    def iteration(self) -> int:
        return self.newest.iteration if self.newest else 0

    @property
    def state(self) -> SavedState | None:
        return self.newest.state if self.newest else None

    @property
    def best(self) -> int | None:
        """The iteration that is best in validation, among the checkpoints that stay. Finding it does no I/O."""
        losses = dict(self._rankings)
        existing = sorted(set(self._committed))
        existing = [each for each in existing if each <= self.iteration]
        staying = self.kept | to_keep(existing, losses, self._policy, self._interim)
        return best_of({iteration: loss for iteration, loss in losses.items() if iteration in staying})

    @property
    def trusted(self) -> int:
        """The newest checkpoint that an iteration has been trained from, as far as this driver has seen."""
        return self._pruned_for

    @property
    def is_settled(self) -> bool:
        """Whether all queued changes are done, so that `newest` is not about to change."""
        return self._queued == self._finished

    def _change_newest(self, change: Callable[[], None]) -> None:
        def task() -> None:
            change()
            self._finished += 1

        self._queued += 1
        self._writer.submit(task)

    def open(self, events: EventLog) -> None:
        """Deal with the checkpoints that the last driver left damaged or half written. A driver starts with this."""
        self.events = events
        self._set_damaged_aside()
        for iteration in sorted({*self._store.remove_unfinished(), *self._unexplained}):
            text = f"warning: the checkpoint of iteration {iteration} is half written and is passed over"
            events.add("checkpoint_damaged", text, iteration=iteration, cause="half written")

    def forget_shards(self) -> None:
        """Drop the shards that earlier ranks reported, whose checkpoints will never be complete."""
        self._shards.clear()
        self.asked_after = 0

    def add_shard(self, saved: Saved) -> None:
        if saved.progress.iteration > self.promised:
            self._shards.setdefault(saved.progress, {})[saved.rank] = saved.shard

    def take_complete(self, world_size: int, recorded: int) -> tuple[Progress, list[Shard]] | None:
        """Take the oldest pending checkpoint that has every rank's shard, if its iteration is at most `recorded`."""
        for progress, shards in sorted(self._shards.items(), key=lambda item: item[0].iteration):
            if len(shards) == world_size and self.promised < progress.iteration <= recorded:
                self._shards = {key: value for key, value in self._shards.items() if key.iteration > progress.iteration}
                self.promised = progress.iteration
                return progress, [shards[rank] for rank in sorted(shards)]
        return None

    def commit(self, progress: Progress, shards: Callable[[], Sequence[Shard] | None], about: About) -> None:
        """Queue the writing of a checkpoint's manifest.

        `shards` runs on the writer's thread, and returns None if they could not be written after all.
        """

        def change() -> None:
            if self._queued - self._finished > _MOST_WAITING and progress.iteration < self.promised:
                return  # the storage cannot keep up, and a newer one is ready; pruning removes this one's shards
            if written := shards():
                is_interim = self._is_only_due_to_the_clock(progress.iteration)
                described: About = {**about, "is_interim": True} if is_interim else about
                self.newest = self._store.commit(progress, written, described, self._parameters)
                self._interim = self._interim - {progress.iteration} | ({progress.iteration} if is_interim else set())
                self._committed |= {progress.iteration}
                self._rankings.pop(progress.iteration, None)
                if (ranking := CheckpointScore.of(progress, self._policy.best_by)) is not None:
                    self._rankings[progress.iteration] = ranking
                self.promised = max(self.promised, progress.iteration)
                path = self.newest.state.folder
                self.events.add("checkpoint", f"checkpoint: {path}", iteration=progress.iteration, path=path)

        self._change_newest(change)

    def _is_only_due_to_the_clock(self, iteration: int) -> bool:
        passes_a_multiple = self.cadence.is_passed(self._policy.every, self.iteration, iteration)
        return self.iteration < self.asked_after < iteration and not passes_a_multiple

    def prune(self, last_update: int, spared: Callable[[], Collection[int]] = tuple) -> None:
        """Queue the removal of the older checkpoints that the run does not keep.

        They go only once an iteration has been trained from the newest, which shows it to be sound.
        """
        if self._pruned_for < (newest := self.iteration) < last_update:
            self._pruned_for = newest
            self._writer.submit(lambda: self._store.prune(newest, {newest, *self._to_keep(newest), *spared()}))

    def _to_keep(self, newest: int) -> set[int]:
        existing = [each for each in self._store.iterations() if each <= newest]
        return self.kept | to_keep(existing, self._rankings, self._policy, self._interim)

    def go_back(self, iteration: int, problem: str) -> None:
        """Set a damaged checkpoint aside, and go back to the one before it.

        The last one is never set aside, since that would start the run afresh.
        """

        def change() -> None:
            if self._inherited and self.is_inherited:
                raise RunError(
                    f"run.from: {self._inherited.state.folder} is damaged or was removed ({problem}); branch from "
                    "another checkpoint, and have a running parent keep it with checkpoint.keep_every"
                )
            self._damaged[iteration] = problem
            if not self._go_back_before(iteration):
                raise RunError(self._nothing_left(iteration, problem))

        self._change_newest(change)

    def return_to_last_good(self, last_update: int) -> str:
        """Go back to the last good checkpoint after a divergence, and return a sentence that names it.

        The same command then goes on from sound weights.
        """
        later = [iteration for iteration in self._store.iterations() if iteration >= last_update]
        self._damaged |= dict.fromkeys(later, "the run diverged from it")
        if self._go_back_before(last_update):
            return f"The last good checkpoint is {self._store.folder(self.iteration)}."
        return "No checkpoint is known to be good."

    def _go_back_before(self, iteration: int) -> bool:
        older = self._store.newest_first(self._damaged.__setitem__)
        if checkpoint := next((each for each in older if each.iteration < iteration), None):
            self.newest = checkpoint
            self.promised = checkpoint.iteration
            self._pruned_for = 0
            self._set_damaged_aside()
        return checkpoint is not None

    def _set_damaged_aside(self) -> None:
        for iteration, problem in list(self._damaged.items()):
            self._store.set_aside(iteration)
            self._committed -= {iteration}
            del self._damaged[iteration]
            text = f"warning: the checkpoint of iteration {iteration} is damaged ({problem}) and is passed over"
            self.events.add("checkpoint_damaged", text, iteration=iteration, cause=problem)

    def _nothing_left(self, iteration: int, problem: str) -> str:
        return (
            f"{self._store.folder(iteration)} is damaged ({problem}) and no older checkpoint is whole; "
            "restore it from a copy, or change run.dir to start again"
        )
