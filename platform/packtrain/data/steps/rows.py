"""The rows of one step or one request for scores, as tokens."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from packtrain.data.documents.marks import UNTRAINED
from packtrain.data.order.samples import Rows
from packtrain.data.steps.settings import StepSettings
from packtrain_models.config import IGNORE
from packtrain_models.forest import SortedSequences, sort_sequences
from packtrain_models.image_marks import IMAGE, is_image, length_with_whole_images


@dataclass(frozen=True)
class StepRows:
    """The documents of a step, end to end.

    A row gives one document, unless it is a preference pair or its chat template splits it.
    """

    tokens: np.ndarray  # uint32, with the mark `UNTRAINED` on each that is no target, as a document's first never is
    lengths: np.ndarray  # of each document
    rows: np.ndarray  # of each document, the index of the row that it came from
    numbers: dict[str, np.ndarray]  # by name, in fp32, one for each token
    pairs: bool = False  # whether each two documents are a chosen and a rejected answer
    settings: StepSettings = field(default_factory=StepSettings)

    @property
    def count(self) -> int:
        return int(self.rows[-1]) + 1

    @functools.cached_property
    def starts(self) -> np.ndarray:
        return self.lengths.cumsum() - self.lengths

    @property
    def ids(self) -> np.ndarray:
        return (self.tokens & ~UNTRAINED).astype(np.int64)

    @property
    def is_trained(self) -> np.ndarray:
        return self.tokens < UNTRAINED

    @property
    def labels(self) -> np.ndarray:
        """Each position's target, which is the token after it."""
        return np.roll(np.where(self.is_trained, self.ids, IGNORE), -1)

    @property
    def positions(self) -> np.ndarray:
        return np.arange(len(self.tokens)) - self.starts.repeat(self.lengths)

    @property
    def sides(self) -> int:
        """The number of documents in a sample, which is what stays together in a micro-batch."""
        return 2 if self.pairs else 1

    @property
    def sample_lengths(self) -> np.ndarray:
        return self.lengths.reshape(-1, self.sides).sum(1)

    def documents_of(self, samples: Sequence[int]) -> np.ndarray:
        return (np.array(samples, np.int64)[:, None] * self.sides + np.arange(self.sides)).ravel()

    def places_of(self, samples: Sequence[int]) -> np.ndarray:
        """Return the positions of these samples' tokens, in the samples' order."""
        documents = self.documents_of(samples)
        lengths = self.lengths[documents]
        return np.arange(lengths.sum()) + (self.starts[documents] - (lengths.cumsum() - lengths)).repeat(lengths)

    def take(self, samples: Sequence[int]) -> StepRows:
        documents = self.documents_of(samples)
        places = self.places_of(samples)
        numbers = {name: values[places] for name, values in self.numbers.items()}
        return StepRows(self.tokens[places], self.lengths[documents], self.rows[documents], numbers, self.pairs)

    @property
    def first_sides(self) -> StepRows:
        """The first document of each sample, without any numbers."""
        return replace(self, numbers={}, pairs=False).take(range(0, len(self.lengths), self.sides))

    def sorted(self, prefix_limit: int | None) -> SortedSequences:
        """Sort the documents by their tokens, and find the prefixes that they share."""
        return sort_sequences(self.ids, self.lengths.tolist(), prefix_limit)

    @classmethod
    def of_samples(cls, rows: Rows) -> StepRows:
        """Return the documents of some samples of the corpus, without their numbers."""
        marked = rows.input_ids.astype(np.uint32) | np.where(np.roll(rows.labels, 1, 1) == IGNORE, UNTRAINED, 0)
        lengths = np.array([each.length for row in rows.documents for each in row], np.int64)
        ends = (row[-1].start + row[-1].length for row in rows.documents)
        tokens = np.concatenate([row[:end] for row, end in zip(marked, ends, strict=True)]).astype(np.uint32)
        tokens[lengths.cumsum() - lengths] |= UNTRAINED
        return cls(tokens, lengths, np.arange(len(lengths)), {})

    def mismatched(self, longest: int) -> StepRows | None:
        """Return each prompt with the answer of the document before it, cut to `longest` tokens.

        A prompt ends at its document's first trained token. The result is None unless two documents have an answer.
        """
        documents = (each for each in self.by_document(self.tokens) if each.min() < UNTRAINED)
        parts = [np.split(each, [(each < UNTRAINED).argmax()]) for each in documents]
        if len(parts) < 2:
            return None
        joined = [np.concatenate((prompt, parts[at - 1][1]))[:longest] for at, (prompt, _) in enumerate(parts)]
        joined = [each[: length_with_whole_images(each)] for each in joined]
        return StepRows(np.concatenate(joined), np.array(list(map(len, joined))), np.arange(len(joined)), {})

    def to_be_scored(self, every_token: bool) -> StepRows:
        """Return the rows as plain documents, in which either the trained tokens or all tokens are scored."""
        tokens = self.tokens
        if every_token:
            tokens = np.where(is_image(tokens), tokens, tokens & ~UNTRAINED)
            tokens[self.starts] |= UNTRAINED
        return replace(self, tokens=tokens, numbers={}, pairs=False)

    def by_document(self, values: np.ndarray) -> list[np.ndarray]:
        return np.split(values, self.starts[1:])

    def problem(self, seq_len: int, vocab_size: int) -> str | None:
        """Return why a model cannot take these rows, or None if it can."""
        if len(long := np.flatnonzero(self.sample_lengths > seq_len)):
            return (
                f"row {self.rows[long[0] * self.sides]} has {self.sample_lengths[long[0]]:,} tokens but data.seq_len "
                f"is {seq_len:,}; shorten it, or raise data.seq_len"
            )
        largest = np.maximum.reduceat(np.where(self.ids // IMAGE == 1, 0, self.ids), self.starts)
        if len(beyond := np.flatnonzero(largest >= vocab_size)):
            return (
                f"row {self.rows[beyond[0]]}: token id {largest[beyond[0]]} is beyond the model's vocabulary of "
                f"{vocab_size}; use the model's own tokenizer"
            )
        return None
