"""From a step or a request to each replica's task, and from the ranks' answers back to one result."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from packtrain.data.steps.rows import StepRows
from packtrain.driver.requests import Score
from packtrain.errors import InputError
from packtrain.layout.dealing import row_cost
from packtrain.layout.step_dealing import deal_step
from packtrain.node.calls import Answer, ScoreRows, TrainOn
from packtrain.node.messages import Launch
from packtrain.plugins.objectives import REFERENCE

Shares = list[list[list[int]]]  # for each replica its micro-batches, each with the numbers of its samples


def _dealt(rows: StepRows, launch: Launch, iteration: int) -> Shares:
    trained = np.add.reduceat(rows.is_trained, rows.starts, dtype=np.int64).reshape(-1, rows.sides).sum(1).tolist()
    documents = rows.lengths.reshape(-1, rows.sides).tolist()
    costs = [row_cost(launch.config, lengths, count) for lengths, count in zip(documents, trained, strict=True)]
    room = launch.micro_size(iteration) * launch.data.phase(iteration).seq_len
    in_lockstep = launch.recipe.parallel.zero > 1 or launch.layout.expert > 1
    return deal_step(rows.sample_lengths.tolist(), costs, room, launch.layout, launch.recipe.train.exact, in_lockstep)


def training_tasks(rows: StepRows, launch: Launch, iteration: int) -> list[TrainOn]:
    _refuse_what_does_not_fit(rows, launch, iteration)
    shares = [[rows.take(samples) for samples in share] for share in _dealt(rows, launch, iteration)]
    largest = max(len(batch.tokens) for share in shares for batch in share)
    to_check = shares[0][0] if launch.recipe.train.exact else None
    return [TrainOn(share, rows.count, largest, to_check) for share in shares]


def _refuse_what_does_not_fit(rows: StepRows, launch: Launch, iteration: int) -> None:
    """A replay may have another recipe than the run that stored them."""
    objective = launch.objective
    problem = rows.problem(launch.data.phase(iteration).seq_len, launch.config.vocab_size)
    needed = (*objective.fields, *([REFERENCE] if objective.needs_reference else []))
    if rows.pairs != objective.pairs:
        problem = f"its rows are {'' if rows.pairs else 'no '}preference pairs; use an objective for such rows"
    elif lacking := [name for name in needed if name not in rows.numbers]:
        problem = f"it was stored without {lacking[0]}, which this objective reads; use the objective that it had"
    elif rows.numbers and not needed:
        problem = f"it has {', '.join(rows.numbers)}, which this objective would pass over; use one that reads them"
    if problem:
        raise InputError(f"step {iteration}: {problem}")


class Scoring:
    """`iteration` is the ranks' next."""

    def __init__(self, asked: Score, launch: Launch, iteration: int) -> None:
        self._asked = asked
        self._layout = launch.layout
        self._shares = _dealt(asked.rows, launch, iteration)

    def tasks(self) -> list[ScoreRows]:
        asked = self._asked
        return [ScoreRows(list(map(asked.rows.take, each)), asked.temperature, asked.initial) for each in self._shares]

    def result(self, answers: Sequence[Answer]) -> np.ndarray:
        rows = self._asked.rows
        is_trained = rows.is_trained
        scores = np.zeros(len(rows.tokens), np.float32)
        for answer in answers:
            if answer.value is not None:
                share = self._shares[self._layout.place_of(answer.rank)["data"].rank]
                places = rows.places_of([sample for samples in share for sample in samples])
                scores[places[is_trained[places]]] = answer.value
        return scores
