"""A task's records as questions. Those of MMLU, ARC and HellaSwag are worded as lm-evaluation-harness words them."""

from __future__ import annotations

import contextlib
import json
import re
import string
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from packtrain.data.documents.records import Message, fold

_LETTERS = string.ascii_uppercase


class BadItem(Exception):
    pass


class Item(NamedTuple):
    prompt: str | list[Message]
    choices: list[str]  # only the answer, if that is fixed
    answer: int | None  # None if it is fixed
    instruction: str = ""  # comes first, or is the system prompt


def item_of(raw: Any, file: str) -> Item:
    if not isinstance(raw, dict):
        raise BadItem("the record is no object with fields; give it a prompt and an answer")
    record = {fold(key): value for key, value in raw.items() if value not in (None, "")}
    if "endings" in record:
        return _hellaswag(record)
    if "answerkey" in record:
        return _arc(record)
    if "prompt" in record:
        return _own(record)
    if "question" in record and record.keys() & {"choices", "a"}:
        return _mmlu(record, file)
    if "question" in record:
        return _own(record | {"prompt": record["question"]})
    if empty := next((key for key in raw if fold(key) in ("prompt", "question")), None):
        raise BadItem(f"the field {empty} is empty; give it some text")
    found = ", ".join(str(key)[:40] for key in list(raw)[:30]) or "none"
    raise BadItem(f"there is no prompt, and the record is not one of MMLU, ARC or HellaSwag; its fields are: {found}")


def _own(record: Mapping[str, Any]) -> Item:
    prompt = record["prompt"] if is_a_conversation(record["prompt"]) else _text(record, "prompt")
    instruction = _text(record, "system") if "system" in record else ""
    if record.get("choices", []) == []:
        if other := next((key for key in ("options", "answer_choices") if key in record), None):
            raise BadItem(f"the field {other} would be passed over; name it choices")
        return Item(prompt, [_text(record, "answer")], None, instruction)
    choices = _choices(record["choices"])
    return Item(prompt, choices, _answer(record, "answer", choices), instruction)


def is_a_conversation(value: Any) -> bool:
    def is_a_message(each: Any) -> bool:
        return isinstance(each, dict) and all(isinstance(each.get(key), str) for key in ("role", "content"))

    return isinstance(value, list) and bool(value) and all(map(is_a_message, value))


def _mmlu(record: Mapping[str, Any], file: str) -> Item:
    options = _choices(record.get("choices") or [record.get(key, "") for key in "abcd"], may_be_empty=True)
    if len(options) > len(_LETTERS):
        raise BadItem(f"there are {len(options)} choices, and only {len(_LETTERS)} letters; name the question prompt")
    in_the_name = re.fullmatch(r"(?:\d+-)?(\w+)_(?:test|val|dev)\.csv", PurePosixPath(file).name)
    subject = str(record.get("subject") or (in_the_name[1] if in_the_name else "")).replace("_", " ")
    instruction = subject and f"The following are multiple choice questions (with answers) about {subject}."
    listed = "".join(f"{letter}. {option}\n" for letter, option in zip(_LETTERS, options, strict=False))
    prompt = f"{_text(record, 'question').strip()}\n{listed}Answer:"
    return Item(prompt, list(_LETTERS[: len(options)]), _answer(record, "answer", options), instruction)


def _arc(record: Mapping[str, Any]) -> Item:
    """As the hub has them, or as AI2 published them."""
    if isinstance(question := record.get("question"), dict):
        record = {**record, "question": question.get("stem"), "choices": question.get("choices")}
    given = record.get("choices")
    if isinstance(given, list) and all(isinstance(each, dict) for each in given):
        given = {key: [each.get(key) for each in given] for key in ("text", "label")}
    if not isinstance(given, dict):
        raise BadItem("beside an answerKey, the choices need a text and a label each")
    choices = _choices(given.get("text"))
    labels = [label.strip() for label in _choices(given.get("label"))]
    if (key := _text(record, "answerkey").strip()) not in labels[: len(choices)]:
        raise BadItem(f"the answerKey {key[:40]} is none of the labels {', '.join(labels)[:200]}; correct it")
    return Item(f"Question: {_text(record, 'question')}\nAnswer:", choices, labels.index(key))


def _hellaswag(record: Mapping[str, Any]) -> Item:
    def without_markup(text: str) -> str:
        """WikiHow's, which stands in brackets."""
        return re.sub(r"\[[^\]\n]*\]", "", text.strip().replace(" [title]", ". ")).replace("  ", " ")

    beginning = _text(record, "ctx_b") if "ctx_b" in record else ""
    prompt = f"{_text(record, 'activity_label')}: {_text(record, 'ctx_a')} {beginning.capitalize()}"
    endings = [without_markup(each) for each in _choices(record["endings"])]
    return Item(without_markup(prompt), endings, _answer(record, "label", endings))


def _text(record: Mapping[str, Any], key: str) -> str:
    value = record.get(key)
    if value is None:
        raise BadItem(f"there is no {key}; add it, or use a split that has the answers")
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise BadItem(f"{key} is {json.dumps(value, default=str)[:60]}; make it text")
    return str(value)


def _choices(value: Any, may_be_empty: bool = False) -> list[str]:
    if isinstance(value, str):  # a table's cell
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(value)
    if not isinstance(value, list) or len(value) < 2:
        raise BadItem("the choices must be a list of two or more; for a fixed answer, leave them out")
    choices = [_text({"choice": each}, "choice") for each in value]
    if not may_be_empty and "" in choices:
        raise BadItem("a choice is empty; give it some text")
    return choices


def _answer(record: Mapping[str, Any], key: str, choices: Sequence[str]) -> int:
    """From its index, its letter or its text."""
    given = _text(record, key)
    text = given.strip()
    if re.fullmatch(r"-?[0-9]{1,9}(\.0)?", text):
        index = int(text.partition(".")[0])
        if type(record[key]) is not str or given not in choices or choices.index(given) == index:
            return _index(index, choices)
        if 0 <= index < len(choices):
            raise BadItem(f'the {key} "{text}" could be an index or a choice\'s text; give the index as a number')
    elif given not in choices and len(text) == 1 and text.upper() in _LETTERS:
        return _index(_LETTERS.index(text.upper()), choices)
    if given not in choices:
        raise BadItem(f"the {key} {text[:40]!r} is none of the choices; give the right one's index, from 0")
    return choices.index(given)


def _index(index: int, choices: Sequence[str]) -> int:
    if not 0 <= index < len(choices):
        raise BadItem(f"the answer is at index {index}, but the {len(choices)} choices count from 0; correct it")
    return index
