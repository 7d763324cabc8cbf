"""Reading samples from the cache. This is all of the data pipeline that a rank runs."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from packtrain.data.cache.files import ENTRY, PART, TOKENS_START
from packtrain.data.cache.token_files import TokenFiles
from packtrain.data.documents.marks import UNTRAINED, cut_pair
from packtrain.data.order.plan import DataPhase, DataPlan, Needed, Packing
from packtrain_models.config import IGNORE
from packtrain_models.image_marks import images_in, length_with_whole_images

_START = np.dtype("<i8")
_WINDOW = 512  # entries of `starts` in one read
_REQUESTS_AT_ONCE = 32


class PackedDocument(NamedTuple):
    """A document, or a piece of one, in a row."""

    source: int
    file: int
    row: int
    start: int
    length: int
    answer: str | None = None  # in a preference pair: chosen or rejected


@dataclass(frozen=True)
class Rows:
    """Some samples. The arrays are wider than `seq_len` if a sample's documents are, since they share prefixes."""

    seq_len: int
    input_ids: np.ndarray  # [rows, width]
    labels: np.ndarray
    position_ids: np.ndarray
    documents: list[list[PackedDocument]]
    names: list[str | None]  # of each row's source
    samples: list[tuple[str, int]]  # each row's packing, and its number there
    numbers: np.ndarray  # [rows, width, the objective's fields], each at the place of its token's label

    def part(self, start: int, stop: int) -> Rows:
        """Return these rows, as wide as they would be if they had been read alone."""
        documents = self.documents[start:stop]
        cut = slice(start, stop), slice(max([self.seq_len, *(row[-1].start + row[-1].length for row in documents)]))
        tokens = self.input_ids[cut], self.labels[cut], self.position_ids[cut]
        return Rows(
            self.seq_len, *tokens, documents, self.names[start:stop], self.samples[start:stop], self.numbers[cut]
        )

    @property
    def tokens(self) -> int:
        return sum(document.length for row in self.documents for document in row)


class Outline(NamedTuple):
    """What a row's cost depends on, as far as the tables tell it without the tokens."""

    lengths: list[int]  # of its documents, and of any padding
    trained: int  # the tokens from each document's first target on
    shared: list[int]  # the lengths of the prefixes that documents take from earlier ones


class _Piece(NamedTuple):
    """The part of a document that lies in one row."""

    packing: Packing
    entry: np.void
    skip: int  # its tokens that earlier samples hold
    at: int
    limit: int  # where the next document begins

    @property
    def length(self) -> int:
        """The tokens that it gives the row."""
        rest = int(self.entry["length"]) - self.skip
        return rest if self.packing.has_trees else min(rest, self.limit - self.at)


