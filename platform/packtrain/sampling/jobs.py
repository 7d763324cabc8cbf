"""What an engine is asked to generate, and what it returns. This module imports no torch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import xxhash
from tokenizers import Tokenizer


@dataclass(frozen=True)
class Job:
    """One prompt, which gets an answer for each seed. An answer's random numbers depend on its seed alone."""

    prompt: tuple[int, ...]
    max_tokens: int
    end_tokens: frozenset[int]
    stop: tuple[str, ...] = ()
    temperature: float = 0.0  # 0 always takes the likeliest token
    seeds: tuple[int, ...] = (0,)

    def is_finished_by(self, tokens: Sequence[int], tokenizer: Tokenizer) -> bool:
        """Return whether the last of an answer's tokens is an end token, or completes one of the stop texts."""
        if tokens[-1] in self.end_tokens:
            return True
        if not self.stop:
            return False
        # A token has at least one byte. One more is decoded, since a tokenizer may drop the first one's leading space.
        longest = max(len(text.encode()) for text in self.stop)
        tail = tokenizer.decode(list(tokens[-longest - 1 :]), skip_special_tokens=False)
        return any(text in tail for text in self.stop)

    def text_of(self, tokens: Sequence[int], tokenizer: Tokenizer) -> str:
        """Decode an answer, up to its end token or its first stop text."""
        said = tokens[:-1] if tokens and tokens[-1] in self.end_tokens else tokens
        text = tokenizer.decode(list(said), skip_special_tokens=False)
        return text[: min((text.index(each) for each in self.stop if each in text), default=None)]


class Answer(NamedTuple):
    tokens: list[int]  # with the end token, or through the token that completes a stop text
    logprobs: list[float]  # of each token, at the job's temperature; a greedy answer's are at temperature 1
    finished: bool  # false if `max_tokens` cut it off


def seeds_for(count: int, *keys: object) -> tuple[int, ...]:
    """Return `count` seeds that depend on these keys alone."""
    base = xxhash.xxh3_64_intdigest(repr(keys).encode())
    return tuple(xxhash.xxh3_64_intdigest(b"%d" % number, base) >> 1 for number in range(count))
