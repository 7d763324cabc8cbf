"""Reading the tasks and tokenising them, with the prompts that are to be answered."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from packtrain.data.cache.image_store import ImageImporter
from packtrain.data.documents.chat import ChatRenderer
from packtrain.data.documents.control_tokens import encode_rendered, has_placeholders
from packtrain.data.documents.records import Conversation
from packtrain.data.documents.template import TemplateMismatch
from packtrain.data.documents.tokenizer import Codec
from packtrain.data.images.decoding import BadImage
from packtrain.data.images.marks import MARK, images_of
from packtrain.data.tasks.fields import BadItem
from packtrain.data.tasks.items import TaskItem
from packtrain.data.tasks.questions import EncodedTask, Query, Questions
from packtrain.data.tasks.reading import items_of, naming
from packtrain.errors import InputError
from packtrain.recipe.evaluation import Evaluation, Task

MOST_TOKENS = 1 << 24  # of all tasks, since every rank is sent them
_MOST_NAMES = 40


class Encoder:
    """Tokenises questions and prompts.

    `longest` is the most tokens that the model may be given, and `vocab_size` the number of ids that it has.
    Without an `importer`, a question with an image is refused.
    """

    def __init__(self, codec: Codec, longest: int, vocab_size: int, importer: ImageImporter | None = None) -> None:
        self.importer = importer
        self.codec = codec
        self._longest = longest
        self._vocab_size = vocab_size
        self._room = MOST_TOKENS
        self._renderer = functools.cache(self._new_renderer)

    def _new_renderer(self, has_tools: bool) -> ChatRenderer:
        if not self.codec.template_for(has_tools):
            raise BadItem("the tokenizer has no chat template; set data.chat_template, or score plain text")
        return ChatRenderer(self.codec, has_tools)

    def _context(self, prompt: str | Conversation, instruction: str, chat: bool) -> str:
        if isinstance(prompt, str) and not chat:
            return f"{instruction}\n\n{prompt}" if instruction else prompt
        if isinstance(prompt, str):
            system = [{"role": "system", "content": instruction}] if instruction else []
            prompt = Conversation([*system, {"role": "user", "content": prompt}], [])
        try:
            text = self._renderer("tools" in prompt.variables).prompt(prompt)
            if self.codec.images and (images := images_of(prompt.messages)):
                return self.codec.images.with_marks(text, [], images, len(images))[0]
            return text
        except (TemplateMismatch, BadImage) as error:
            raise BadItem(str(error).replace("give the source", "give the task")) from None

    def _ids(self, text: str, is_rendered: bool) -> list[int]:
        """Tokenise a text. A rendered one gets no special tokens added, since its template has written them."""
        if len(text) > 64 * self._longest:
            raise BadItem(f"it has {len(text):,} characters, far more than fit in {self._longest:,} tokens; shorten it")
        if (images := self.codec.images) and MARK.search(text):
            try:
                expanded = images.expanded(text, [])
                return images.marked(np.array(self._ids(expanded.text, is_rendered)), expanded.ids).tolist()
            except BadImage as error:
                raise BadItem(str(error)) from None
        try:
            if has_placeholders(text):
                ids = encode_rendered(self.codec, text, []).ids.tolist()
            else:
                ids = self.codec.tokenizer.encode(text, add_special_tokens=not is_rendered).ids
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

    def prompt(self, prompt: str | Conversation, chat: bool, new_tokens: int) -> tuple[int, ...]:
        chat = chat or not isinstance(prompt, str)
        ids = self._ids(self._context(prompt, "", chat), chat)
        if not ids:
            raise BadItem("it has no tokens; give some text")
        if len(ids) + new_tokens > self._longest + 1:
            raise BadItem(
                f"its {len(ids):,} tokens and evaluation.max_tokens pass the limit of {self._longest:,}; lower one of "
                "them, or raise data.seq_len"
            )
        return tuple(ids)

    def queries(self, item: TaskItem, chat: bool, first_choice: int) -> Iterator[Query]:
        """Yield the queries that score an item's choices.

        Choices that differ only in their last token, as letters do, share one query.
        """
        chat = chat or not isinstance(item.prompt, str)
        if chat and item.ending:
            raise BadItem("a sentence with a blank is scored as plain text; score this task without chat")
        whole_context = self._context(item.prompt, item.instruction, chat)
        tokens_before = functools.cache(lambda context: self._ids(context, chat))
        alike: dict[tuple[int, ...], dict[int, list[int]]] = {}
        for number, choice in enumerate(item.choices, first_choice):
            text, scored = (whole_context + choice, item.ending) if item.ending else (whole_context, choice)
            if chat:
                scored = self._renderer(False).shield.in_an_answer(scored)
            # A space belongs to the token after it. A template's own ending stays in the prompt, as it does in serving.
            context = text.rstrip(" ") if chat else text.rstrip()
            is_apart = chat or (not item.is_published and (context != text or scored[:1].isspace()))
            before = tokens_before(context)
            ids = self._ids(text + ("" if is_apart else " ") + scored, chat)
            if not before or not (after := ids[len(before) :]):
                raise BadItem("the prompt or an answer has no token of its own; give it more text")
            self._check_length(len(ids) - 1)
            alike.setdefault((*before, *after[:-1]), {})[number] = after
        for tokens, answers in alike.items():
            self._room -= len(tokens)
            if self._room < 0:
                raise BadItem(f"here the tasks pass the limit of {MOST_TOKENS:,} tokens in all; score a part of them")
            yield Query(np.array(tokens, np.int32), np.array(list(answers.values()), np.int32).T, tuple(answers))


def _encoded(key: str, task: Task, encoder: Encoder, cache: Path) -> EncodedTask:
    queries: list[Query] = []
    answers: list[int | None] = []
    characters: list[int] = []
    ends = []
    unused = set[str]()
    for place, item, answer, unused_fields in items_of(
        key, task, cache, encoder.codec.defaults_version, encoder.importer
    ):
        with naming(place):
            queries += encoder.queries(item, bool(task.chat), len(characters))
        answers.append(answer)
        characters += (max(len(item.ending or choice), 1) for choice in item.choices)
        ends.append(len(characters))
        unused |= unused_fields if len(unused) < _MOST_NAMES else set()
    if not answers:
        raise InputError(f"{key}: {task.source.origin} has no records; give a file with some")
    return EncodedTask(
        task.name,
        tuple(queries),
        tuple(answers),
        tuple(ends),
        np.array(characters),
        tuple(sorted(unused)[:_MOST_NAMES]),
    )


def encode_questions(
    section: Evaluation, encoder: Encoder, cache: Path, has_a_template: bool, end_tokens: Sequence[int]
) -> Questions:
    scored = ((number, task) for number, task in enumerate(section.tasks) if not task.score)
    tasks = tuple(_encoded(f"evaluation.tasks.{number}", task, encoder, cache) for number, task in scored)
    prompts = []
    for number, text in enumerate(section.prompts):
        with naming(f"evaluation.prompts.{number}"):
            prompts.append(encoder.prompt(text, has_a_template and not section.raw, section.max_tokens))
    return Questions(tasks, tuple(prompts), section.max_tokens, frozenset(end_tokens))
