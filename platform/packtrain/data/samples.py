"""Reading samples from the cache. This is all of the data pipeline that a rank runs."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from packtrain.data.cache import ENTRY, UNTRAINED
from packtrain.data.checksums import SUFFIX, require_intact
from packtrain.data.order import Mixture, shuffled
from packtrain_models.config import IGNORE


@dataclass(frozen=True)
class Packing:
    key: str
    parts: tuple[str, ...]
    samples: int


@dataclass(frozen=True)
class DataPlan:
    """What decides every sample. Small enough to send to each rank."""

    seed: int
    seq_len: int
    train: tuple[Packing, ...]
    weights: tuple[float, ...]
    validation: tuple[Packing, ...]

    @property
    def validation_samples(self) -> int:
        return sum(packing.samples for packing in self.validation)

    def files(self) -> list[str]:
        """What a rank reads, relative to the cache's root."""
        packings = [packing for packing in (*self.train, *self.validation) if packing.samples]
        tables = {f"packings/{packing.key}/{name}" for packing in packings for name in ("entries", "starts")}
        names = tables | {f"parts/{part}.npy" for packing in packings for part in packing.parts}
        return sorted(name + suffix for name in names for suffix in ("", SUFFIX))


class PackedDocument(NamedTuple):
    """A document, or a piece of one, in a row."""

    source: int
    file: int
    row: int
    start: int
    length: int


@dataclass(frozen=True)
class Rows:
    input_ids: np.ndarray  # [rows, seq_len]
    labels: np.ndarray
    position_ids: np.ndarray
    documents: list[list[PackedDocument]]

    @property
    def tokens(self) -> int:
        return sum(document.length for row in self.documents for document in row)


class Samples:
    def __init__(self, plan: DataPlan, root: Path) -> None:
        self.plan = plan
        self._mixture = Mixture(plan.weights)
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
        source, drawn = self._mixture.locate(index)
        count = self.plan.train[source].samples
        epoch, place = divmod(drawn, count)
        return source, shuffled(place, count, self.plan.seed, source, epoch)

    def train(self, indices: Iterable[int]) -> Rows:
        return self._rows(self.plan.train, [self.locate(index) for index in indices])

    def validation(self, indices: Iterable[int]) -> Rows:
        ends = np.cumsum([0, *(packing.samples for packing in self.plan.validation)])
        sources = [(int(np.searchsorted(ends, index, "right")) - 1, index) for index in indices]
        return self._rows(self.plan.validation, [(source, index - int(ends[source])) for source, index in sources])

    def _rows(self, packings: tuple[Packing, ...], wanted: list[tuple[int, int]]) -> Rows:
        self._checked.cache_clear()
        size = self.plan.seq_len
        shape = len(wanted), size
        rows = Rows(np.zeros(shape, np.int64), np.full(shape, IGNORE, np.int64), np.zeros(shape, np.int64), [])
        for row, (source, sample) in enumerate(wanted):
            packing, begin = packings[source], sample * size
            starts = self._table(packing.key, "starts", "<i8")
            low, high = np.searchsorted(starts, begin, "right") - 1, np.searchsorted(starts, begin + size)
            rows.documents.append([])
            end = 0
            for start, entry in zip(
                starts[low:high], self._table(packing.key, "entries", ENTRY)[low:high], strict=True
            ):
                skip, at = max(begin - int(start), 0), max(int(start) - begin, 0)
                offset, length = int(entry["offset"]), int(entry["length"])
                # One token past the row's end, if the document has it, is the last position's target.
                stored = self._part(packing.parts[entry["part"]])[offset + skip : offset + length][: size - at + 1]
                tokens = np.asarray(stored, np.int64)
                end = min(at + len(tokens), size)
                rows.input_ids[row, at:end] = tokens[: end - at] & ~UNTRAINED
                rows.labels[row, at : at + len(tokens) - 1] = np.where(tokens[1:] < UNTRAINED, tokens[1:], IGNORE)
                rows.position_ids[row, at:end] = np.arange(end - at)
                rows.documents[-1].append(PackedDocument(source, int(entry["file"]), int(entry["row"]), at, end - at))
            rows.position_ids[row, end:] = np.arange(size - end)
        return rows
