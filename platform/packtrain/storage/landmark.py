"""Finding out whether two machines have the same folder at one path."""

from __future__ import annotations

import contextlib
import uuid
from dataclasses import dataclass

from packtrain.storage.location import Location


@dataclass(frozen=True)
class Landmark:
    """A file as one machine sees it. Another that sees the same there has the same folder at that path."""

    file: Location
    version: tuple[int, str | None] | None

    @classmethod
    def of(cls, file: Location) -> Landmark:
        with contextlib.suppress(OSError):
            return cls(file, file.version())
        return cls(file, None)

    @classmethod
    def placed(cls, folder: Location) -> Landmark:
        with contextlib.suppress(OSError):
            if (folder / "landmark").size() is None:
                (folder / "landmark").write(uuid.uuid4().hex.encode())
        return cls.of(folder / "landmark")

    def is_in_sight(self) -> bool:
        return self.version is not None and Landmark.of(self.file) == self
