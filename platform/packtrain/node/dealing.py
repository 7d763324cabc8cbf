"""Dealing the rows of a step to the replicas of a plan, for the driver and the ranks alike."""

from __future__ import annotations

import numpy as np

from packtrain.data.steps.rows import StepRows
from packtrain.layout.dealing import row_cost
from packtrain.layout.prefix_groups import PrefixGroups
from packtrain.layout.step_dealing import deal_step
from packtrain.node.calls import Mismatched
from packtrain.node.launch import LayoutPlan
from packtrain_models.config import common_prefix_limit

Shares = list[list[list[int]]]  # for each replica its micro-batches, each with the numbers of its samples


def shared_tokens(rows: StepRows, prefix_limit: int | None) -> int:
    return sum(rows.sorted(prefix_limit).shared)


def deal_to_replicas(rows: StepRows, plan: LayoutPlan, iteration: int, one_at_a_time: bool = False) -> Shares:
    """Pack the samples into micro-batches and deal those. With `one_at_a_time`, each sample is a micro-batch.

    A micro-batch is filled by the tokens that it computes, so a prefix that its samples share counts once.
    """
    config = plan.run.config
    limit = common_prefix_limit(plan.configs)
    trained = np.add.reduceat(rows.is_trained, rows.starts, dtype=np.int64).reshape(-1, rows.sides).sum(1).tolist()
    documents = rows.lengths.reshape(-1, rows.sides).tolist()
    within = [shared_tokens(rows.take([n]), limit) if rows.pairs else 0 for n in range(len(documents))]
    by_sample = zip(documents, trained, within, strict=True)
    costs = [row_cost(config, lengths, count, [shared]) for lengths, count, shared in by_sample]
    how = plan.layout, plan.run.recipe.train.exact, plan.in_lockstep, plan.replica_speeds
    if one_at_a_time:
        return deal_step([1] * len(costs), costs, 1, *how)
    sizes = (rows.sample_lengths - within).tolist()
    groups = PrefixGroups(rows.first_sides.sorted(limit), sizes, costs, lambda shared: row_cost(config, [shared], 0))
    return groups.deal(plan.room(iteration), *how)


def micro_batches_of(rows: StepRows, plan: LayoutPlan, iteration: int) -> list[list[StepRows]]:
    """Return each replica's micro-batches."""
    return [list(map(rows.take, share)) for share in deal_to_replicas(rows, plan, iteration)]


def mismatched_answers(rows: StepRows, plan: LayoutPlan, iteration: int) -> list[Mismatched[StepRows]] | None:
    """Return each replica's share of a global batch's mismatched answers, or None if there are none to score."""
    if not plan.run.objective.estimates_kl or not (other := rows.mismatched(plan.run.data.phase(iteration).seq_len)):
        return None
    return [Mismatched(share, len(other.lengths)) for share in micro_batches_of(other, plan, iteration)]
