"""Keeping a control token such as `<|im_end|>` inside a message as text, so that it cannot end the turn or forge one.

Before the template renders a conversation, each such token in it is replaced with a placeholder. So every control token
in the rendered text is the template's own. `encode_rendered` then puts the spelling back, and tokenises it as text.
Transformers' `sanitize_control_tokens` cannot serve, since it gives no offsets from which to find the answers.
"""

from __future__ import annotations

import bisect
import functools
import re
import secrets
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from tokenizers import AddedToken, Encoding, Tokenizer

from packtrain.data.documents.records import Conversation
from packtrain.data.documents.template import CharacterRange
from packtrain.data.documents.tokenizer import Codec, any_of

AS_TEXT = (
    "special tokens inside messages, which are trained as the text that spells them; list any that is meant as a token "
    "in model.add_tokens"
)
THINKING = ("<think>", "</think>")
# Digits pass unchanged through a template's filters. No record can hold these, and no result depends on them.
_PLACEHOLDER, _STAND_IN = (f"{secrets.randbelow(10**24):024d}" for _ in range(2))
_ID_DIGITS = 8


class Shield:
    """Replaces the control tokens in a conversation with placeholders.

    `of_turns` are the tokens that the template writes around a plain question and its answer. Those, and the tokens
    that begin, end and pad a text, are text in any message. Other special tokens are text too, except in an answer,
    where they are what the model is to say, and except those that `model.add_tokens` lists.
    """

    def __init__(self, codec: Codec, of_turns: Collection[str]) -> None:
        self._ids = codec.added_ids
        always = {*of_turns, *codec.specials.values()} - {*THINKING} & {*codec.added_ids}
        elsewhere = {*codec.special_tokens.values()} - {*codec.declared_tokens} & {*codec.added_ids}
        is_on = codec.defaults_version > 1
        self._in_an_answer = any_of(always if is_on else ())
        self._elsewhere = any_of(always | elsewhere if is_on else ())

    def __call__(self, conversation: Conversation) -> Conversation:
        messages = [
            self._shielded(each, self._in_an_answer if each["role"] == "assistant" else self._elsewhere)
            for each in conversation.messages
        ]
        return replace(
            conversation, messages=messages, variables=self._shielded(conversation.variables, self._elsewhere)
        )

    def in_an_answer(self, text: str) -> str:
        return self._shielded(text, self._in_an_answer)

    def _shielded(self, value: Any, tokens: re.Pattern[str]) -> Any:
        if isinstance(value, str):
            return tokens.sub(lambda found: _marked(_PLACEHOLDER, self._ids[found[0]]), value)
        if isinstance(value, Mapping):
            return {self._shielded(key, tokens): self._shielded(each, tokens) for key, each in value.items()}
        return [self._shielded(each, tokens) for each in value] if isinstance(value, list) else value


def _marked(mark: str, token_id: int) -> str:
    return f"{mark}{token_id:0{_ID_DIGITS}d}"


def has_placeholders(text: str) -> bool:
    return _PLACEHOLDER in text


class Encoded(NamedTuple):
    ids: np.ndarray
    offsets: list[CharacterRange]  # of each token
    spans: list[CharacterRange]  # of what is trained, in the same text as the offsets

    @classmethod
    def of(cls, encoding: Encoding, spans: list[CharacterRange]) -> Encoded:
        return cls(np.array(encoding.ids, np.uint32), encoding.offsets, spans)


def encode_rendered(codec: Codec, text: str, spans: list[CharacterRange]) -> Encoded:
    """Tokenise a rendered conversation, with each placeholder as the text that it replaced.

    The whole text goes through a tokenizer that knows the added tokens only under stand-in names. That leaves the
    rest of the text with the very tokens that it would otherwise get.
    """
    tokenizer, real_ids = _with_stand_ins(codec.definition)
    pattern = re.compile(rf"{_PLACEHOLDER}(\d{{{_ID_DIGITS}}})|{codec.any_added_token.pattern}")
    spellings = {number: token for token, number in codec.added_ids.items()}
    ends: list[int] = []
    shifts = [0]

    def exchanged(found: re.Match[str]) -> str:
        new = spellings[int(found[1])] if found[1] else _marked(_STAND_IN, codec.added_ids[found[0]])
        ends.append(found.end())
        shifts.append(shifts[-1] + len(new) - len(found[0]))
        return new

    encoding = tokenizer.encode(pattern.sub(exchanged, text), add_special_tokens=False)
    moved = [(a + shifts[bisect.bisect(ends, a)], b + shifts[bisect.bisect(ends, b)]) for a, b in spans]
    return Encoded(np.array([real_ids.get(each, each) for each in encoding.ids], np.uint32), encoding.offsets, moved)


@functools.lru_cache(maxsize=1)
def _with_stand_ins(definition: str) -> tuple[Tokenizer, dict[int, int]]:
    """Return the tokenizer for `encode_rendered`, and the real id of each of its stand-ins."""
    tokenizer = Tokenizer.from_str(definition)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    added = {number: token for number, token in tokenizer.get_added_tokens_decoder().items() if token.content.strip()}

    def like(token: AddedToken, content: str, special: bool) -> AddedToken:
        return AddedToken(
            content, lstrip=token.lstrip, rstrip=token.rstrip, normalized=token.normalized, special=special
        )

    tokenizer.add_special_tokens([like(token, token.content, True) for token in added.values()])
    tokenizer.add_tokens([like(token, _marked(_STAND_IN, number), False) for number, token in added.items()])
    tokenizer.encode_special_tokens = True
    ids = tokenizer.get_vocab()
    return tokenizer, {ids[_marked(_STAND_IN, number)]: number for number in added}
