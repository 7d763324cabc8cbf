"""Noticing damage to the token cache. Beside each file that ranks read lies its checksum, in `NAME.sum`."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

import xxhash

from packtrain.storage.location import Location

SUFFIX = ".sum"
_CHECKED = ".checked"


class DamagedCache(Exception):
    """A file of the token cache is missing, or no longer holds what was written."""


def _hash_with_file_stat(path: str | Path, checksum: bytes) -> bytes:
    """Hash a checksum with the file's present inode, size and times. No write to a file can keep its change time."""
    stat = os.stat(path)
    return xxhash.xxh3_64_digest(
        checksum + f"{stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}".encode()
    )


def _read(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.read(64)


def has_checksum(path: Path) -> bool:
    return os.path.exists(f"{path}{SUFFIX}")


def write_checksum(path: Path, content: bytes | None = None) -> None:
    """Write a file's checksum beside it. `content`, if given, is what has just been written to the file."""
    checksum = Location.of(path).content_hash() if content is None else xxhash.xxh3_128_hexdigest(content)
    Location.of(f"{path}{SUFFIX}").write(checksum.encode(), durable=False)
    Path(f"{path}{_CHECKED}").write_bytes(_hash_with_file_stat(path, checksum.encode()))


def is_intact(path: str | Path) -> bool:
    """Return whether a file matches its checksum. It is read only if it was touched since it was last found intact."""
    try:
        expected = _read(f"{path}{SUFFIX}")
        seen = _hash_with_file_stat(path, expected)
        with contextlib.suppress(OSError):
            if _read(f"{path}{_CHECKED}") == seen:
                return True
        if Location.of(path).content_hash().encode() != expected:
            return False
    except (FileNotFoundError, NotADirectoryError):
        return False
    with contextlib.suppress(OSError):  # the cache may be read-only
        Path(f"{path}{_CHECKED}").write_bytes(seen)
    return True


def require_intact(path: Path) -> Path:
    if not is_intact(path):
        raise DamagedCache(f"the token cache's file {path} is {'damaged' if path.exists() else 'missing'}")
    return path
