"""From a step or a request to each replica's task, and from the ranks' answers back to one result."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from packtrain.data.steps.rows import StepRows
from packtrain.driver.requests import ScoreRequest
from packtrain.errors import InputError
from packtrain.layout.dealing import row_cost
from packtrain.layout.step_dealing import deal_step
from packtrain.node.calls import RankAnswer, ScoreRows, TrainOn
from packtrain.node.launch import LayoutPlan

Shares = list[list[list[int]]]  # for each replica its micro-batches, each with the numbers of its samples


def _deal_to_replicas(rows: StepRows, plan: LayoutPlan, iteration: int, one_at_a_time: bool = False) -> Shares:
    """Pack the samples into micro-batches and deal those. With `one_at_a_time`, each sample is a micro-batch."""
    trained = np.add.reduceat(rows.is_trained, rows.starts, dtype=np.int64).reshape(-1, rows.sides).sum(1).tolist()
    documents = rows.lengths.reshape(-1, rows.sides).tolist()
    costs = [row_cost(plan.run.config, lengths, count) for lengths, count in zip(documents, trained, strict=True)]
    room = 1 if one_at_a_time else plan.micro_size(iteration) * plan.run.data.phase(iteration).seq_len
    sizes = [1] * len(costs) if one_at_a_time else rows.sample_lengths.tolist()
    exact = plan.run.recipe.train.exact
    return deal_step(sizes, costs, room, plan.layout, exact, plan.in_lockstep, plan.replica_speeds)


def training_tasks(rows: StepRows, plan: LayoutPlan, iteration: int) -> list[TrainOn]:
    _refuse_what_does_not_fit(rows, plan, iteration)
    shares = [[rows.take(samples) for samples in share] for share in _deal_to_replicas(rows, plan, iteration)]
    largest = max(len(batch.tokens) for share in shares for batch in share)
    to_check = shares[0][0] if plan.run.recipe.train.exact else None
    return [TrainOn(share, rows.count, largest, to_check, rows.settings) for share in shares]


def _refuse_what_does_not_fit(rows: StepRows, plan: LayoutPlan, iteration: int) -> None:
    """Refuse a stored step that this recipe cannot train, since a replay's recipe may differ from the original's."""
    objective = plan.run.objective
    problem = rows.problem(plan.run.data.phase(iteration).seq_len, plan.run.config.vocab_size)
    needed = objective.step_fields
    if rows.pairs != objective.pairs:
        problem = f"its rows are {'' if rows.pairs else 'no '}preference pairs; use an objective for such rows"
    elif lacking := [name for name in needed if name not in rows.numbers]:
        problem = f"it was stored without {lacking[0]}, which this objective reads; use the objective that it had"
    elif rows.numbers and not needed:
        problem = f"it has {', '.join(rows.numbers)}, which this objective would pass over; use one that reads them"
    if problem:
        raise InputError(f"step {iteration}: {problem}")


class ScoringCall:
    """Deals the rows of a request for scores as if they were the step of `iteration`, and joins the answers.

    An exact run scores each row by itself, since a matrix product's bits depend on which other rows it has.
    """

    def __init__(self, asked: ScoreRequest, plan: LayoutPlan, iteration: int) -> None:
        self._asked = asked
        self._layout = plan.layout
        self._shares = _deal_to_replicas(asked.rows, plan, iteration, one_at_a_time=plan.run.recipe.train.exact)

    def tasks(self) -> list[ScoreRows]:
        asked = self._asked
        return [ScoreRows(list(map(asked.rows.take, each)), asked.temperature, asked.initial) for each in self._shares]

    def result(self, answers: Sequence[RankAnswer]) -> np.ndarray:
        rows = self._asked.rows
        is_trained = rows.is_trained
        scores = np.zeros(len(rows.tokens), np.float32)
        for answer in answers:
            if answer.value is not None:
                share = self._shares[self._layout.place_of(answer.rank)["data"].rank]
                places = rows.places_of([sample for samples in share for sample in samples])
                scores[places[is_trained[places]]] = answer.value
        return scores
