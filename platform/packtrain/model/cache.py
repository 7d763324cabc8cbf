"""The cache's `models/`: checkpoints as Hugging Face folders, found by the run that they came from or by content."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import xxhash

from packtrain.checkpoint.references import Reference
from packtrain.storage.claims import Claim
from packtrain.storage.local_cache import cache_home

ModelPart = Literal["files", "weights", "adapter"]
MODEL_NAME = "name"  # in a cached model's folder, a file that says which checkpoint it is
_claim = functools.cache(Claim)


def cache_of(reference: Reference) -> Path:
    return cache_home() / "models" / xxhash.xxh3_128_hexdigest(str(reference).encode(errors="replace"))


def cached_copies(reference: Reference, part: str) -> list[Path]:
    """Return the cached copies of the reference's model, the newest last. Each is named by its checkpoint's digest."""
    return sorted(cache_of(reference).glob(f"{part}/[!.]*"), key=os.path.getmtime)


def cached_revision(revision: str | None, part: ModelPart) -> Path | None:
    """Find the cached copy with this digest, whichever run or folder it came from."""
    is_a_digest = revision and re.fullmatch(r"[0-9a-f]{16,40}", revision)
    return next((cache_home() / "models").glob(f"*/{part}/{revision}"), None) if is_a_digest else None


def folder_of_a_copy(part: ModelPart, revision: str) -> Path:
    """Return where a run's own copy of a model's files goes, so that `cached_revision` finds it."""
    return cache_home() / "models" / revision / part / revision


@contextlib.contextmanager
def atomic_cache_folder(folder: Path) -> Iterator[Path]:
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=folder.parent) as scratch:
        draft = Path(scratch) / "draft"
        draft.mkdir()
        yield draft
        with contextlib.suppress(OSError):  # another process was faster
            draft.rename(folder)


def in_use(folder: Path) -> Path:
    """Protect a cached model's folder from pruning for as long as this process lives, and return the folder."""
    _claim(folder.parents[1])
    return folder
