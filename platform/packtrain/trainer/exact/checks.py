"""When an exact run cross-checks its replicas and digests its state."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from packtrain.layout.ranks import accumulation
from packtrain.metrics.records import RankRecord
from packtrain.trainer.exact.cross_check import check_interval, cross_check, state_digest
from packtrain.trainer.saving.rank_state import StateView
from packtrain.trainer.step.rank import Rank
from packtrain_models.batch import TokenBatch


def check_replicas(rank: Rank, batch_to_check: Callable[[], TokenBatch], is_required: bool) -> None:
    """Cross-check the replicas after an iteration, if that is required or due.

    It is required after new ranks' first iteration, and before a state is kept or handed on.
    """
    plan = rank.plan
    iteration = rank.progress.iteration
    if plan.layout.expert_data == 1 or not plan.run.recipe.train.cross_check_budget:
        rank.progress = replace(rank.progress, agreed=iteration)
    elif is_required or _is_time_to_check(rank):
        scale = rank.scales(iteration).total
        cross_check(rank.engine, rank.stage, batch_to_check(), scale, rank.spec.node, rank.progress.agreed)
        rank.progress = replace(rank.progress, agreed=iteration)


def with_digest(rank: Rank, views: Sequence[StateView], record: RankRecord) -> RankRecord:
    """Add the state's digest to the record every `digest_every` iterations, and at the last."""
    iteration = rank.progress.iteration
    if iteration % rank.run.recipe.train.digest_every == 0 or iteration == rank.run.iterations:
        record = replace(record, shared=record.shared | {"digest": state_digest(views, rank.mesh)})
    rank.clock.mark("compute")
    return record


def _is_time_to_check(rank: Rank) -> bool:
    plan = rank.plan
    iteration = rank.progress.iteration
    micro_batches = accumulation(
        plan.run.data.phase(iteration).global_size, plan.layout.data, plan.micro_size(iteration)
    )
    interval = check_interval(plan.run.recipe.train.cross_check_budget, micro_batches, plan.layout.pipeline)
    return iteration - rank.progress.agreed >= interval
