"""A chat template: the spelling of messages that it understands, and what it would leave out of them."""

from __future__ import annotations

import contextlib
import functools
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any, Literal

import jinja2

from packtrain.data.documents.records import Conversation, Message
from packtrain.data.documents.time_limit import OutOfTime, cpu_time_limit
from packtrain.data.images.codec import ImageCodec
from packtrain.data.images.marks import MARK, StoredImage, with_image_parts
from packtrain.errors import InputError

CharacterRange = tuple[int, int]
TEMPLATE_DATE = datetime(2024, 7, 26)  # in place of today. Llama 3's templates use this one where they have no clock
_INLINE_THOUGHT = re.compile(r"(?s)\s*<think>(.*?)</think>(.*)")
RENDER_SECONDS = 10.0
_PROBE_WORD = re.compile(r"probe\d+x\d+x")
_ARGUMENT = "probeargument"
_RESERVED = ("messages", "conversations", "chat_template", "add_generation_prompt", "return_assistant_tokens_mask")


class TemplateMismatch(Exception):
    """The template cannot render this conversation, drops a part of it, or hides where the assistant speaks."""


@dataclass(frozen=True)
class Spelling:
    arguments: Literal["as given", "mapping", "text"] = "mapping"
    inline_reasoning: bool = False  # between <think> tags in the content, and not in a field
    content_parts: bool = False

    def of(self, message: Message) -> Message:
        message = dict(message)
        if reasoning := message.pop("reasoning_content", None):
            if self.inline_reasoning:
                message["content"] = f"<think>\n{reasoning}\n</think>\n\n{message['content']}"
            else:
                message |= dict.fromkeys(("reasoning_content", "reasoning", "thinking"), reasoning)
        if "tool_calls" in message and self.arguments != "as given":
            message["tool_calls"] = [_with_arguments(call, self._respell(call)) for call in message["tool_calls"]]
        if self.content_parts:
            message["content"] = [{"type": "text", "text": message["content"]}]
        return message

    def _respell(self, call: Message) -> Any:
        arguments = call["function"]["arguments"]
        if isinstance(arguments, str):
            return arguments if self.arguments == "text" else json.loads(arguments, strict=False)
        return json.dumps(arguments, ensure_ascii=False, default=str) if self.arguments == "text" else arguments


def _with_arguments(call: Message, arguments: Any) -> Message:
    return call | {"function": call["function"] | {"arguments": arguments}}


def with_fixed_date(source: str) -> str:
    """Return the template with a `strftime_now` that gives a fixed date.

    A macro takes the place of Transformers' clock, since Transformers lets no function be passed to a template.
    """
    codes = (f"%{flag}{letter}" for letter in "aAbBcCdDeFhHIjmMpRSTuwxXyYzZ" for flag in ("", "-"))
    filters = "".join(f"|replace({code!r}, {TEMPLATE_DATE.strftime(code)!r})" for code in codes)
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro +%}" + source


def has_reasoning(message: Message) -> bool:
    return "reasoning_content" in message or "</think>" in message["content"]


