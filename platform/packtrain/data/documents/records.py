"""Records as readers give them, and the documents that they become."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

MAX_RECORD = 1 << 24  # characters
TOO_LARGE = f"the record is longer than the limit of {MAX_RECORD:,} characters; split it"

Message = dict[str, Any]  # as chat templates take it


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    trained: list[int]  # the indices of the answers to train
    variables: dict[str, Any] = field(default_factory=dict)  # for the template: tools, documents and so on
    # When the contents may be run together as they are, with no template.
    as_plain_text: Literal["never", "without a template", "always"] = "never"


@dataclass(frozen=True)
class MaskedTokens:
    """Token ids of which some are not trained, or that came with padding."""

    tokens: np.ndarray  # with the cache's flag on each that is not trained
    padding: tuple[int, int] = (0, 0)  # the record's ids before these, and after them


@dataclass(frozen=True)
class Pair:
    """Two conversations with one prompt. Their `trained` answers are those that are scored."""

    chosen: Conversation
    rejected: Conversation


Document = str | np.ndarray | MaskedTokens | Conversation | Pair
# By the objective's name for each, a record's numbers in fp32: a single one, or one for each of its document's tokens.
Numbers = dict[str, np.ndarray]


@dataclass(frozen=True)
class Broken:
    """A record that cannot be read. If `final` is set, nothing after it in the file can be read either."""

    problem: str
    final: bool = False


@dataclass(frozen=True)
class Skipped:
    """A record that is sound, and holds nothing to train."""

    reason: str


class LineCount:
    """Ends the records of a range whose lines are numbered from its own start. Its row is their count."""


class WrittenNumber(str):
    """A JSON number with a fraction, as it was written, so that the text 1.50 does not become 1.5."""

    __slots__ = ()


Records = Iterator[tuple[int, Any]]  # each record with its line or row, from 1; a record may be Broken


def fold(name: Any) -> str:
    return str(name).strip().casefold()
