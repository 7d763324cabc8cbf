"""When the ranks take a snapshot or a checkpoint. All decide alike, from votes that travel with the loss."""

from __future__ import annotations

from typing import NamedTuple

from packtrain.checkpoint.state import Progress
from packtrain.node.launch import Generation, RunSpec
from packtrain.node.link import Link
from packtrain.recipe.cadence import Cadence
from packtrain.recipe.running import Checkpoint
from packtrain.trainer.saving.saver import Saver


class Votes(NamedTuple):
    """Holds one rank's votes, each 0 or 1, or their sums over all ranks."""

    to_finish: float = 0
    for_checkpoint: float = 0  # to write a checkpoint before finishing
    to_skip_snapshot: float = 0
    owing_a_checkpoint: float = 0  # the rank has given up a write, or the driver finds the last one too old


def is_due(progress: Progress, last_checkpoint: int, policy: Checkpoint, cadence: Cadence) -> bool:
    """Return whether a checkpoint is due.

    A multiple of the period that was passed counts too, since a fault may have cut its save short.
    """
    periods = policy.every, policy.keep_every
    passed = any(cadence.is_passed(period, last_checkpoint, progress.iteration) for period in periods)
    is_among_the_best = progress.ranking(progress.best_by) in progress.best_losses[: policy.best_kept]
    return passed or (is_among_the_best and progress.iteration > last_checkpoint)


class SavingPolicy:
    """Decides at each point of the training loop whether to save, and tells the `Saver`."""

    def __init__(self, link: Link, run: RunSpec, generation: Generation, saver: Saver) -> None:
        self._link = link
        self._run = run
        self._generation = generation
        self._saver = saver

    def vote(self) -> Votes:
        """Return this rank's votes.

        This precedes the optimiser's step, so it also waits for the last snapshot's copy.
        """
        self._saver.wait_for_copy()
        finish = self._link.finish
        writer = self._saver.writer
        is_too_old = 0 < self._link.checkpoint_after >= self._saver.last_checkpoint and writer.is_free
        return Votes(
            to_finish=finish is not None,
            for_checkpoint=finish is not None and finish.checkpoint,
            to_skip_snapshot=not self._saver.wants_snapshot(),
            owing_a_checkpoint=writer.owes_a_checkpoint or is_too_old,
        )

    def at_start(self, progress: Progress) -> None:
        """Take a snapshot of the state just restored, since a fault may have taken some of its copies.

        It becomes a checkpoint if it is a branch's first state, or one to be kept whose save a fault cut short.
        """
        kept_ones = self._run.recipe.checkpoint.model_copy(update={"every": 0})
        takes_snapshots = self._generation.snapshots and kept_ones.snapshot_budget
        if self._generation.inherits or is_due(progress, self._saver.last_checkpoint, kept_ones, self._run.cadence):
            self._saver.save(progress, checkpoint=True)
        elif takes_snapshots and progress.iteration:
            self._saver.save(progress, checkpoint=False)

    def wants_checkpoint(self, progress: Progress, votes: Votes) -> bool:
        """Return whether this iteration's state is to be written as a checkpoint."""
        if self._run.ends_at(progress) or votes.owing_a_checkpoint or votes.for_checkpoint:
            return True
        return is_due(progress, self._saver.last_checkpoint, self._run.recipe.checkpoint, self._run.cadence)

    def after_iteration(self, progress: Progress, votes: Votes) -> None:
        """Take the snapshot or the checkpoint that the schedule and the votes call for, if any."""
        checkpoint = self.wants_checkpoint(progress, votes)
        if checkpoint or votes.to_finish or not votes.to_skip_snapshot:
            self._saver.save(progress, checkpoint or not self._generation.snapshots)

    def between_iterations(self, progress: Progress, votes: Votes) -> None:
        """Save for ranks that finish between iterations, unless the last iteration's state has been saved already."""
        needs_one = bool(votes.for_checkpoint) or not self._generation.snapshots
        checkpoint = bool(votes.owing_a_checkpoint) or (needs_one and self._saver.last_checkpoint < progress.iteration)
        if checkpoint or (self._generation.snapshots and self._saver.last_snapshot < progress.iteration):
            self._saver.save(progress, checkpoint)

    def at_end(self, progress: Progress, last_votes: Votes) -> None:
        """Write the final checkpoint if it is missing, and wait for the saves that are under way."""
        is_complete = self._run.ends_at(progress)
        if is_complete and self._saver.last_checkpoint < progress.iteration:
            self._saver.save(progress, checkpoint=True)
        hands_on_a_checkpoint = last_votes.to_finish and (last_votes.for_checkpoint or not self._generation.snapshots)
        self._saver.finish(must_be_written=is_complete or bool(hands_on_a_checkpoint))