class Template:
    def __init__(self, source: str, specials: Mapping[str, str], images: ImageCodec | None = None) -> None:
        self._images = images
        self.asks_for_the_date = "strftime_now" in source
        self.source = with_fixed_date(source) if self.asks_for_the_date else source
        self._specials = specials
        self.has_markers = bool(re.search(r"\{%[-+]?\s*generation\s*[-+]?%\}", source))
        self._verdicts: dict[Any, tuple[Spelling, dict[str, Any]] | str] = {}

    def _spelt(self, message: Message, spelling: Spelling) -> Message:
        """Spell a message for the template. An image is a typed part, or else the model's own marker as text."""
        if not (self._images and isinstance(message["content"], str) and MARK.search(message["content"])):
            return spelling.of(message)
        if self._takes_image_parts:
            return with_image_parts(spelling.of(message))
        marker = self._images.files.processor.written_marker
        return spelling.of(message | {"content": MARK.sub(lambda _: marker, message["content"])})

    @functools.cached_property
    def _takes_image_parts(self) -> bool:
        assert self._images is not None
        probe = with_image_parts({"role": "user", "content": f"{StoredImage('0', 1, 1).mark}Why?"})
        with contextlib.suppress(TemplateMismatch):
            return self._images.files.processor.marker in self.render([probe], Spelling(), {})[0]
        return False

    def render(
        self, messages: list[Message], spelling: Spelling, variables: Mapping[str, Any], prompt: bool = False
    ) -> tuple[str, list[CharacterRange]]:
        """Render the messages, and return the text with the spans of any {% generation %} blocks."""
        from transformers.utils.chat_template_utils import render_jinja_template

        spelt = [self._spelt(message, spelling) for message in messages]
        given = {name: value for name, value in variables.items() if name not in _RESERVED}
        try:
            with cpu_time_limit(RENDER_SECONDS):
                texts, spans = render_jinja_template(
                    [spelt],
                    chat_template=self.source,
                    return_assistant_tokens_mask=self.has_markers,
                    add_generation_prompt=prompt,
                    **{**given, **self._specials},
                )
        except OutOfTime:
            raise InputError(
                f"the chat template has not rendered one conversation after {RENDER_SECONDS:g} s, so it seems to loop; "
                "correct it, or set data.chat_template to another"
            ) from None
        except jinja2.TemplateSyntaxError as error:
            raise InputError(f"data.chat_template, line {error.lineno}: {error.message}") from None
        except Exception as error:  # a template is a program, which can fail in any way
            raise TemplateMismatch(
                f"the chat template refuses the conversation: {str(error) or type(error).__name__}"
            ) from None
        return texts[0], spans[0] if self.has_markers else []

    def fit(self, conversation: Conversation) -> tuple[Spelling, dict[str, Any]]:
        """Return the spelling and the variables with which the template drops nothing of this conversation.

        They are found once for each outline of a conversation.
        """
        probe, expected = _probe(conversation)
        settings = {name: value for name, value in conversation.variables.items() if not isinstance(value, list)}
        outline = repr((probe, conversation.trained, sorted(conversation.variables), settings))
        if outline not in self._verdicts:
            self._verdicts[outline] = self._search(replace(conversation, messages=probe), expected)
        verdict = self._verdicts[outline]
        if isinstance(verdict, str):
            raise TemplateMismatch(verdict)
        return verdict[0], verdict[1] | conversation.variables

    def _candidates(self, probe: Conversation) -> Iterator[tuple[Spelling, dict[str, Any]]]:
        has_calls = any("tool_calls" in message for message in probe.messages)
        thinks = any(map(has_reasoning, probe.messages))
        for parts in (False, True):
            for inline in (False, True) if thinks and "<think>" in self.source else (False,):
                for switches in ({}, thinking_switches(True)) if thinks else ({},):
                    yield Spelling("mapping", inline, parts), switches
                    if has_calls:
                        yield Spelling("text", inline, parts), switches

    def _search(
        self, probe: Conversation, expected: dict[int, dict[str, str]]
    ) -> tuple[Spelling, dict[str, Any]] | str:
        problems = []
        for spelling, switches in self._candidates(probe):
            variables = switches | probe.variables
            try:
                text = self._check(probe, expected, spelling, variables)
            except TemplateMismatch as error:
                problems.append(str(error))
                continue
            with contextlib.suppress(TemplateMismatch):  # where both forms come out alike, the record's own is kept
                if text == self._check(probe, expected, replace(spelling, arguments="text"), variables):
                    spelling = replace(spelling, arguments="as given") if spelling.arguments == "mapping" else spelling
            return spelling, switches
        return next((problem for problem in problems if " drops " in problem), problems[0])

    def _check(
        self, probe: Conversation, expected: dict[int, dict[str, str]], spelling: Spelling, variables: dict[str, Any]
    ) -> str:
        """Render a probe conversation, and raise if the template drops any part of it.

        An answer's parts must show when it is the last message, and all else before some answer.
        """
        seen = ""
        text = ""
        messages = probe.messages
        for index in probe.trained:
            text = self.render(messages[: index + 1], spelling, variables)[0]
            _require(expected[index], text)
            seen += text
            with contextlib.suppress(TemplateMismatch):
                seen += self.render(messages[:index], spelling, variables, prompt=True)[0] if index else ""
        earlier = (each for index in range(probe.trained[-1]) for each in expected[index].items())
        _require({word: what for word, what in earlier if "reasoning" not in what}, seen)
        if f"'{_ARGUMENT}': " in text or f'\\"{_ARGUMENT}\\"' in text or "{'type': 'text'" in text:
            raise TemplateMismatch("the chat template garbles a tool call's arguments; set another data.chat_template")
        before = messages[: probe.trained[-1]]
        for name in sorted(variables.keys() & {"tools", "documents", "controls"}):
            without = {key: value for key, value in variables.items() if key != name}
            with contextlib.suppress(TemplateMismatch):
                if self.render(before, spelling, without, True) != self.render(before, spelling, variables, True):
                    continue
                seen = ""
            if not seen:
                raise TemplateMismatch(
                    f"the chat template drops the field {name}; set data.chat_template to one that keeps it, or give "
                    f"the source `columns: {{{name}: null}}`"
                )
        return text


def thinking_switches(thinks: bool) -> dict[str, Any]:
    return {"enable_thinking": thinks, "thinking": thinks}


def _drops(what: str) -> str:
    return f"the chat template drops {what}; set data.chat_template to one that keeps it, such as chatml"


def _require(words: Mapping[str, str], text: str) -> None:
    found = set(_PROBE_WORD.findall(text.lower()))
    for word, what in words.items():
        if word not in found:
            raise TemplateMismatch(_drops(what))


def _probe(conversation: Conversation) -> tuple[list[Message], dict[int, dict[str, str]]]:
    """Replace each text of the conversation with a unique word.

    Return those messages and, by message, what each word stands for.
    """
    messages = []
    expected = {}
    for index, message in enumerate(conversation.messages[: conversation.trained[-1] + 1]):
        words: dict[str, str] = {}

        def word(what: str, index: int = index, words: dict[str, str] = words) -> str:
            words[made := f"probe{index}x{len(words)}x"] = f"{what} (message {index + 1})"
            return made

        role = message["role"]
        content = message["content"]
        inline = _INLINE_THOUGHT.fullmatch(content) if role == "assistant" else None
        kind = {"system": "the system prompt", "tool": "a tool's result"}.get(role, f"the {role}'s text")
        probe = {"role": role, "content": word(kind) if (inline[2] if inline else content).strip() else ""}
        if inline and inline[1].strip():
            probe["content"] = f"<think>\n{word('the reasoning')}\n</think>\n\n{probe['content']}"
        if "reasoning_content" in message:
            probe["reasoning_content"] = word("the reasoning")
        for call in message.get("tool_calls", ()):
            function = {"name": word("a tool call"), "arguments": {_ARGUMENT: word("a tool call's arguments")}}
            identity = {"id": "call00000"} if "id" in call else {}
            probe.setdefault("tool_calls", []).append({"type": "function", "function": function, **identity})
        probe |= {key: "call00000" for key in ("tool_call_id", "name") if key in message}
        messages.append(probe)
        expected[index] = words
    return messages, expected
