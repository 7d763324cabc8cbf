"""A rank's loop: an iteration, and then its validation, its checks and its saving."""

from __future__ import annotations

from packtrain.metrics.records import RankRecord
from packtrain.node.host import keep_freed_memory
from packtrain.node.link import Diverged
from packtrain.node.messages import Ready
from packtrain.trainer.exact.checks import cross_check_and_digest
from packtrain.trainer.profiling import traced
from packtrain.trainer.saving.policy import SavingPolicy, Votes
from packtrain.trainer.saving.rank_state import views_to_save
from packtrain.trainer.saving.saver import Saver
from packtrain.trainer.step.feed import Feed
from packtrain.trainer.step.progress import has_diverged
from packtrain.trainer.step.rank import Rank


def run_loop(rank: Rank, feed: Feed) -> None:
    """Trains until the last iteration, or until the ranks are asked to finish."""
    launch = rank.launch
    link = rank.link
    views = views_to_save(rank.engine)
    saver = Saver(launch, rank.mesh, views, link)
    saving = SavingPolicy(link, launch, saver)
    batches = feed.training(rank.progress.iteration)
    phase_starts = {phase.start for phase in launch.data.phases}
    _begin(rank)
    saving.at_start(rank.progress)
    votes = Votes()
    while rank.progress.iteration < launch.last_iteration and not votes.to_finish:
        iteration = rank.progress.iteration + 1
        with traced(launch.recipe, iteration, rank.mesh.rank, link):
            work = next(batches)
            record, summed_votes = rank.iterate(work, saving.vote)
        votes = Votes(*summed_votes)
        saver.saw_iteration(record.phase_ms["communication"] / 1000)
        if _is_time_to_validate(rank):
            record = rank.validate(feed, record)
        if launch.recipe.train.exact:
            state_is_kept = saving.wants_checkpoint(rank.progress, votes) or bool(votes.to_finish)
            record = cross_check_and_digest(rank, feed, views, record, state_is_kept)
        # The watchdog cannot know how long a new phase's iterations take.
        link.phase = "first iteration" if iteration + 1 in phase_starts or not work.batches else "training"
        link.send(record)
        _end_if_diverged(rank, record)
        saving.after_iteration(rank.progress, votes)
        rank.clock.mark("saving")
    rank.engine.updater.wait_for_weights()
    saving.at_end(rank.progress, votes)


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
