"""Reading a task's files into questions."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, get_args

from packtrain.data.cache.image_store import ImageImporter, folder_of
from packtrain.data.documents.image_fields import TextRecord, with_marks
from packtrain.data.documents.records import Broken, Conversation
from packtrain.data.documents.sources import SourceFile, list_inputs
from packtrain.data.images.decoding import BadImage
from packtrain.data.tasks.answers import Form, is_ambiguous, settle
from packtrain.data.tasks.fields import BadItem, TaskRecord
from packtrain.data.tasks.items import TaskItem, item_of
from packtrain.errors import InputError
from packtrain.recipe.evaluation import Task

_RECORDS_THAT_SETTLE_A_FORM = 10_000


class ReadItem(NamedTuple):
    place: str  # its file and line, for a message
    item: TaskItem
    answer: int | None  # the index of the right choice, or None for a fixed answer
    unused_fields: set[str]


def items_of(
    key: str, task: Task, cache: Path, defaults_version: int = 2, importer: ImageImporter | None = None
) -> Iterator[ReadItem]:
    for each in list_inputs(key, task.source, cache, defaults_version):
        forms = functools.cache(functools.partial(_forms_of_the_answers, each, task))
        for row, raw in each.records():
            with naming(place := f"{key}: {each.name}, {each.unit} {row}"):
                folder = folder_of(each, task.source)
                found = importer.text_record(raw, task.source, folder, []) if importer else TextRecord(raw, None)
                record = record_of(found.record, task.columns)
                item = _with_its_images(item_of(record, each.name), found)
                in_the_file = forms() if is_ambiguous(item.readings) else ()
                answer = settle(item.readings, in_the_file, item.is_lettered) if item.readings else None
                yield ReadItem(place, item, answer, record.unused())


def _with_its_images(item: TaskItem, found: TextRecord) -> TaskItem:
    """Put the record's images into the question, which then goes through the chat template."""
    if not (found.marks or found.has_parts):
        return item
    prompt = item.prompt
    if isinstance(prompt, str):
        system = [{"role": "system", "content": item.instruction}] if item.instruction else []
        prompt = Conversation([*system, {"role": "user", "content": prompt}], [])
    return item._replace(prompt=with_marks(prompt, found), instruction="")


def record_of(raw: Any, columns: dict[str, str | None]) -> TaskRecord:
    if isinstance(raw, Broken):
        raise BadItem(raw.problem)
    return TaskRecord(raw, columns)


def _forms_of_the_answers(file: SourceFile, task: Task) -> set[Form]:
    """Return the forms that fit all of the file's answers. A bad record is reported when its turn comes."""
    forms: set[Form] = set(get_args(Form))
    for _, raw in itertools.islice(file.records(), _RECORDS_THAT_SETTLE_A_FORM):
        with contextlib.suppress(BadItem):
            forms &= set(item_of(record_of(raw, task.columns), file.name).readings) or forms
    return forms


@contextlib.contextmanager
def naming(place: str) -> Iterator[None]:
    """Turn a bad item into an error that says where it is."""
    try:
        yield
    except (BadItem, BadImage) as error:
        raise InputError(f"{place}: {error}") from None
