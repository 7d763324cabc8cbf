"""From the records that a loop gives to tokens. They are read as a file's are, but none is ever passed over or cut."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from packtrain.data.cache.image_store import ImageImporter
from packtrain.data.documents.marks import UNTRAINED, sides_of_pair
from packtrain.data.documents.records import Broken, Conversation, Document, MaskedTokens, Numbers, Skipped
from packtrain.data.documents.shapes.interpreter import Interpreter
from packtrain.data.documents.tokenize import encode
from packtrain.data.documents.tokenizer import Codec
from packtrain.data.steps.rows import StepRows
from packtrain.errors import InputError
from packtrain.plugins.objectives import REFERENCE, ObjectiveCode
from packtrain.recipe.data import IN_MEMORY, SourceWithNumbers
from packtrain_models.image_marks import IMAGE

_ADVICE_FOR_A_SOURCE = "; `columns:"
_OF_A_ROLLOUT = ("finished", "iteration", "text", "logprobs")


class ParsedRows(NamedTuple):
    rows: StepRows
    padding: list[tuple[int, int]]  # of each row, the ids that its attention mask leaves out before and after the rest
    unused_fields: set[str]
    notes: list[str]


def read_rows(
    records: Iterable[Any], codec: Codec, objective: ObjectiveCode | None, importer: ImageImporter | None = None
) -> ParsedRows:
    """Read and tokenise the records of one step. Without an objective, they are only to be scored."""
    if isinstance(records, Mapping | str | bytes) or not isinstance(records, Iterable):
        raise InputError(f"the rows must be a list of records, and are a {type(records).__name__}; put one in a list")
    fields = objective.fields if objective else ()
    pairs = bool(objective and objective.pairs)
    source = SourceWithNumbers(
        path=IN_MEMORY,
        format="pairs" if pairs else None,
        numbers=tuple(name for name in fields if name != REFERENCE),
        optional=tuple(name for name in fields if name == REFERENCE),
        may_hold_rollouts=objective is None or bool(fields),
    )
    interpreter = Interpreter(source)
    interpret = importer.reader(interpreter, source, None, []) if importer else interpreter.with_numbers
    read = [
        _document(index, _without_what_sampling_added(record, fields), interpret, codec)
        for index, record in enumerate(records)
    ]
    if not read:
        raise InputError("there are no rows; give at least one")
    documents = [document for document, _ in read]
    notes: list[str] = []
    encoded = list(_encoded(documents, codec, notes))
    if pairs:
        encoded = [(row, side) for row, ids in encoded for side in sides_of_pair(ids)]
    lengths = np.array([len(ids) for _, ids in encoded], np.int64)
    tokens = np.concatenate([ids for _, ids in encoded])
    tokens[lengths.cumsum() - lengths] |= UNTRAINED
    numbers = {
        name: np.concatenate([np.broadcast_to(read[row][1][name], ids.shape) for row, ids in encoded])
        for name in _names_that_all_have([each for _, each in read])
    }
    rows = StepRows(tokens, lengths, np.array([row for row, _ in encoded], np.int64), numbers, pairs)
    padding = [each.padding if isinstance(each, MaskedTokens) else (0, 0) for each in documents]
    return ParsedRows(rows, padding, interpreter.unused - interpreter.used, notes)


def _without_what_sampling_added(record: Any, fields: tuple[str, ...]) -> Any:
    """Remove the fields of a `Trainer.sample` rollout that only describe it, unless the objective reads them."""
    if not (isinstance(record, Mapping) and record.keys() >= {"input_ids", *_OF_A_ROLLOUT[:2]}):
        return record
    return {name: value for name, value in record.items() if name in fields or name not in _OF_A_ROLLOUT}


def _document(
    index: int, record: Any, interpret: Callable[[Any], tuple[Any, Numbers]], codec: Codec
) -> tuple[Document, Numbers]:
    plain = {name: _plain(value) for name, value in record.items()} if isinstance(record, Mapping) else _plain(record)
    document, numbers = interpret(plain)
    if isinstance(document, Skipped):
        raise InputError(f"row {index} holds nothing to train or score ({document.reason}); leave it out")
    if isinstance(document, Broken):
        raise InputError(f"row {index}: {document.problem.partition(_ADVICE_FOR_A_SOURCE)[0]}")
    ids = document.tokens if isinstance(document, MaskedTokens) else document
    if isinstance(ids, np.ndarray) and (largest := (ids & ~UNTRAINED).max(initial=0)) >= IMAGE:
        raise InputError(f"row {index}: token id {largest} is beyond the model's vocabulary; use its own tokenizer")
    return codec.without_space_after_the_end(document) if isinstance(document, str) else document, numbers


def _plain(value: Any) -> Any:
    """Convert tensors and tuples, which a user's code often gives and no file holds, to what a reader would give."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = (value.float() if value.is_floating_point() else value).numpy()
    if isinstance(value, np.ndarray | np.generic) and value.ndim == 0:
        return value.item()
    return list(value) if isinstance(value, tuple | range) else value


def _encoded(documents: list[Document], codec: Codec, notes: list[str]) -> Iterable[tuple[int, np.ndarray]]:
    """Yield each document's tokens, after the index of its row."""
    for _, group in itertools.groupby(enumerate(documents), lambda each: isinstance(each[1], Conversation)):
        rows, alike = zip(*group, strict=True)
        encoded, findings = encode(codec, list(alike))
        notes += findings.notes
        for index, ids in zip(findings.records or range(len(rows)), encoded, strict=True):
            if index in findings.problems or not len(ids):
                raise InputError(f"row {rows[index]}: {findings.problems.get(index, 'it has no tokens; leave it out')}")
            yield rows[index], ids


def _names_that_all_have(numbers: list[Numbers]) -> list[str]:
    names = list(dict.fromkeys(name for row_numbers in numbers for name in row_numbers))
    for row, row_numbers in enumerate(numbers):
        if lacking := [name for name in names if name not in row_numbers]:
            raise InputError(f"row {row} lacks the field {lacking[0]}, which others have; give it to all or to none")
    return names
