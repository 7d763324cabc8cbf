"""From a loop's rows to the requests that train and score them, for a `Trainer` and for a recipe's rollouts."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from packtrain.data.prepare import importer_beside_the_corpus
from packtrain.data.steps.reading import ParsedRows, read_rows
from packtrain.data.steps.settings import StepSettings
from packtrain.driver.requests import Requests, ScoreRequest, StepRequest
from packtrain.errors import InputError
from packtrain.plugins.objectives import REFERENCE, ObjectiveCode


def checked_rows(rows: Iterable[Any], requests: Requests, objective: ObjectiveCode | None) -> ParsedRows:
    """Read rows that the next step is to train on, or without an objective rows that are only to be scored."""
    prepared = requests.prepared
    codec = prepared.data.codec
    read = read_rows(rows, codec, objective, importer_beside_the_corpus(prepared.recipe, codec, prepared.data.root))
    seq_len = prepared.data.plan.phase(requests.iteration + 1).seq_len
    vocab_size = prepared.scorer.vocab_size if objective and prepared.scorer else prepared.config.vocab_size
    if problem := read.rows.problem(seq_len, vocab_size):
        raise InputError(problem)
    if objective and not read.rows.is_trained.any():
        raise InputError("none of the rows has a token to train; leave this step out")
    return read


def step_request(read: ParsedRows, settings: StepSettings, requests: Requests) -> StepRequest:
    """Return the request for a step, after the ranks have added any scores of the initial model that it lacks."""
    objective = requests.prepared.objective
    rows = read.rows
    has_scores = objective.records_bring_scores and REFERENCE in rows.numbers
    if (scorer := objective.scorer) and scorer.is_stored_with_steps and not has_scores:
        asked = ScoreRequest(rows.to_be_scored(every_token=False), scorer.temperature, initial=True)
        rows = replace(rows, numbers=rows.numbers | {REFERENCE: requests.ask(asked).result()})
    unused = [f"fields not used: {', '.join(sorted(read.unused_fields))}"] if read.unused_fields else []
    return StepRequest(replace(rows, settings=settings), (*unused, *(f"with {note}" for note in read.notes)))
