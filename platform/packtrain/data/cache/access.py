"""The cache and the store as one, for whatever prepares data: a file is used from wherever it is."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import shutil
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from packtrain.data.cache.checksums import DamagedCache, is_intact, require_intact, write_checksum
from packtrain.data.cache.files import DESCRIPTION, build_once, described, key_of, read_description
from packtrain.data.cache.store import Store
from packtrain.storage.location import Location, is_temporary, map_in_threads

_EARLIER_STORES = "stores"
_RETRY_SECONDS = 3600
_CLOCK_SLACK = 60
_LISTING = threading.Lock()


@dataclass
class Cache:
    root: Path
    store: Store | None = None
    publishes: bool = False  # whether all that is prepared must be in the store too
    writes_here: bool = True  # whether new parts go to `root`, and not straight to the store
    _listings: dict[tuple[Store, str], set[str]] | None = field(default_factory=dict, repr=False)

    def for_a_task(self, writes_here: bool) -> Cache:
        """Return a view of the cache for a Ray task, which asks for too few files to make a listing worth while."""
        return Cache(self.root, self.store, self.publishes, writes_here, None)

    def forget_listings(self) -> None:
        if self._listings:
            self._listings.clear()

    def _holds(self, store: Store, name: str) -> bool:
        if self._listings is None:
            return store.has(name)
        folder, _, file = name.partition("/")
        with _LISTING:
            if (store, folder) not in self._listings:
                self._listings[store, folder] = set((store.folder / folder).sizes()) if self._reaches(store) else set()
            return file in self._listings[store, folder]

    def _reaches(self, store: Store) -> bool:
        """Return whether a store can be used.

        One that is only looked into may be out of reach, as a run's bucket is from a laptop.
        """
        if self._listings is None or (self.publishes and store == self.store):
            return True
        if (store, "") not in self._listings:
            self._listings[store, ""] = set()
            with contextlib.suppress(OSError):
                self._listings[store, ""] = set(store.folder.names(patient=False))
        return bool(self._listings[store, ""])

    @functools.cached_property
    def _earlier_stores(self) -> list[Store]:
        """The stores of other runs that were prepared on this machine, as far as they still answer."""
        notes = (self.root / _EARLIER_STORES).glob("*") if self._listings is not None else ()
        return [store for store in map_in_threads(self._noted_store, notes) if store]

    def _noted_store(self, note: Path) -> Store | None:
        """Return the store that a note names, if it is another than this run's and still answers.

        A bucket that is away takes seconds to say so. Its note is then dated ahead, and left alone until that time.
        """
        with contextlib.suppress(OSError):
            if is_temporary(note.name) or note.stat().st_mtime > time.time() + _CLOCK_SLACK:
                return None
            if (store := Store(Location.of(note.read_bytes().decode()))) == self.store:
                return None
            try:
                return store if store.folder.names(patient=False) else None
            except OSError:
                os.utime(note, (time.time() + _RETRY_SECONDS,) * 2)
        return None

    def has(self, name: str) -> bool:
        if is_intact(self.root / name) or (self.store and self._holds(self.store, name)):
            return True
        for store in self._earlier_stores:
            if self._holds(store, name) and (data := store.get(name)) is not None:
                self.put(name, data)
                return True
        return False

    def get(self, name: str) -> bytes | None:
        if not self.has(name):
            return None
        if is_intact(self.root / name):
            return (self.root / name).read_bytes()
        return self.store.get(name) if self.store else None

    def put(self, name: str, data: bytes) -> None:
        """Write a file without syncing it. Damage from a power cut is noticed when it is read."""
        if self.writes_here or not self.store:
            Location.of(self.root / name).write(data, durable=False)
            write_checksum(self.root / name, data)
        else:
            self.store.put(name, data)
            folder, _, file = name.partition("/")
            (self._listings or {}).get((self.store, folder), set()).add(file)

    def path(self, name: str) -> Path:
        """Return the local path of a file that is to be read whole, after fetching it if it is not here."""
        path = self.root / name
        if not is_intact(path) and self.store:
            try:
                with Location.of(path).create(durable=False) as file:
                    for piece in self.store.pieces(name):
                        file.write(piece)
            except DamagedCache:
                self.withdraw(name.rpartition("/")[0])
                raise
            write_checksum(path)
        return require_intact(path)

    def folder(
        self, name: str, build: Callable[[Path], dict[str, Any]], usable: Callable[[], bool] = lambda: True
    ) -> dict[str, Any]:
        """Return a folder's description, and build the folder if neither the cache nor the store has it.

        The store has a description only once it has all that goes with it.
        """
        path = self.root / name
        if not self.publishes and (description := described(path, usable)) is not None:
            return description
        if self.store and self._reaches(self.store) and (stored := self.store.get_json(f"{name}/{DESCRIPTION}")):
            if read_description(path) != stored:
                shutil.rmtree(path, ignore_errors=True)
                Location.of(path / DESCRIPTION).write_json(stored, durable=False)
            return stored
        return build_once(path, build, usable)

    def publish(self, name: str, description: dict[str, Any], needed: Callable[[], Iterable[str]] = tuple) -> None:
        """Put a folder in the store, after the files elsewhere that it needs."""
        if (store := self.store) is None or store.get_json(f"{name}/{DESCRIPTION}") == description:
            return
        with contextlib.suppress(OSError):
            Location.of(self.root / _EARLIER_STORES / key_of(str(store.folder))).write(str(store.folder).encode())
        publishing = Cache(self.root, store, publishes=True)

        def upload(file: str) -> None:
            store.write(file, lambda: require_intact(self.root / file).open("rb"))

        map_in_threads(upload, [file for file in needed() if not publishing._holds(store, file)])
        map_in_threads(upload, [f"{name}/{file}" for file in description["sizes"]])
        store.put(f"{name}/{DESCRIPTION}", json.dumps(description).encode())

    def withdraw(self, name: str) -> None:
        """Remove a damaged folder's description from the store, so that the next preparation looks at each file."""
        if self.store:
            with contextlib.suppress(OSError):
                (self.store.folder / name / DESCRIPTION).remove()
