"""The stores that keep a scorer's results for the samples of the corpus.

A scorer gives each sample a matrix of fp32 scores. For preference pairs it has a row for each pair, and otherwise a row
for each trained token. A store's folder is named after everything that decides the values, and a sample is found by
its packing and its number there.
"""

from __future__ import annotations

import io
import uuid
import zipfile
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from packtrain.storage.arrays import open_npz
from packtrain.storage.location import Location, is_temporary, map_in_threads

PAIR_SCORES_FOLDER = "reference-v1"
TOKEN_SCORES_FOLDER = "teacher-v1"
_SAMPLES_IN_A_FOLDER = 1000  # as many as an object store lists in one request
_DAMAGE = (ValueError, EOFError, KeyError, zipfile.BadZipFile)

SampleId = tuple[str, int]  # the key of a packing, and the number of a sample in it


class ScoreStore(Protocol):
    """The scores of one scorer, which all ranks of a run read and write."""

    def refresh(self) -> None:
        """Take notice of what other ranks, or earlier generations, have written."""

    def lacks(self, packing: str, samples: np.ndarray, rank: int, ranks: int) -> np.ndarray:
        """Return a mask of the samples that this rank finds unscored. One that any rank lacks is scored again."""

    def write(self, packing: str, scores: dict[int, np.ndarray]) -> None:
        """Store the scores of some samples of one packing, which are given by the samples' numbers."""

    def read(self, samples: Sequence[SampleId]) -> np.ndarray:
        """Return the rows of these samples' scores, one sample after another."""


class PairScoreStore:
    """Keeps the summed log-probabilities of each pair's two answers, which are few enough to hold in memory.

    Each file has some samples of one packing: their numbers, their counts of pairs, and [pairs, 2] scores.
    """

    def __init__(self, root: Location, key: str) -> None:
        self._folder = root / PAIR_SCORES_FOLDER / key
        self._scores: dict[str, dict[int, np.ndarray]] = {}  # by packing and sample
        self._files_read: set[str] = set()

    def refresh(self) -> None:
        """Read the new files. A damaged one is passed over, so that its samples are scored again."""
        for name in sorted(set(self._folder.names()) - self._files_read):
            if is_temporary(name):
                continue
            self._files_read.add(name)
            try:
                with open_npz((self._folder / name).read()) as file:
                    by_sample = np.split(file["scores"], file["counts"].cumsum()[:-1])
                    found = dict(zip(file["samples"].tolist(), by_sample, strict=True))
            except _DAMAGE:
                continue
            packing = name.partition("-")[0]
            self._scores[packing] = found | self._scores.get(packing, {})

    def lacks(self, packing: str, samples: np.ndarray, rank: int, ranks: int) -> np.ndarray:
        return ~np.isin(samples, list(self._scores.get(packing, ())))

    def write(self, packing: str, scores: dict[int, np.ndarray]) -> None:
        content = io.BytesIO()
        by_sample = list(scores.values())
        np.savez(content, samples=list(scores), counts=list(map(len, by_sample)), scores=np.concatenate(by_sample))
        (self._folder / f"{packing}-{uuid.uuid4().hex}.npz").write(content.getvalue())

    def read(self, samples: Sequence[SampleId]) -> np.ndarray:
        no_pairs = np.zeros((0, 2), np.float32)
        return np.concatenate([no_pairs, *(self._scores[packing][sample] for packing, sample in samples)])


class TokenScoreStore:
    """Keeps the scores of each trained token in a file for each sample, so that a rank needs no index to find them.

    A row of scores has `top_k` token ids and then `top_k + 1` log-probabilities, which a file holds as `ids` and
    `log_probs`. Runs with the same scorer and the same data share the files, if they have the same `data.store`.
    """

    def __init__(self, root: Location, key: str, top_k: int, vocab_size: int) -> None:
        self._folder = root / TOKEN_SCORES_FOLDER / key
        self._top_k = top_k
        self._id_type = _id_type(vocab_size)

    def refresh(self) -> None:
        """Do nothing, since no scores are held in memory."""

    def lacks(self, packing: str, samples: np.ndarray, rank: int, ranks: int) -> np.ndarray:
        """List this rank's share of the subfolders, and take the samples of the others to be there."""
        subfolders = samples // _SAMPLES_IN_A_FOLDER
        listed = np.unique(subfolders)[rank::ranks]
        listings = map_in_threads(lambda number: (self._folder / packing / str(number)).names(), listed.tolist())
        stems = (name.removesuffix(".npz") for names in listings for name in names)
        return np.isin(subfolders, listed) & ~np.isin(samples, [int(stem) for stem in stems if stem.isdecimal()])

    def write(self, packing: str, scores: dict[int, np.ndarray]) -> None:
        def write_sample(sample: int) -> None:
            content = io.BytesIO()
            ids, log_probs = np.hsplit(scores[sample], [self._top_k])
            np.savez(content, ids=ids.astype(self._id_type), log_probs=log_probs)
            self._file(packing, sample).write(content.getvalue(), durable=False)

        map_in_threads(write_sample, scores)

    def read(self, samples: Sequence[SampleId]) -> np.ndarray:
        no_tokens = np.zeros((0, 2 * self._top_k + 1), np.float32)
        return np.concatenate([no_tokens, *map_in_threads(self._read_sample, samples)])

    def _read_sample(self, sample: SampleId) -> np.ndarray:
        """Remove a damaged file and raise. That restarts the ranks, which then score the sample again."""
        file = self._file(*sample)
        try:
            with open_npz(file.read()) as stored:
                return np.concatenate((stored["ids"], stored["log_probs"]), axis=1, dtype=np.float32)
        except _DAMAGE as error:
            file.remove()
            raise OSError(f"{file} was damaged ({error}), and that sample will be scored again") from None

    def _file(self, packing: str, sample: int) -> Location:
        return self._folder / packing / str(sample // _SAMPLES_IN_A_FOLDER) / f"{sample}.npz"


def bytes_for_a_token(top_k: int, vocab_size: int) -> int:
    """Return the size of one trained token's scores in a `TokenScoreStore`."""
    return top_k * (_id_type(vocab_size).itemsize + 4) + 4


def _id_type(vocab_size: int) -> np.dtype:
    return np.dtype("<u2" if vocab_size <= 1 << 16 else "<u4")
