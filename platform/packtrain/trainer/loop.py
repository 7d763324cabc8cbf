"""A rank's loop: an iteration, and then its validation, its checks and its saving."""

from __future__ import annotations

import functools
from collections.abc import Callable

from packtrain.metrics.records import RankRecord
from packtrain.node.host import keep_freed_memory
from packtrain.node.link import Diverged
from packtrain.node.messages import Ready
from packtrain.trainer.exact.checks import check_replicas, with_digest
from packtrain.trainer.profiling import traced
from packtrain.trainer.saving.policy import SavingPolicy, Votes
from packtrain.trainer.saving.rank_state import views_to_save
from packtrain.trainer.saving.saver import Saver
from packtrain.trainer.step.feed import Feed, Work
from packtrain.trainer.step.progress import has_diverged
from packtrain.trainer.step.rank import Rank
from packtrain_models.batch import TokenBatch


def run_loop(rank: Rank, feed: Feed) -> None:
    """Trains on the recipe's sources until the last iteration, or until the ranks are asked to finish."""
    batches = feed.training(rank.progress.iteration)
    loop = Loop(rank, feed)
    while loop.goes_on:
        loop.iterate(batches.__next__, functools.partial(feed.for_checking, rank.progress.iteration + 1))
    loop.end()


class Loop:
    """Making one tells the supervisor that the rank is ready."""

    def __init__(self, rank: Rank, feed: Feed) -> None:
        self._rank = rank
        self._feed = feed
        self.views = views_to_save(rank.engine)
        self.saver = Saver(rank.launch, rank.mesh, self.views, rank.link)
        self._saving = SavingPolicy(rank.link, rank.launch, self.saver)
        self._phase_starts = {phase.start for phase in rank.launch.data.phases}
        self._votes = Votes()
        self._batch_to_check: Callable[[], TokenBatch] | None = None
        _begin(rank)
        self._saving.at_start(rank.progress)

    @property
    def goes_on(self) -> bool:
        return self._rank.progress.iteration < self._rank.launch.last_iteration and not self._votes.to_finish

    def iterate(self, next_work: Callable[[], Work], batch_to_check: Callable[[], TokenBatch]) -> None:
        rank = self._rank
        launch = rank.launch
        link = rank.link
        iteration = rank.progress.iteration + 1
        with traced(launch.recipe, iteration, rank.mesh.rank, link):
            work = next_work()
            record, summed_votes = rank.iterate(work, self._saving.vote)
        self._votes = votes = Votes(*summed_votes)
        self.saver.saw_iteration(record.phase_ms["communication"] / 1000)
        if _is_time_to_validate(rank):
            record = rank.validate(self._feed, record)
        if launch.recipe.train.exact:
            self._batch_to_check = batch_to_check
            state_is_kept = self._saving.wants_checkpoint(rank.progress, votes) or bool(votes.to_finish)
            check_replicas(rank, batch_to_check, state_is_kept)
            record = with_digest(rank, self.views, record)
        # The watchdog cannot know how long a new phase's iterations take.
        link.phase = "first iteration" if iteration + 1 in self._phase_starts or not work.batches else "training"
        link.send(record)
        _end_if_diverged(rank, record)
        self._saving.after_iteration(rank.progress, votes)
        rank.clock.mark("saving")

    def finish_between_iterations(self) -> None:
        """For ranks that are asked to finish while they wait, and so have no iteration to vote in."""
        rank = self._rank
        self._votes = Votes(*rank.clock.read(rank.mesh.sum_(rank.mesh.send_to_device(self._saving.vote()))))
        if self._batch_to_check and rank.progress.agreed < rank.progress.iteration:
            check_replicas(rank, self._batch_to_check, state_is_kept=True)
        self._saving.between_iterations(rank.progress, self._votes)

    def end(self) -> None:
        self._rank.engine.updater.wait_for_weights()
        self._saving.at_end(self._rank.progress, self._votes)


def _begin(rank: Rank) -> None:
    rank.mesh.barrier()  # so that no rank's loading counts towards another's first iteration
    rank.clock.start(rank.engine.model)
    if rank.launch.device == "cpu":
        keep_freed_memory()
    rank.link.phase = "first iteration"
    rank.link.send(Ready())


def _is_time_to_validate(rank: Rank) -> bool:
    launch = rank.launch
    iteration = rank.progress.iteration
    is_due = iteration == launch.iterations or iteration % launch.recipe.train.validate_every == 0
    return is_due and bool(launch.data.phase(iteration).validation_samples or launch.questions)


def _end_if_diverged(rank: Rank, record: RankRecord) -> None:
    progress = rank.progress
    if has_diverged(progress, rank.launch.iterations, record.shared["loss_scale"]):
        skipped = progress.skipped_in_a_row
        raise Diverged(
            f"the run has diverged: {skipped} iterations in a row were skipped", progress.iteration - skipped
        )
