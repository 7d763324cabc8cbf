"""Reading the tasks and tokenising them, with the prompts that are to be answered."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from packtrain.data.documents.records import Broken, Message
from packtrain.data.documents.sources import list_inputs
from packtrain.data.documents.template import Spelling, Template, TemplateMismatch
from packtrain.data.documents.tokenizer import Codec
from packtrain.data.tasks.items import BadItem, Item, item_of
from packtrain.data.tasks.questions import EncodedTask, Query, Questions
from packtrain.errors import InputError
from packtrain.recipe.evaluation import Evaluation, Task

MOST_TOKENS = 1 << 24  # of all tasks, since every rank is sent them


class Encoder:
    """`longest` is the most tokens that the model may be given, and `vocab_size` the ids that it has."""

    def __init__(self, codec: Codec, longest: int, vocab_size: int) -> None:
        self._codec = codec
        self._longest = longest
        self._vocab_size = vocab_size
        self._room = MOST_TOKENS

    @functools.cached_property
    def _template(self) -> Template:
        if not self._codec.template:
            raise BadItem("the tokenizer has no chat template; set data.chat_template, or score plain text")
        return Template(self._codec.template, self._codec.specials)

    def _context(self, prompt: str | list[Message], instruction: str, chat: bool) -> str:
        if isinstance(prompt, str) and not chat:
            return f"{instruction}\n\n{prompt}" if instruction else prompt
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        system = [{"role": "system", "content": instruction}] if instruction else []
        try:
            return self._template.render([*system, *messages], Spelling("as given"), {}, prompt=True)[0]
        except TemplateMismatch as error:
            raise BadItem(str(error)) from None

    def _ids(self, text: str, is_rendered: bool) -> list[int]:
        """A template writes the special tokens that the tokenizer would add."""
        if len(text) > 64 * self._longest:
            raise BadItem(f"it has {len(text):,} characters, far more than fit in {self._longest:,} tokens; shorten it")
        try:
            ids = self._codec.tokenizer.encode(text, add_special_tokens=not is_rendered).ids
        except (TypeError, UnicodeError):
            raise BadItem("it holds half of a surrogate pair, which is no character; remove it") from None
        if (largest := max(ids, default=0)) >= self._vocab_size:
            raise BadItem(f"token id {largest} is beyond the model's vocabulary; use the model's own tokenizer")
        return ids

    def _check_length(self, length: int) -> None:
        if length > self._longest:
            raise BadItem(
                f"it needs {length:,} tokens, and the limit is {self._longest:,}; shorten it or raise data.seq_len"
            )

    def prompt(self, text: str, chat: bool, new_tokens: int) -> tuple[int, ...]:
        ids = self._ids(self._context(text, "", chat), chat)
        if not ids:
            raise BadItem("it has no tokens; give some text")
        if len(ids) + new_tokens > self._longest + 1:
            raise BadItem(
                f"its {len(ids):,} tokens and evaluation.max_tokens pass the limit of {self._longest:,}; lower one of "
                "them, or raise data.seq_len"
            )
        return tuple(ids)

    def queries(self, item: Item, chat: bool, first_choice: int) -> Iterator[Query]:
        """Choices that differ only in their last token, as letters do, share one."""
        chat = chat or not isinstance(item.prompt, str)
        whole_context = self._context(item.prompt, item.instruction, chat)
        # A space belongs to the token after it. A template's own ending stays in the prompt, as it does in serving.
        context = whole_context.rstrip(" ") if chat else whole_context.rstrip()
        before = self._ids(context, chat)
        alike: dict[tuple[int, ...], dict[int, list[int]]] = {}
        for number, choice in enumerate(item.choices, first_choice):
            is_apart = chat or context != whole_context or choice[:1].isspace()
            ids = self._ids(whole_context + ("" if is_apart else " ") + choice, chat)
            if not before or not (after := ids[len(before) :]):
                raise BadItem("the prompt or an answer has no token of its own; give it more text")
            self._check_length(len(ids) - 1)
            alike.setdefault((*before, *after[:-1]), {})[number] = after
        for tokens, answers in alike.items():
            self._room -= len(tokens)
            if self._room < 0:
                raise BadItem(f"here the tasks pass the limit of {MOST_TOKENS:,} tokens in all; score a part of them")
            yield Query(np.array(tokens, np.int32), np.array(list(answers.values()), np.int32).T, tuple(answers))


def items_of(key: str, task: Task, cache: Path) -> Iterator[tuple[str, Item]]:
    """Each with its place, for a message."""
    for each in list_inputs(key, task.source, cache):
        for row, record in each.records():
            with _at(place := f"{key}: {each.name}, {each.unit} {row}"):
                if isinstance(record, Broken):
                    raise BadItem(record.problem)
                item = item_of(record, each.name)
            yield place, item


@contextlib.contextmanager
def _at(place: str) -> Iterator[None]:
    try:
        yield
    except BadItem as error:
        raise InputError(f"{place}: {error}") from None


def _encoded(key: str, task: Task, encoder: Encoder, cache: Path) -> EncodedTask:
    queries: list[Query] = []
    answers: list[int | None] = []
    characters: list[int] = []
    ends = []
    for place, item in items_of(key, task, cache):
        with _at(place):
            queries += encoder.queries(item, task.chat, len(characters))
        answers.append(item.answer)
        characters += (max(len(choice), 1) for choice in item.choices)
        ends.append(len(characters))
    if not answers:
        raise InputError(f"{key}: {task.source.origin} has no records; give a file with some")
    return EncodedTask(task.name, tuple(queries), tuple(answers), tuple(ends), np.array(characters))


def encode_questions(
    section: Evaluation, encoder: Encoder, cache: Path, has_a_template: bool, end_tokens: Sequence[int]
) -> Questions:
    tasks = tuple(_encoded(f"evaluation.tasks.{n}", task, encoder, cache) for n, task in enumerate(section.tasks))
    prompts = []
    for number, text in enumerate(section.prompts):
        with _at(f"evaluation.prompts.{number}"):
            prompts.append(encoder.prompt(text, has_a_template and not section.raw, section.max_tokens))
    return Questions(tasks, tuple(prompts), section.max_tokens, frozenset(end_tokens))
