"""Noticing damage to the token cache. Beside each file that ranks read lies its checksum, in `NAME.sum`."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

import xxhash

from packtrain.storage import Location

SUFFIX = ".sum"
_CHECKED = ".checked"


class DamagedCache(Exception):
    """A file of the token cache is missing, or no longer holds what was written."""


def _beside(path: Path, suffix: str) -> Path:
    return path.with_name(path.name + suffix)


def _signature(path: Path) -> str:
    """No write to a file can keep its change time."""
    stat = os.stat(path)
    return f"{stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"


def has_checksum(path: Path) -> bool:
    return _beside(path, SUFFIX).exists()


def write_checksum(path: Path) -> None:
    Location.of(_beside(path, SUFFIX)).write(Location.of(path).content_hash().encode())


def is_intact(path: Path) -> bool:
    """The file is read only if it has been touched since it was last found intact."""
    try:
        expected = _beside(path, SUFFIX).read_bytes()
        seen = xxhash.xxh3_64_digest(expected + _signature(path).encode())
        with contextlib.suppress(OSError):
            if _beside(path, _CHECKED).read_bytes() == seen:
                return True
        if Location.of(path).content_hash().encode() != expected:
            return False
    except FileNotFoundError:
        return False
    with contextlib.suppress(OSError):  # the cache may be read-only
        _beside(path, _CHECKED).write_bytes(seen)
    return True


def require_intact(path: Path) -> Path:
    if not is_intact(path):
        raise DamagedCache(f"the token cache's file {path} is {'damaged' if path.exists() else 'missing'}")
    return path
