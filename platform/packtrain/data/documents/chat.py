"""Rendering a conversation so that each answer follows the context that the model will see when it is served."""

from __future__ import annotations

import bisect
import contextlib
import functools
import itertools
import os
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from packtrain.data.documents import formatted
from packtrain.data.documents.control_tokens import AS_TEXT, THINKING, Shield
from packtrain.data.documents.records import Conversation, Message
from packtrain.data.documents.template import (
    CharacterRange,
    Spelling,
    Template,
    TemplateMismatch,
    has_reasoning,
    thinking_switches,
)
from packtrain.data.documents.tokenizer import Codec
from packtrain.errors import InputError

_MARKER = "\ue000packtrain\ue001"
_BLANK_ANSWER = {"role": "assistant", "content": _MARKER}
_OPEN_THOUGHT = re.compile(r"<think>\s*$")
LONG_CONVERSATION = 16  # answers
_STRETCH = 4
SPLIT = "answers that the template rewrites in later turns, each trained in a document of its own"
Render = Callable[..., tuple[str, list[CharacterRange]]]


class Rendered(NamedTuple):
    text: str
    spans: list[CharacterRange]  # of what is trained


class ChatRenderer:
    def __init__(self, codec: Codec, has_tools: bool = False) -> None:
        if not (source := codec.template_for(has_tools)):
            raise InputError(
                "the data holds conversations but the tokenizer has no chat template; "
                "set data.chat_template, for a base model to chatml, or use a model.tokenizer that has one"
            )
        self._codec = codec
        self._template = Template(source, codec.specials, codec.images)
        self._special = codec.any_special_token
        self._notes: set[str] = set()

    @property
    def notes(self) -> set[str]:
        """Notes on where the documents are not simply the template's rendering of whole conversations."""
        return self._notes | ({"a fixed date in place of today's"} if self._template.asks_for_the_date else set())

    @functools.cached_property
    def _frame(self) -> formatted.Frame:
        notes = set(self._notes)
        plain = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "So."}]
        try:
            text, spans = self._answer_by_answer(Conversation(plain, [1]))[-1]
        except TemplateMismatch:
            return formatted.Frame([], [], [], None)
        self._notes, closing = notes, self._special.findall(text, text.rfind("So."), spans[-1][1])
        if self._codec.defaults_version == 1:  # any of the template's tokens at a prompt's start marked it as rendered
            return formatted.Frame(self._special.findall(text), [], [], closing[-1] if closing else None)

        def tokens_in(part: str) -> list[str]:
            return [each for each in self._codec.any_added_token.findall(part) if each not in THINKING]

        opening, _, rest = text.rpartition("Why?")
        between, _, ending = rest.rpartition("So.")
        return formatted.Frame(
            tokens_in(opening), tokens_in(between), tokens_in(ending), closing[-1] if closing else None
        )

    @property
    def end_tokens(self) -> list[int]:
        """The id of the special token with which the template ends an answer, if there is one."""
        return [number for number, token in self._codec.special_tokens.items() if token == self._frame.closing]

    @functools.cached_property
    def shield(self) -> Shield:
        return Shield(self._codec, self._frame.tokens)

    def __call__(self, conversation: Conversation) -> list[Rendered]:
        """Render a conversation as one document, or as several if later turns change how an earlier one is rendered.

        A control token inside a message comes back as a placeholder, which `encode_rendered` tokenises as text.
        """
        if not conversation.trained:
            return []
        if self._frame.is_already_templated(conversation):
            self._notes.add(formatted.WHOLE)
            prompt, answer = self._frame.prompt_and_answer(conversation)
            return [Rendered(prompt + answer, [(len(prompt), len(prompt + answer))])]
        opened = self._frame.without_the_endings(conversation, of_any_role=self._codec.defaults_version == 1)
        self._notes.update([formatted.ENDED] * (opened != conversation))
        conversation = self.shield(opened)
        self._notes.update([AS_TEXT] * (conversation != opened))
        self._notes.update([formatted.INSIDE] * self._frame.is_in(conversation))
        with contextlib.suppress(TemplateMismatch):  # the whole conversation will show it too, at its own message
            if len(conversation.trained) > LONG_CONVERSATION and (document := self._render_in_stretches(conversation)):
                return [document]
        return self._answer_by_answer(conversation)

    def prompt(self, conversation: Conversation) -> str:
        """Render the turns that an answer is to follow. Refuses a template that would drop any part of them."""
        conversation = self.shield(conversation)
        messages = conversation.messages
        spelling, variables = Spelling("as given"), conversation.variables
        if variables or any(each.keys() != {"role", "content"} or each["role"] == "system" for each in messages):
            answered = replace(conversation, messages=[*messages, _BLANK_ANSWER], trained=[len(messages)])
            spelling, variables = self._template.fit(answered)
        return self._template.render(messages, spelling, variables, prompt=True)[0]

    def _render_in_stretches(self, conversation: Conversation) -> Rendered | None:
        """Render a long conversation by finding each answer within a short stretch of turns.

        The cost then does not grow with the square of the turns.

        Each stretch follows the conversation's opening, as if the turns between were not there. None unless the
        stretches' texts join up to that of the whole, as they do where the template neither rewrites nor counts turns.
        """
        messages = conversation.messages
        trained = conversation.trained

        def alone(kept: list[Message], answers: list[int]) -> Rendered | None:
            documents = self._answer_by_answer(replace(conversation, messages=kept, trained=answers))
            return documents[0] if len(documents) == 1 else None

        # A stretch ends with an answer, and all go on with the same role: the user's, or in an agent's trace a tool's.
        role = Counter(messages[index + 1]["role"] for index in trained[:-1]).most_common(1)[0][0]
        ends = [index + 1 for index in trained[:-1] if messages[index + 1]["role"] == role][::_STRETCH]
        opening = messages[: ends[0]]
        first = alone(opening, trained[: bisect.bisect_left(trained, ends[0])])
        whole = alone(messages, trained[-1:])
        if not (first and whole and whole.text.startswith(opening_text := first.text[: first.spans[-1][1]])):
            return None
        spans = list(first.spans)
        for start, stop in itertools.pairwise([*ends, trained[-1] + 1]):
            answers = trained[bisect.bisect_left(trained, start) : bisect.bisect_left(trained, stop)]
            stretch = alone(opening + messages[start:stop], [index - start + len(opening) for index in answers])
            if not stretch or not stretch.text.startswith(opening_text):
                return None
            if not whole.text.startswith(stretch.text[len(opening_text) : stretch.spans[-1][1]], spans[-1][1]):
                return None
            shift = spans[-1][1] - len(opening_text)
            spans += [(begin + shift, end + shift) for begin, end in stretch.spans]
        return Rendered(whole.text, spans) if spans[-len(whole.spans) :] == whole.spans else None

    def _answer_by_answer(self, conversation: Conversation) -> list[Rendered]:
        spelling, variables = self._template.fit(conversation)

        def render(messages: list[Message], prompt: bool = False, **switches: Any) -> tuple[str, list[CharacterRange]]:
            return self._template.render(messages, spelling, switches | variables, prompt)

        messages = conversation.messages
        documents = list[Rendered]()
        for index in reversed(conversation.trained):
            text, spans = self._answer(render, messages[: index + 1])
            needed = text[: spans[-1][1]]
            if not documents and index + 1 < len(messages) and (whole := render(messages)[0]).startswith(needed):
                text = whole
            host = next((each for each in documents if each.text.startswith(needed)), None)
            if host is None:
                host = Rendered(text, [])
                documents.append(host)
            host.spans[:0] = [(start, self._through_special(host.text, start, end)) for start, end in spans]
        if not self._special.search(documents[0].text, *documents[0].spans[-1]):
            self._notes.add("no special token at the end of an answer, so generation will not stop by itself")
        if len(documents) > 1:
            self._notes.add(SPLIT)
        return documents[::-1]

    def _answer(self, plain_render: Render, messages: list[Message]) -> Rendered:
        """Render the last message as an answer, after the prompt for it."""
        before = messages[:-1]
        thinks = has_reasoning(messages[-1])
        render = plain_render
        (through, blocks), (prompt, earlier) = render(messages), _prompt(render, before)
        if prompt and not through.startswith(prompt):  # the prompt may open or close a thought, by a switch

            def switched(*arguments: Any, **options: Any) -> tuple[str, list[CharacterRange]]:
                return plain_render(*arguments, **options, **thinking_switches(thinks))

            if (other := _prompt(switched, before))[0] != prompt and switched(messages)[0].startswith(other[0]):
                render = switched
                (through, blocks) = switched(messages)
                (prompt, earlier) = other
        head, found, tail = render([*before, _BLANK_ANSWER])[0].rpartition(_MARKER)
        if not found and len(around := re.split(f"(?i){_MARKER}", tail)) == 2:  # it changed the marker's letter case
            head, tail = around
        elif not found:
            raise TemplateMismatch(
                f"the chat template hides where message {len(messages)} lies; set data.chat_template to another"
            )
        content_start = _length_of_common_start(head, through)
        opens_an_answer = bool(prompt) and prompt != render(before)[0]
        cut = self._end_of_prompt(render, messages, prompt, through)
        if cut is None and opens_an_answer and not thinks and not _OPEN_THOUGHT.search(prompt):
            cut = content_start  # the prompt adds something complete, such as an empty thought
        if cut is None:
            if opens_an_answer:
                self._notes.add("answers that lack what the template's generation prompt ends with")
            cut = 0
            prompt = ""
            opens_an_answer = False
        elif not through.startswith(prompt):
            self._notes.add("the context as the template renders it for generation")
        start = cut if opens_an_answer else max(cut, content_start)
        if blocks[len(earlier) :]:
            spans = [(max(begin, cut), end) for begin, end in blocks[len(earlier) :] if end > cut]
        else:
            after_closing = tail[len(self._closing(tail)) :]
            end = len(through) - len(after_closing) if through.endswith(after_closing) else len(through.rstrip())
            spans = [(start, max(start, end))]
        shift = len(prompt) - cut
        return Rendered(prompt + through[cut:], [(a + shift, b + shift) for a, b in spans or [(cut, cut)]])

    def _end_of_prompt(self, render: Render, messages: list[Message], prompt: str, through: str) -> int | None:
        """Return where in `through` the prompt would end, although what comes earlier may be rendered differently."""
        if not prompt or through.startswith(prompt):
            return len(prompt) or None
        *earlier, previous, answer = messages
        marked = [*earlier, previous | {"content": previous["content"] + _MARKER}]
        _, in_prompt, opening = _prompt(render, marked)[0].rpartition(_MARKER)
        _, in_through, rest = render([*marked, answer])[0].rpartition(_MARKER)
        if in_prompt and in_through and rest.startswith(opening) and through.endswith(rest):
            return len(through) - len(rest) + len(opening)
        return None

    def _through_special(self, text: str, start: int, end: int) -> int:
        """Extend a turn over the special token that closes it, if it has none yet."""
        said = text[start:end].rstrip()
        if any(found.end() == len(said) for found in self._special.finditer(said)):
            return end
        found = self._special.search(text, end)
        return found.end() if found and not text[end : found.start()].strip() else end

    def _closing(self, tail: str) -> str:
        """Return the part of the text after a conversation's last answer that a model must say to end its turn."""
        found = self._special.search(tail)
        return tail[: found.end()] if found else tail.rstrip() or tail


def _length_of_common_start(text: str, other: str) -> int:
    """Count the characters that both begin with. `commonprefix` is a loop in Python, so the usual case comes first."""
    return len(text) if other.startswith(text) else len(os.path.commonprefix([text, other]))  # noqa: RUF071


def _prompt(render: Render, messages: list[Message]) -> tuple[str, list[CharacterRange]]:
    """Render the prompt for the next answer.

    It is empty where the template cannot render one, as for an answer that opens a conversation.
    """
    try:
        return render(messages, prompt=True) if messages else ("", [])
    except TemplateMismatch:
        return "", []
