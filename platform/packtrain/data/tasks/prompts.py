"""Prompts that the model is to answer: reading them from files and records, and tokenising them."""

from __future__ import annotations

import functools
import numbers
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from packtrain.data.cache.files import cache_root
from packtrain.data.documents.chat import ChatRenderer
from packtrain.data.documents.control_tokens import encode_rendered
from packtrain.data.documents.records import Broken, Conversation, WrittenNumber, fold
from packtrain.data.documents.shapes.fields import MEDIA_FIELDS, TASK_PROMPTS
from packtrain.data.documents.shapes.values import is_absent
from packtrain.data.documents.sources import SourceFile, list_inputs
from packtrain.data.documents.template import TemplateMismatch
from packtrain.data.documents.tokenizer import Codec
from packtrain.data.tasks.encoding import Encoder
from packtrain.data.tasks.fields import BadItem
from packtrain.data.tasks.items import prompt_of, with_its_context
from packtrain.data.tasks.reading import naming, record_of
from packtrain.errors import InputError
from packtrain.recipe.data import LONGEST_SAMPLE, Columns
from packtrain.recipe.evaluation import TaskSource

MOST_IN_A_FILE = 100_000
_AN_ANSWER = "\ue000answer\ue001"


class RecordInAFile(NamedTuple):
    place: str  # its file and line, for a message
    record: Any  # a mapping of plain values, or `Broken`


def records_in(files: Sequence[SourceFile], columns: Columns) -> Iterator[RecordInAFile]:
    """Yield the files' records as a reward function gets them. A line of text becomes a record with that `prompt`.

    A field that `columns` names for a part is also there under that part's name.
    """
    for file in files:
        for row, raw in file.records():
            if isinstance(raw, str) and not raw.strip():
                continue
            record = {"prompt": raw} if isinstance(raw, str | int | float | list) else raw
            if isinstance(record, dict):
                by_name = {fold(name): value for name, value in record.items()}
                parts = {"answer" if part == "completion" else part: name for part, name in columns.items() if name}
                record = record | {part: by_name[fold(name)] for part, name in parts.items() if fold(name) in by_name}
            yield RecordInAFile(f"{file.name}, {file.unit} {row}", record)


def with_plain_numbers(value: Any) -> Any:
    """Turn each number that the JSON reader has kept as it was written into a float, at any depth."""
    if isinstance(value, dict):
        return {name: with_plain_numbers(each) for name, each in value.items()}
    if isinstance(value, list):
        return list(map(with_plain_numbers, value))
    return float(value) if isinstance(value, WrittenNumber) else value


def read_prompts(path: str) -> list[str | Conversation]:
    prompts: list[str | Conversation] = []
    for place, record in records_in(list_inputs("--prompts", TaskSource(path=path), cache_root(None)), {}):
        with naming(place):
            prompts.append(prompt_in(record, {}))
        if len(prompts) > MOST_IN_A_FILE:
            raise InputError(f"{path} has more than {MOST_IN_A_FILE:,} prompts; serve the export for that many")
    if not prompts:
        raise InputError(f"{path} holds no prompts; write one on each line")
    return prompts


def prompt_in(raw: Any, columns: Columns) -> str | Conversation:
    """Read a record as a task's question is read, so that its tools and its passage reach the model.

    A conversation's last assistant message is the answer, and so no part of the prompt.
    """
    record = record_of(raw, columns)
    if not record.spellings.keys() & {*TASK_PROMPTS}:
        raise BadItem("there is no prompt; add a field of that name")
    for key in (key for key in MEDIA_FIELDS if key in record and not is_absent(record.peek(key))):
        raise BadItem(
            f"the field {record.spellings[key]} holds an image, a video or a sound, and only text is answered; "
            f"`columns: {{{record.spellings[key]}: null}}` passes over the field"
        )
    asking = record.first(TASK_PROMPTS) or ""
    if isinstance(messages := record.peek(asking), list) and len(messages) > 1 and _is_an_answer(messages[-1]):
        record.replace(asking, messages[:-1])
    prompt, system = with_its_context(record, prompt_of(record))
    if system:
        return Conversation([{"role": "system", "content": system}, {"role": "user", "content": prompt}], [])
    return prompt


