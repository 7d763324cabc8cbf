"""Conversations that already hold their chat template's tokens, and must not get them twice."""

from __future__ import annotations

from dataclasses import replace

from packtrain.data.documents.records import Conversation
from packtrain.data.documents.tokenizer import any_of

WHOLE = "records that are already in the chat template's format, and are trained as they stand"
ENDED = "answers that bring their own end-of-turn token, which is trained once"
INSIDE = "the chat template's own tokens inside messages, where they stay; look at them with `packtrain data show`"


class Frame:
    """The control tokens that a template writes before a plain question, between it and its answer, and after that.

    `closing` is the one that ends the answer.
    """

    def __init__(self, opening: list[str], between: list[str], ending: list[str], closing: str | None) -> None:
        self.tokens = {*opening, *between, *ending}
        self._any = any_of(self.tokens)
        self._opening = any_of(opening)
        self._between = between
        self.closing = closing

    def is_in(self, conversation: Conversation) -> bool:
        return any(self._any.search(message["content"]) for message in conversation.messages)

    def is_already_templated(self, conversation: Conversation) -> bool:
        """Return whether the conversation is a prompt that went through the template already, and the text after it."""
        roles = [message["role"] for message in conversation.messages]
        prompt = conversation.messages[0]["content"]
        is_one_exchange = roles == ["user", "assistant"] and not conversation.variables
        is_text = conversation.messages[-1].keys() == {"role", "content"}
        if not (is_one_exchange and is_text and self._opening.match(prompt.lstrip())):
            return False
        # A question that only begins with a token does not go on to close its turn and to open the answer's.
        later = iter(self._any.findall(prompt + conversation.messages[1]["content"])[1:])
        return all(token in later for token in self._between)

    def without_the_endings(self, conversation: Conversation, of_any_role: bool = False) -> Conversation:
        """Remove the end-of-turn token from each answer that brings its own, since the template adds one."""

        def opened(text: str) -> str:
            is_closed = self.closing and text.rstrip().endswith(self.closing)
            return text.rstrip().removesuffix(self.closing or "") if is_closed else text

        messages = [
            each | {"content": opened(each["content"])} if of_any_role or each["role"] == "assistant" else each
            for each in conversation.messages
        ]
        return replace(conversation, messages=messages)

    def prompt_and_answer(self, conversation: Conversation) -> tuple[str, str]:
        """Return the prompt as it is, and the answer with exactly one end-of-turn token."""
        answer = self.without_the_endings(conversation).messages[1]["content"]
        return conversation.messages[0]["content"], answer + (self.closing or "")
