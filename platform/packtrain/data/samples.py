"""Reading samples from the cache. This is all of the data pipeline that a rank runs."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from packtrain.data.cache import ENTRY, UNTRAINED, sides_of_pair
from packtrain.data.checksums import require_intact
from packtrain.data.plan import DataPhase, DataPlan, Needed, Packing
from packtrain_models.config import IGNORE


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
    input_ids: np.ndarray  # [rows, seq_len]
    labels: np.ndarray
    position_ids: np.ndarray
    documents: list[list[PackedDocument]]
    names: list[str | None]  # of each row's source
    samples: list[tuple[str, int]]  # each row's packing, and its number there

    @property
    def tokens(self) -> int:
        return sum(document.length for row in self.documents for document in row)


class Samples:
    def __init__(self, plan: DataPlan, root: Path) -> None:
        self.plan = plan
        # A bounded number of files stay mapped, however large the corpus.
        self._map_part = functools.lru_cache(256)(lambda path: np.load(path, mmap_mode="r"))
        self._map_table = functools.cache(lambda path, dtype: np.memmap(path, dtype, "r"))
        self._checked = functools.cache(lambda name: require_intact(root / name))  # once for each batch

    def _part(self, key: str) -> np.ndarray:
        return self._map_part(self._checked(f"parts/{key}.npy"))

    def _table(self, key: str, name: str, dtype: Any) -> np.ndarray:
        return self._map_table(self._checked(f"packings/{key}/{name}"), dtype)

    def locate(self, index: int) -> tuple[int, int]:
        """The source of the run's sample `index`, and its number there."""
        source, _, sample = self.plan.phase_of_sample(index).locate(index, self.plan.seed)
        return source, sample

    def train(self, indices: Iterable[int]) -> Rows:
        """They must be of one length."""
        phases = [(self.plan.phase_of_sample(index), index) for index in indices]
        seq_len = (phases[0][0] if phases else self.plan.phases[0]).seq_len
        return self._rows(seq_len, [phase.locate(index, self.plan.seed) for phase, index in phases])

    def validation(self, indices: Iterable[int], phase: DataPhase | None = None) -> Rows:
        """By default, of the first phase."""
        phase = phase or self.plan.phases[0]
        ends = np.cumsum([0, *(packing.samples for packing in phase.validation)])
        sources = [(int(np.searchsorted(ends, index, "right")) - 1, index) for index in indices]
        return self._rows(phase.seq_len, [(n, phase.validation[n], index - int(ends[n])) for n, index in sources])

    def of_packing(self, needed: Needed, indices: Iterable[int]) -> Rows:
        return self._rows(needed.phase.seq_len, [(0, needed.packing, int(needed.samples[index])) for index in indices])

    def _rows(self, size: int, wanted: list[tuple[int, Packing, int]]) -> Rows:
        self._checked.cache_clear()
        shape, names = (len(wanted), size), [packing.name for _, packing, _ in wanted]
        ids, positions = np.zeros(shape, np.int64), np.zeros(shape, np.int64)
        rows = Rows(
            ids, np.full(shape, IGNORE, np.int64), positions, [], names, [(each.key, n) for _, each, n in wanted]
        )
        for row, (source, packing, sample) in enumerate(wanted):
            begin, starts = sample * size, self._table(packing.key, "starts", "<i8")
            low, high = np.searchsorted(starts, begin, "right") - 1, np.searchsorted(starts, begin + size)
            limits = [*(starts[low + 1 : high] - begin).tolist(), size]  # where the next document begins
            rows.documents.append([])
            end = 0
            entries = self._table(packing.key, "entries", ENTRY)[low:high]
            for start, entry, limit in zip(starts[low:high], entries, limits, strict=True):
                skip, at = max(begin - int(start), 0), max(int(start) - begin, 0)
                offset, length = int(entry["offset"]), int(entry["length"])
                stored = self._part(packing.parts[entry["part"]])[offset + skip : offset + length]
                # One token past its room, if the document has it, is the last position's target.
                for answer, piece in _sides(stored, size) if packing.pairs else [(None, stored[: limit - at + 1])]:
                    tokens = np.asarray(piece, np.int64)
                    end = min(at + len(tokens), limit)
                    rows.input_ids[row, at:end] = tokens[: end - at] & ~UNTRAINED
                    rows.labels[row, at : at + len(tokens) - 1] = np.where(tokens[1:] < UNTRAINED, tokens[1:], IGNORE)
                    rows.position_ids[row, at:end] = np.arange(end - at)
                    document = PackedDocument(source, int(entry["file"]), int(entry["row"]), at, end - at, answer)
                    rows.documents[-1].append(document)
                    at = end
            rows.position_ids[row, end:] = np.arange(size - end)
        return rows


def _sides(stored: np.ndarray, room: int) -> list[tuple[str | None, np.ndarray]]:
    """Where a pair is too long, each side has half of the room, and whatever the other does not need."""
    chosen, rejected = sides_of_pair(np.asarray(stored))
    chosen = chosen[: max(room // 2, room - len(rejected))]
    return [("chosen", chosen), ("rejected", rejected[: room - len(chosen)])]
