"""Rendering a conversation, and finding which of its characters the assistant says."""

from __future__ import annotations

import re

import jinja2

from packtrain.data.records import Conversation
from packtrain.data.tokenizer import Codec
from packtrain.errors import InputError

Span = tuple[int, int]
_MARKER = "\ue000packtrain\ue001"


class TemplateMismatch(Exception):
    """The template cannot render this conversation, or hides where the assistant speaks."""


class ChatRenderer:
    def __init__(self, codec: Codec) -> None:
        if not codec.template:
            raise InputError(
                "the data holds conversations but the tokenizer has no chat template; "
                "set data.chat_template, or use a model.tokenizer that has one"
            )
        self._codec = codec
        self._has_markers = bool(re.search(r"\{%[-+]?\s*generation\s*[-+]?%\}", codec.template))
        added = codec.tokenizer.get_added_tokens_decoder().values()
        specials = sorted((token.content for token in added if token.special), key=len, reverse=True)
        self._special = re.compile("|".join(map(re.escape, specials)) or "(?!)")

    def __call__(self, messages: Conversation) -> tuple[str, list[Span]]:
        """The text, and the spans of the assistant's turns with their ends of turn."""
        text, spans = self._render(messages, markers=self._has_markers)
        if self._has_markers:
            return text, [(start, self._through_special(text, start, end)) for start, end in spans]
        return text, self._by_substitution(messages, text) or self._by_prefixes(messages, text)

    def _render(self, messages: Conversation, markers: bool = False, prompt: bool = False) -> tuple[str, list[Span]]:
        from transformers.utils.chat_template_utils import render_jinja_template

        try:
            texts, spans = render_jinja_template(
                [messages],
                chat_template=self._codec.template,
                return_assistant_tokens_mask=markers,
                add_generation_prompt=prompt,
                **self._codec.specials,
            )
        except jinja2.TemplateSyntaxError as error:
            raise InputError(f"data.chat_template, line {error.lineno}: {error.message}") from None
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise TemplateMismatch(f"the chat template refuses the conversation: {error}") from None
        return texts[0], spans[0] if markers else []

    def _through_special(self, text: str, start: int, end: int) -> int:
        """Extend a turn over the special token that closes it, if it has none yet."""
        said = text[start:end].rstrip()
        if any(found.end() == len(said) for found in self._special.finditer(said)):
            return end
        found = self._special.search(text, end)
        return found.end() if found and not text[end : found.start()].strip() else end

    def _closing(self, tail: str) -> str:
        """Of what follows a conversation's last answer, the part that a model must say to end its turn."""
        found = self._special.search(tail)
        return tail[: found.end()] if found else tail.rstrip() or tail

    def _by_substitution(self, messages: Conversation, text: str) -> list[Span] | None:
        """Render with a marker for each answer; the pieces between markers then locate the real answers."""
        answers = [turn for turn in messages if turn["role"] == "assistant"]
        if not answers or any("tool_calls" in turn for turn in answers):
            return None
        marked = [turn | {"content": _MARKER} if turn["role"] == "assistant" else turn for turn in messages]
        first, *pieces = self._render(marked)[0].split(_MARKER)
        if len(pieces) != len(answers) or not text.startswith(first):
            return None
        last = max(index for index, turn in enumerate(marked) if turn["role"] == "assistant")
        tail = pieces[-1] if last == len(marked) - 1 else self._render(marked[: last + 1])[0].rpartition(_MARKER)[2]
        closing, spans, start = self._closing(tail), [], len(first)
        for turn, piece in zip(answers, pieces, strict=True):
            content = turn["content"]
            forms = (content, content.strip(), content.rstrip(), content.lstrip())
            said = next((form for form in forms if text.startswith(form + piece, start)), None)
            if said is None:
                return None
            end = start + len(said)
            closed = end + len(closing) if piece.startswith(closing) else self._through_special(text, end, end)
            spans.append((start, closed))
            start = end + len(piece)
        return spans

    def _by_prefixes(self, messages: Conversation, text: str) -> list[Span]:
        """For templates that rewrite answers: a turn is what rendering it adds to the prompt for it."""
        spans = []
        for index, turn in enumerate(messages):
            if turn["role"] == "assistant":
                before = self._render(messages[:index], prompt=True)[0] if index else None
                through = self._render(messages[: index + 1])[0].rstrip()
                if before is None or not (through.startswith(before) and text.startswith(through)):
                    raise TemplateMismatch(
                        f"the chat template hides where message {index + 1} lies; "
                        "set data.chat_template to one with {% generation %} markers"
                    )
                spans.append((len(before), len(through)))
        return spans
