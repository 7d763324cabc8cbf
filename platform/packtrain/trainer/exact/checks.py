"""When an exact run cross-checks its replicas and digests its state."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from packtrain.layout.ranks import accumulation
from packtrain.metrics.records import RankRecord
from packtrain.trainer.exact.cross_check import check_interval, cross_check, state_digest
from packtrain.trainer.saving.rank_state import View
from packtrain.trainer.step.rank import Rank
from packtrain_models.batch import TokenBatch


def check_replicas(rank: Rank, batch_to_check: Callable[[], TokenBatch], state_is_kept: bool) -> None:
    """After an iteration. Before a state is kept or handed on, the ranks that made it are always checked."""
    launch = rank.launch
    iteration = rank.progress.iteration
    if launch.layout.expert_data == 1 or not launch.recipe.train.cross_check_budget:
        rank.progress = replace(rank.progress, agreed=iteration)
    elif state_is_kept or _is_time_to_check(rank):
        scale = rank.scales(iteration).total
        cross_check(rank.engine, rank.stage, batch_to_check(), scale, rank.spec.node, rank.progress.agreed)
        rank.progress = replace(rank.progress, agreed=iteration)


def with_digest(rank: Rank, views: Sequence[View], record: RankRecord) -> RankRecord:
    """If one is due."""
    iteration = rank.progress.iteration
    if iteration % rank.launch.recipe.train.digest_every == 0 or iteration == rank.launch.iterations:
        record = replace(record, shared=record.shared | {"digest": state_digest(views, rank.mesh)})
    rank.clock.mark("compute")
    return record


def _is_time_to_check(rank: Rank) -> bool:
    launch = rank.launch
    iteration = rank.progress.iteration
    steps = accumulation(launch.data.phase(iteration).global_size, launch.layout.data, launch.micro_size(iteration))
    interval = check_interval(launch.recipe.train.cross_check_budget, steps, launch.layout.pipeline)
    return iteration == launch.first_iteration or iteration - rank.progress.agreed >= interval
