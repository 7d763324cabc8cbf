"""The store of a teacher's log-probabilities: a file for each sample, so that a rank needs no index to find one.

Its folder is named after all that decides the values, and a sample after its packing. So students with the same data
share the files.
"""

from __future__ import annotations

import io
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from packtrain.data.order.plan import Packing
from packtrain.storage.location import Location, each_of

FORMAT_VERSION = 1
_IN_A_FOLDER = 1000  # samples, which is what an object store lists in one request


def _id_type(vocab_size: int) -> np.dtype:
    return np.dtype("<u2" if vocab_size <= 1 << 16 else "<u4")


def bytes_for_a_token(top_k: int, vocab_size: int) -> int:
    return top_k * (_id_type(vocab_size).itemsize + 4) + 4


@dataclass(frozen=True)
class TeacherScores:
    """A file has `ids`, [trained tokens, top_k], and `log_probs`, which has the remaining mass as a further column."""

    folder: Location
    top_k: int
    vocab_size: int  # the ids that both models have
    temperature: float

    @staticmethod
    def folder_in(root: str, key: str) -> Location:
        return Location.of(root) / f"teacher-v{FORMAT_VERSION}" / key

    def _file(self, packing: str, sample: int) -> Location:
        return self.folder / packing / str(sample // _IN_A_FOLDER) / f"{sample}.npz"

    def lacks(self, packing: Packing, samples: np.ndarray, rank: int, ranks: int) -> np.ndarray:
        """Each rank looks into its share of the folders, and takes the other samples to be there."""
        folders = samples // _IN_A_FOLDER
        own = np.unique(folders)[rank::ranks]
        listings = each_of(lambda number: (self.folder / packing.key / str(number)).names(), own.tolist())
        stems = (name.removesuffix(".npz") for names in listings for name in names)
        return np.isin(folders, own) & ~np.isin(samples, [int(stem) for stem in stems if stem.isdecimal()])

    def store(self, packing: Packing, samples: Sequence[int], counts: Sequence[int], scores: np.ndarray) -> None:
        def write(sample_and_scores: tuple[int, np.ndarray]) -> None:
            sample, own = sample_and_scores
            content = io.BytesIO()
            ids = own[:, : self.top_k].astype(_id_type(self.vocab_size))
            np.savez(content, ids=ids, log_probs=own[:, self.top_k :])
            self._file(packing.key, sample).write(content.getvalue(), durable=False)

        each_of(write, zip(samples, np.split(scores, np.cumsum(counts)[:-1]), strict=True))

    def of(self, samples: Sequence[tuple[str, int]]) -> tuple[np.ndarray, np.ndarray]:
        """The ids and the log-probabilities of these samples' trained tokens."""
        nothing = np.zeros((0, self.top_k), np.int32), np.zeros((0, self.top_k + 1), np.float32)
        ids, log_probs = zip(nothing, *each_of(self._read, samples), strict=True)
        return np.concatenate(ids, dtype=np.int32), np.concatenate(log_probs)

    def _read(self, sample: tuple[str, int]) -> tuple[np.ndarray, np.ndarray]:
        """Its failure restarts the ranks, which then score the sample again."""
        file = self._file(*sample)
        try:
            with np.load(io.BytesIO(file.read())) as stored:
                return stored["ids"], stored["log_probs"]
        except (ValueError, EOFError, KeyError, zipfile.BadZipFile) as error:
            file.remove()
            raise OSError(f"{file} was damaged ({error}), and the teacher will score that sample again") from None
