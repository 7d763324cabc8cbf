"""The training loop of a rank: an iteration, and then its validation, its checks and its saving."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, Protocol

from packtrain.data.steps.settings import StepSettings
from packtrain.metrics.records import RankRecord
from packtrain.node.host import keep_freed_memory
from packtrain.node.launch import Generation
from packtrain.node.link import Diverged
from packtrain.node.messages import Ready
from packtrain.trainer.exact.checks import check_replicas, with_digest
from packtrain.trainer.profiling import traced
from packtrain.trainer.saving.policy import SavingPolicy, Votes
from packtrain.trainer.saving.rank_state import views_to_save
from packtrain.trainer.saving.saver import Saver
from packtrain.trainer.scoring.initial_model import InitialModel
from packtrain.trainer.scoring.kl_estimate import with_estimated_kl
from packtrain.trainer.step.feed import Feed, Work
from packtrain.trainer.step.pace import PaceMeter
from packtrain.trainer.step.progress import has_diverged
from packtrain.trainer.step.rank import Rank
from packtrain_models.batch import TokenBatch


class PendingStep(NamedTuple):
    """Gives access to the step that is to be trained next."""

    load: Callable[[], Work]  # returns this replica's micro-batches
    batch_to_check: Callable[[], TokenBatch]  # returns one that is the same on all replicas, for exact mode's check
    settings: StepSettings = StepSettings()


class StepReader(Protocol):
    """A rank reads the run's step source through this interface."""

    def next_step(self) -> PendingStep | None:
        """Wait for the next step. Return None if the ranks are asked to finish instead."""


class CorpusSteps:
    """Reads each step from the token cache, one iteration ahead of its use."""

    def __init__(self, rank: Rank, feed: Feed) -> None:
        self._rank = rank
        self._feed = feed
        self._steps = feed.training(rank.progress.iteration)

    def next_step(self) -> PendingStep:
        iteration = self._rank.progress.iteration + 1
        return PendingStep(self._steps.__next__, functools.partial(self._feed.for_checking, iteration))


class TrainingLoop:
    """Trains a rank, whose state has been loaded, on the steps of any source."""

    def __init__(self, rank: Rank, generation: Generation) -> None:
        self._rank = rank
        self._first_iteration = generation.first_iteration
        self._pace = pace = PaceMeter(rank.plan, rank.mesh.rank)
        self.feed = Feed(rank.plan, rank.spec, rank.mesh, lambda: pace.speeds)
        self.views = views_to_save(rank.engine)
        self.saver = Saver(rank.run, generation, rank.mesh, self.views, rank.link)
        self.initial_model = InitialModel(rank, self.saver)
        self._with_kl = functools.partial(with_estimated_kl, rank, self.initial_model)
        self._saving = SavingPolicy(rank.link, rank.run, generation, self.saver)
        self._phase_starts = {phase.start for phase in rank.run.data.phases}
        self._votes = Votes()
        self._last_step: PendingStep | None = None

    def run(self, steps: StepReader) -> None:
        """Train until the last iteration, or until the ranks are asked to finish. Return once the state is saved."""
        rank = self._rank
        self._begin()
        while not rank.run.ends_at(rank.progress) and not self._votes.to_finish:
            if step := steps.next_step():
                self._iterate(step)
            else:
                self._finish_between_iterations()
        rank.engine.updater.wait_for_weights()
        self._saving.at_end(rank.progress, self._votes)

    def _begin(self) -> None:
        rank = self._rank
        rank.mesh.barrier()  # so that no rank's loading counts towards another's first iteration
        rank.clock.start(rank.engine.model)
        if rank.run.device == "cpu":
            keep_freed_memory()
        rank.link.activity = "first iteration"
        rank.link.send(Ready())
        self._saving.at_start(rank.progress)

    def _iterate(self, step: PendingStep) -> None:
        """Train one step, and then validate, check, report and save as is due."""
        rank = self._rank
        link = rank.link
        iteration = rank.progress.iteration + 1
        with traced(rank.run.recipe, iteration, rank.mesh.rank, link):
            work = self._with_kl(step.load())
            record, sums = rank.iterate(work, lambda: [*self._saving.vote(), *self._pace.terms()], step.settings.lr)
        record = replace(record, shared=record.shared | step.settings.fields)
        self._votes = votes = Votes(*sums[: len(Votes._fields)])
        record = self._pace.add(sums[len(votes) :], record)
        self.saver.saw_iteration(record.timer_ms["communication"] / 1000)
        if _is_time_to_validate(rank):
            record = rank.validate(map(self._with_kl, self.feed.validation(iteration)), record)
        if rank.run.recipe.train.exact:
            self._last_step = step
            state_is_kept = self._saving.wants_checkpoint(rank.progress, votes) or bool(votes.to_finish)
            check_replicas(rank, step.batch_to_check, is_required=state_is_kept or iteration == self._first_iteration)
            record = with_digest(rank, self.views, record)
        # The watchdog cannot know how long a new phase's iterations take.
        link.activity = "first iteration" if iteration + 1 in self._phase_starts or not work.batches else "training"
        link.send(record)
        _raise_if_diverged(rank, record)
        self._saving.after_iteration(rank.progress, votes)
        rank.clock.mark("saving")

    def _finish_between_iterations(self) -> None:
        """Vote and save, for ranks that were asked to finish while they waited and so have no iteration to vote in."""
        self._votes = self._vote_between_iterations()
        self._saving.between_iterations(self._rank.progress, self._votes)

    def save_now(self) -> None:
        """Write a checkpoint of the last iteration, unless there is one, and wait for this rank's shard of it."""
        self._vote_between_iterations()
        if self.saver.last_checkpoint < self._rank.progress.iteration:
            self.saver.save(self._rank.progress, checkpoint=True)
        self.saver.finish(must_be_written=True)

    def _vote_between_iterations(self) -> Votes:
        """Sum the votes, which also waits for every rank's last snapshot. An exact run then checks its replicas."""
        rank = self._rank
        votes = Votes(*rank.clock.read(rank.mesh.sum_(rank.mesh.send_to_device(self._saving.vote()))))
        if self._last_step and rank.progress.agreed < rank.progress.iteration:
            check_replicas(rank, self._last_step.batch_to_check, is_required=True)
        return votes


def _is_time_to_validate(rank: Rank) -> bool:
    run = rank.run
    iteration = rank.progress.iteration
    every = run.recipe.train.validate_every
    is_due = iteration == run.iterations or run.cadence.is_passed(every, iteration - 1, iteration)
    return is_due and bool(run.data.phase(iteration).validation_samples or run.questions)


def _raise_if_diverged(rank: Rank, record: RankRecord) -> None:
    progress = rank.progress
    if has_diverged(progress, rank.run.iterations, record.shared["loss_scale"]):
        skipped = progress.skipped_in_a_row
        raise Diverged(
            f"the run has diverged: {skipped} iterations in a row were skipped", progress.iteration - skipped
        )
