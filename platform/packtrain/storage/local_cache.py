"""This machine's cache folder, and the hashes of large files that are remembered in it."""

from __future__ import annotations

import os
import time
from pathlib import Path

import xxhash

from packtrain.storage.location import Location

_REMEMBER_ABOVE = 1 << 26  # bytes; smaller files are hashed on every start


def cache_home(stated: str | None = None) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "packtrain"
    return Path(stated or os.environ.get("PACKTRAIN_CACHE") or default).absolute()


def remembered_hash(location: Location, cache: Path) -> str:
    """Return the hash of a file's content.

    A large local file's hash is remembered under its change time, which no edit can keep or set back.
    """
    memo = None
    if (
        location.is_local
        and (stat := os.stat(location.path)).st_size > _REMEMBER_ABOVE
        and time.time() - stat.st_ctime > 5
    ):
        identity = repr((location.path, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
        memo = Location.of(cache / "hashes" / xxhash.xxh3_128_hexdigest(identity.encode()))
        if known := memo.read_json():
            return known
    digest = location.content_hash()
    if memo:
        memo.write_json(digest)
    return digest
