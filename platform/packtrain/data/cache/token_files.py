"""Ranges of the token cache's files, for a rank: from its node's disk if they are there, and else from the store."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import os
import shutil
import struct
from collections.abc import Callable, Iterator
from pathlib import Path

import xxhash

from packtrain.data.cache.checksums import DamagedCache, is_intact, require_intact
from packtrain.data.cache.store import BLOCK, PAYLOAD, Store, unsealed

FETCHED = "fetched.blocks"
_LONGEST_READ = 1024  # blocks; a longer one is not kept
_DEFAULT_BUDGET = 16 << 30


def disk_budget(stated_gb: float | None, root: Path) -> int:
    if stated_gb is not None:
        return int(stated_gb * 1e9)
    return min(_DEFAULT_BUDGET, shutil.disk_usage(next(filter(Path.exists, (root, *root.parents)))).total // 10)


class FetchedBlocks:
    """The blocks that a node has fetched, in one sparse file of a fixed size that all of its ranks share.

    A block has one place there, and overwrites whatever had it before. Its checksum tells whether it is the block that
    is wanted, so nothing has to be recorded, evicted or repaired.
    """

    def __init__(self, path: Path, budget: int) -> None:
        self._path = path
        self._longest = min(budget // BLOCK // 8, _LONGEST_READ)
        self._places = budget // BLOCK - self._longest  # where a read may begin, so that it is one stretch of the file
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.stat().st_size > budget:
                os.truncate(path, budget)

    def read(self, name: str, first: int, count: int, fetch: Callable[[], bytes]) -> bytes:
        """Return `count` blocks of a file from block `first` on, and fetch them if the node lacks them.

        Of the ranks that want them at once, one fetches them while the others wait.
        """
        if count > self._longest:
            return fetch()
        at = (xxhash.xxh3_64_intdigest(name.encode()) + first) % self._places * BLOCK
        with self._locked(at, count * BLOCK) as file:
            if file is None:
                return fetch()
            held = os.pread(file, count * BLOCK, at)
            for blocks in (held, held.rstrip(b"\0")):  # a file's last block is short
                if len(blocks) > (count - 1) * BLOCK and unsealed(blocks, name, first) is not None:
                    return blocks
            blocks = fetch()
            with contextlib.suppress(OSError):  # a full disk only makes the reads slower
                os.pwrite(file, blocks.ljust(count * BLOCK, b"\0"), at)
            return blocks

    @contextlib.contextmanager
    def _locked(self, at: int, length: int) -> Iterator[int | None]:
        with contextlib.ExitStack() as stack:
            try:
                file = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
                stack.callback(os.close, file)
                fcntl.fcntl(file, fcntl.F_OFD_SETLKW, struct.pack("hhqqi", fcntl.F_WRLCK, os.SEEK_SET, at, length, 0))
            except OSError:
                yield None
            else:
                yield file


def _stamp(stat: os.stat_result) -> tuple[int, int]:
    return stat.st_ino, stat.st_ctime_ns


class TokenFiles:
    def __init__(self, root: Path, store: Store | None, budget_gb: float | None) -> None:
        self._root = root
        self._store = store
        self.is_remote = store is not None and not store.folder.is_local
        self._fetched = FetchedBlocks(root / FETCHED, disk_budget(budget_gb, root)) if self.is_remote else None
        self.has_fetched = False
        self._readers = functools.lru_cache(1024)(lambda folder, name: (folder / name).reader())
        self.is_here = functools.cache(self._stamp_if_intact)  # cleared for each batch

    def _stamp_if_intact(self, name: str) -> tuple[int, int] | None:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            stamp = _stamp(os.stat(f"{self._root}/{name}"))
            return stamp if is_intact(f"{self._root}/{name}") else None
        return None

    def read(self, name: str, offset: int, length: int) -> bytes:
        if stamp := self.is_here(name):
            with contextlib.suppress(FileNotFoundError), open(f"{self._root}/{name}", "rb", buffering=0) as file:
                data = os.pread(file.fileno(), length, offset)
                # It may have been written to since the batch began.
                if _stamp(os.fstat(file.fileno())) == stamp or is_intact(f"{self._root}/{name}"):
                    return data
        try:
            if self._store:
                return self._from_store(self._store, name, offset, length)
        except DamagedCache:
            if not self._root.joinpath(name).exists() and self._store and self._store.folder.is_dir():
                raise
        raise DamagedCache(f"the token cache's file {require_intact(self._root / name)} was changed as it was read")

    def _from_store(self, store: Store, name: str, offset: int, length: int) -> bytes:
        first, skip = divmod(offset, PAYLOAD)
        count = max(-(-(skip + length) // PAYLOAD), 1)

        def fetch() -> bytes:
            self.has_fetched = True
            with store.reading(name):
                return self._readers(store.folder, name)(first * BLOCK, count * BLOCK)

        blocks = self._fetched.read(name, first, count, fetch) if self._fetched else fetch()
        data = store.checked(blocks, name, first, count)
        if len(data) < skip + length:
            raise store.damaged(name)  # it is cut short
        return data[skip : skip + length]