class Samples:
    def __init__(self, plan: DataPlan, root: Path) -> None:
        self.plan = plan
        self._files = TokenFiles(root, plan.store, plan.disk_budget_gb)
        self._threads = ThreadPoolExecutor(_REQUESTS_AT_ONCE)

    def _table(self, packing: Packing, name: str, dtype: np.dtype, start: int, stop: int) -> np.ndarray:
        data = self._files.read(
            f"packings/{packing.key}/{name}", start * dtype.itemsize, (stop - start) * dtype.itemsize
        )
        return np.frombuffer(data, dtype)

    def locate(self, index: int) -> tuple[int, int]:
        """Return the source of the run's sample `index`, and its number there."""
        source, _, sample = self.plan.phase_of_sample(index).locate(index, self.plan.seed)
        return source, sample

    def train(self, indices: Iterable[int]) -> Rows:
        """Read the rows of the run's samples with these numbers, which must be of one length."""
        phases = [(self.plan.phase_of_sample(index), index) for index in indices]
        seq_len = (phases[0][0] if phases else self.plan.phases[0]).seq_len
        return self._rows(seq_len, [phase.locate(index, self.plan.seed) for phase, index in phases])

    def outlines(self, indices: Iterable[int]) -> list[Outline]:
        """Return the outlines of the run's samples with these numbers."""
        self._files.is_here.cache_clear()
        return list(self._each_of(self._outline, indices))

    def image_tokens(self, indices: Iterable[int]) -> list[int]:
        """Return how many tokens the distinct images have, in each of the run's samples with these numbers."""
        counts = ({span.key: span.tokens for span in images_in(row)} for row in self.train(indices).input_ids)
        return [sum(by_image.values()) for by_image in counts]

    def _outline(self, index: int) -> Outline:
        phase = self.plan.phase_of_sample(index)
        lengths = []
        trained = 0
        shared = []
        for piece in self._pieces(phase.seq_len, phase.locate(index, self.plan.seed)):
            sides = 2 if piece.packing.pairs else 1
            lengths += [piece.length // sides] * sides
            trained += max(piece.length - sides * max(int(piece.entry["first_target"]) - piece.skip, 0), 0)
            shared.append(max(piece.length - (piece.limit - piece.at), 0))
        return Outline([*lengths, phase.seq_len - sum(lengths) + sum(shared)], trained, list(filter(None, shared)))

    @property
    def _each_of(self) -> Any:
        """The `map` to read with. It runs in threads if the reads may wait for an object store."""
        return self._threads.map if self._files.is_remote and self._files.has_fetched else map

    def validation(self, indices: Iterable[int], phase: DataPhase | None = None) -> Rows:
        """Read the rows of these validation samples, by default at the first phase's length."""
        phase = phase or self.plan.phases[0]
        ends = np.cumsum([0, *(packing.samples for packing in phase.validation)])
        sources = [(int(np.searchsorted(ends, index, "right")) - 1, index) for index in indices]
        return self._rows(phase.seq_len, [(n, phase.validation[n], index - int(ends[n])) for n, index in sources])

    def of_packing(self, needed: Needed, indices: Iterable[int]) -> Rows:
        return self._rows(needed.phase.seq_len, [(0, needed.packing, int(needed.samples[index])) for index in indices])

    def _starts(self, packing: Packing, begin: int, size: int) -> tuple[int, np.ndarray]:
        """Find the first document of the sample at `begin`, and where each of the sample's documents starts.

        Documents lie in a random order, so a position is a good guide to a place in the table, and few reads find it.
        """
        low, high = (0, 0), (packing.documents, packing.samples * size)  # places, with their positions
        mean = high[1] / high[0]
        guess = int(begin / mean)
        for attempt in itertools.count():
            first = max(min(guess - _WINDOW // 2, high[0] - _WINDOW), low[0])
            starts = self._table(packing, "starts", _START, first, min(first + _WINDOW, packing.documents))
            if starts[0] > begin:
                high = nearest = first, int(starts[0])
            elif starts[-1] <= begin and first + len(starts) < high[0]:
                low = nearest = first + len(starts) - 1, int(starts[-1])
            else:
                break
            guess = nearest[0] + int((begin - nearest[1]) / mean) if attempt < 8 else (low[0] + high[0]) // 2
        while starts[-1] < begin + size and (end := first + len(starts)) < packing.documents:
            starts = np.append(
                starts, self._table(packing, "starts", _START, end, min(end + _WINDOW, packing.documents))
            )
        skipped = int(np.searchsorted(starts, begin, "right")) - 1
        return first + skipped, starts[skipped : np.searchsorted(starts, begin + size)]

    def _pieces(self, size: int, wanted: tuple[int, Packing, int]) -> list[_Piece]:
        _, packing, sample = wanted
        first, starts = self._starts(packing, sample * size, size)
        places = (starts - sample * size).tolist()
        entries = self._table(packing, "entries", ENTRY, first, first + len(places))
        found = zip(entries, places, [*places[1:], size], strict=True)
        return [_Piece(packing, entry, max(-at, 0), max(at, 0), limit) for entry, at, limit in found]

    def _tokens(self, piece: _Piece) -> np.ndarray:
        """Read a piece's tokens, as [tokens, 1 + numbers].

        One token past its room, if the document has it, is the last position's target.
        """
        packing = piece.packing
        entry = piece.entry
        number = int(piece.entry["part"])
        key, width = self._table(packing, "parts", PART, number, number + 1)[0].item()
        count = int(entry["length"]) - piece.skip
        count = count if packing.pairs else max(min(count, piece.length + 1), 0)
        offset = TOKENS_START + (int(entry["offset"]) + piece.skip) * width
        data = self._files.read(f"parts/{key.hex()}.npy", offset, count * width)
        return np.frombuffer(data, f"<u{min(width, 4)}").reshape(count, 1 + len(self.plan.fields))

    def _rows(self, size: int, wanted: list[tuple[int, Packing, int]]) -> Rows:
        self._files.is_here.cache_clear()
        map_in_threads = self._each_of
        pieces = list(map_in_threads(functools.partial(self._pieces, size), wanted))
        contents = map_in_threads(self._tokens, itertools.chain(*pieces))
        width = max([size, *(sum(piece.length for piece in row) for row in pieces)])
        shape = (len(wanted), width)
        names = [packing.name for _, packing, _ in wanted]
        ids = np.zeros(shape, np.int64)
        positions = np.zeros(shape, np.int64)
        numbers = np.zeros((*shape, len(self.plan.fields)), np.float32)
        places = [(each.key, n) for _, each, n in wanted]
        rows = Rows(size, ids, np.full(shape, IGNORE, np.int64), positions, [], names, places, numbers)
        for row, (source, packing, _) in enumerate(wanted):
            rows.documents.append([])
            end = 0
            for (_, entry, _, at, limit), stored in zip(pieces[row], contents, strict=False):
                at, limit = (end, width) if packing.has_trees else (at, limit)
                for answer, piece in _sides(stored[:, 0], size) if packing.pairs else [(None, stored[:, 0])]:
                    tokens = np.asarray(piece, np.int64)
                    tokens = tokens[: length_with_whole_images(tokens)]  # truncation never cuts an image in two
                    end = min(at + len(tokens), limit)
                    rows.input_ids[row, at:end] = tokens[: end - at] & ~UNTRAINED
                    rows.labels[row, at : at + len(tokens) - 1] = np.where(tokens[1:] < UNTRAINED, tokens[1:], IGNORE)
                    if self.plan.fields:  # those of a pair are the same for all of its tokens
                        numbers[row, at : at + len(tokens) - 1] = stored[1 : len(tokens), 1:].view(np.float32)
                    rows.position_ids[row, at:end] = np.arange(end - at)
                    document = PackedDocument(source, int(entry["file"]), int(entry["row"]), at, end - at, answer)
                    rows.documents[-1].append(document)
                    at = end
            rows.position_ids[row, end:] = np.arange(width - end)
        return rows


def _sides(stored: np.ndarray, room: int) -> list[tuple[str | None, np.ndarray]]:
    return list(zip(("chosen", "rejected"), cut_pair(np.asarray(stored), room), strict=True))
