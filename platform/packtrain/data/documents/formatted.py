"""Conversations that already hold their chat template's tokens, and must not get them twice."""

from __future__ import annotations

import re
from dataclasses import replace

from packtrain.data.documents.records import Conversation

WHOLE = "records that are already in the chat template's format, and are trained as they stand"
ENDED = "answers that bring their own end-of-turn token, which is trained once"
INSIDE = "the chat template's own tokens inside messages, where they stay; look at them with `packtrain data show`"


class Frame:
    """The special tokens that a template puts around a plain question and its answer."""

    def __init__(self, tokens: list[str], closing: str | None) -> None:
        self._any = re.compile("|".join(map(re.escape, tokens)) or "(?!)")
        self._closing = closing

    def is_in(self, conversation: Conversation) -> bool:
        return any(self._any.search(message["content"]) for message in conversation.messages)

    def is_around(self, conversation: Conversation) -> bool:
        """Whether it is a prompt that went through the template, and the text that follows that."""
        roles = [message["role"] for message in conversation.messages]
        prompt = conversation.messages[0]["content"]
        is_one_exchange = roles == ["user", "assistant"] and not conversation.variables
        is_text = conversation.messages[-1].keys() == {"role", "content"}
        return is_one_exchange and is_text and bool(self._any.match(prompt.lstrip()))

    def without_the_endings(self, conversation: Conversation) -> Conversation:
        def opened(text: str) -> str:
            is_closed = self._closing and text.rstrip().endswith(self._closing)
            return text.rstrip().removesuffix(self._closing or "") if is_closed else text

        messages = [each | {"content": opened(each["content"])} for each in conversation.messages]
        return replace(conversation, messages=messages)

    def as_it_stands(self, conversation: Conversation) -> tuple[str, str]:
        """The prompt, and the answer with one end-of-turn token."""
        answer = self.without_the_endings(conversation).messages[1]["content"]
        return conversation.messages[0]["content"], answer + (self._closing or "")