def _is_an_answer(message: Any) -> bool:
    return isinstance(message, Mapping) and message.get("role", message.get("from")) in ("assistant", "gpt", "model")


class PromptEncoder:
    """Tokenises the prompts that samplers answer. Any thread may call it.

    `chat` says whether a record's plain text goes through the chat template. By default it does, if there is one.
    """

    def __init__(self, codec: Codec, vocab_size: int, chat: bool | None = None) -> None:
        self._codec = codec
        self._vocab_size = vocab_size
        self._chat = bool(codec.template) if chat is None else chat
        self._encoder = Encoder(codec, LONGEST_SAMPLE, vocab_size)
        self._lock = threading.Lock()

    def prompt(self, given: Any, columns: Columns | None = None) -> tuple[int, ...]:
        """Return the tokens of a text, a list of ids, a list of messages or a record. A text is continued as it is."""
        if isinstance(given, Mapping) and "input_ids" in given:
            ids = self._checked_ids(given["input_ids"])
            if any(name in given and len(given[name]) != len(ids) for name in ("loss_mask", "logprobs")):
                raise BadItem("its loss_mask and logprobs must be as long as its input_ids; use `Trainer.extend`")
            return ids
        if _is_a_list_of_messages(given):
            if _is_an_answer(given[-1]):
                raise BadItem("its last message is the assistant's; end it with the message that is to be answered")
            given = {"prompt": list(given)}
        if not isinstance(given, str | Mapping | Broken):
            return self._checked_ids(given)
        prompt = given if isinstance(given, str) else prompt_in(_as_a_dict(given), columns or {})
        with self._lock:
            return self._encoder.prompt(prompt, self._chat and not isinstance(given, str), 0)

    def continuation(self, last_token: int, addition: Any) -> tuple[int, ...]:
        """Return the tokens that follow an answer which ends with `last_token`, up to the start of the next answer.

        For messages, those are what the chat template writes after an answer, less an end of turn that the model has
        said itself. Text and token ids are taken as they are.
        """
        addition = [addition] if isinstance(addition, Mapping) else addition
        if isinstance(addition, str):
            return tuple(self._codec.tokenizer.encode(addition, add_special_tokens=False).ids)
        if not _is_a_list_of_messages(addition):
            return self._checked_ids(addition)
        before = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _AN_ANSWER}]
        try:
            with self._lock:
                text = self._renderer.prompt(Conversation([*before, *map(dict, addition)], []))
        except TemplateMismatch as error:
            raise BadItem(f"{error}. `extend` also takes text or token ids, which it appends as they are") from None
        if _AN_ANSWER not in text:
            raise BadItem("the chat template hides where an answer ends; give the text or the token ids that follow it")
        ids = encode_rendered(self._codec, text.rpartition(_AN_ANSWER)[2], []).ids.tolist()
        closing = next((each for each in ids if each in self._codec.special_tokens), None)
        return tuple(ids[ids.index(last_token) + 1 :] if last_token == closing else ids)

    @functools.cached_property
    def _renderer(self) -> ChatRenderer:
        return ChatRenderer(self._codec)

    def _checked_ids(self, given: Any) -> tuple[int, ...]:
        ids = given.tolist() if hasattr(given, "tolist") else given
        if not isinstance(ids, list | tuple | range) or not all(isinstance(each, numbers.Integral) for each in ids):
            raise BadItem(f"it is {repr(given)[:60]}; give text, a list of token ids, a list of messages or a record")
        if not ids:
            raise BadItem("it has no tokens; give some")
        if not 0 <= min(ids) <= max(ids) < self._vocab_size:
            wrong = min(ids) if min(ids) < 0 else max(ids)
            raise BadItem(f"token id {wrong} is not in the model's vocabulary; use the model's own tokenizer")
        return tuple(map(int, ids))


def _as_a_dict(given: Any) -> Any:
    return dict(given) if isinstance(given, Mapping) else given


def _is_a_list_of_messages(given: Any) -> bool:
    return isinstance(given, list | tuple) and bool(given) and all(isinstance(each, Mapping) for each in given)
