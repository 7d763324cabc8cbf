"""The steps in a run's folder.

    steps-v1/index.json     which steps count, and what they were trained with
    steps-v1/K/N.npz        the rows and the settings of step N, where K is N // 1000

A step's rows are written before it is trained, and the index after. So a file beyond the index never counted.
"""

from __future__ import annotations

import io
import json
import zipfile
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from packtrain.data.steps.rows import StepRows
from packtrain.data.steps.settings import StepSettings
from packtrain.errors import InputError
from packtrain.storage.arrays import open_npz
from packtrain.storage.location import Location, map_in_threads

# Version 2 added a step's settings. The folder keeps its name, so that a release which would ignore a step's learning
# rate finds the index, and refuses it.
FORMAT_VERSION = 2
_FOLDER = "steps-v1"
_IN_A_FOLDER = 1000
_NUMBERS = "numbers."


@dataclass(frozen=True)
class StepIndex:
    first: int
    last: int
    identity: dict[str, Any]  # as a checkpoint has it

    @property
    def steps(self) -> range:
        return range(self.first, self.last + 1)


@dataclass(frozen=True)
class StepStore:
    run: Location

    @property
    def _index(self) -> Location:
        return self.run / _FOLDER / "index.json"

    def file(self, step: int) -> Location:
        return self._index.parent / str(step // _IN_A_FOLDER) / f"{step}.npz"

    def read_index(self) -> StepIndex | None:
        try:
            if (stored := self._index.read_json()) is None:
                return None
            if stored["version"] <= FORMAT_VERSION:
                return StepIndex(stored["first"], stored["last"], stored["identity"])
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{self._index} is damaged; restore it, or remove it to go on from a checkpoint") from None
        raise InputError(
            f"{self._index} has format {stored['version']}, and this Packtrain reads {FORMAT_VERSION}; upgrade it"
        )

    def write_index(self, index: StepIndex) -> None:
        self._index.write_json({"version": FORMAT_VERSION, **asdict(index)})

    def write(self, step: int, rows: StepRows) -> None:
        arrays: dict[str, Any] = {name: getattr(rows, name) for name in ("tokens", "lengths", "rows", "pairs")}
        arrays |= {_NUMBERS + name: values for name, values in rows.numbers.items()}
        arrays["settings"] = json.dumps(asdict(rows.settings)).encode()
        content = io.BytesIO()
        np.savez(content, **arrays)
        self.file(step).write(content.getvalue())

    def read(self, step: int) -> StepRows:
        try:
            with open_npz(self.file(step).read()) as stored:
                numbers = {name.removeprefix(_NUMBERS): stored[name] for name in stored if name.startswith(_NUMBERS)}
                settings = StepSettings(**json.loads(stored["settings"].item()) if "settings" in stored else {})
                arrays = stored["tokens"], stored["lengths"], stored["rows"]
                return StepRows(*arrays, numbers=numbers, pairs=bool(stored["pairs"]), settings=settings)
        except (FileNotFoundError, ValueError, EOFError, KeyError, zipfile.BadZipFile) as error:
            raise InputError(
                f"{self.file(step)} is missing or damaged ({error}); restore it, or go back to a checkpoint with "
                "`packtrain rollback`"
            ) from None

    def remove(self, steps: range) -> None:
        map_in_threads(lambda step: self.file(step).remove(), steps)

    def set_aside_after(self, last: int, aside: StepStore) -> None:
        """Move the steps after `last` to the store `aside`. The move may be cut short and repeated."""
        index = self.read_index()
        if index and index.last > last:
            later = range(max(index.first, last + 1), index.last + 1)
            found = [step for step in later if self.file(step).size() is not None]
            map_in_threads(lambda step: self.file(step).copy_to(aside.file(step)), found)
            aside.write_index(StepIndex(later.start, index.last, index.identity))
            self.write_index(StepIndex(min(index.first, last + 1), last, index.identity))
        if moved := aside.read_index():
            self.remove(moved.steps)
