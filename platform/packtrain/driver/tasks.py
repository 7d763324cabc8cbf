"""From a step or a request to each replica's task, and from the ranks' answers back to one result."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from packtrain.data.documents.marks import UNTRAINED
from packtrain.data.steps.rows import StepRows
from packtrain.driver.requests import ScoreRequest
from packtrain.errors import InputError
from packtrain.node.calls import RankAnswer, ScoreRows, TrainOn
from packtrain.node.dealing import deal_to_replicas, micro_batches_of, mismatched_answers, shared_tokens
from packtrain.node.launch import LayoutPlan
from packtrain_models.config import common_prefix_limit
from packtrain_models.forest import Forest


def training_tasks(rows: StepRows, plan: LayoutPlan, iteration: int) -> list[TrainOn]:
    _refuse_what_does_not_fit(rows, plan, iteration)
    shares = micro_batches_of(rows, plan, iteration)
    limit = common_prefix_limit(plan.configs)
    largest = max(len(batch.tokens) - shared_tokens(batch, limit) for share in shares for batch in share)
    to_check = shares[0][0] if plan.run.recipe.train.exact else None
    by_replica = itertools.zip_longest(shares, mismatched_answers(rows, plan, iteration) or ())
    return [TrainOn(share, rows.count, largest, to_check, rows.settings, other) for share, other in by_replica]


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

    A token that several rows share is scored in only one of them. An exact run instead scores each row by itself, since
    a matrix product's bits depend on which other rows it has.
    """

    def __init__(self, asked: ScoreRequest, plan: LayoutPlan, iteration: int) -> None:
        exact = plan.run.recipe.train.exact
        rows = asked.rows
        self._asked = asked
        self._layout = plan.layout
        self._wanted = np.flatnonzero(rows.is_trained)
        limit = None if exact else common_prefix_limit(plan.configs)
        places = Forest.of(rows.sorted(limit), rows.lengths.tolist()).places
        _, first, copy_of = np.unique(places[self._wanted], return_index=True, return_inverse=True)
        self._scored_at = self._wanted[first][copy_of]  # for each wanted token, the one that is scored in its place
        tokens = rows.tokens | UNTRAINED
        tokens[self._scored_at] &= ~UNTRAINED
        self._rows = replace(rows, tokens=tokens)
        self._shares = deal_to_replicas(self._rows, plan, iteration, one_at_a_time=exact)

    def tasks(self) -> list[ScoreRows]:
        asked = self._asked
        return [ScoreRows(list(map(self._rows.take, each)), asked.temperature, asked.initial) for each in self._shares]

    def result(self, answers: Sequence[RankAnswer]) -> np.ndarray:
        rows = self._rows
        is_trained = rows.is_trained
        scores = np.zeros(len(rows.tokens), np.float32)
        for answer in answers:
            if answer.value is not None:
                share = self._shares[self._layout.place_of(answer.rank)["data"].rank]
                places = rows.places_of([sample for samples in share for sample in samples])
                scores[places[is_trained[places]]] = answer.value
        scores[self._wanted] = scores[self._scored_at]
        return scores
