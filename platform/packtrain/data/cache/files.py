"""The token cache's folder: where things lie in it, and how they get there safely.

    parts/KEY.npy        tokens of a few megabytes of documents; KEY hashes them and the tokenizer
    parts/KEY.npz        a summary of each of those documents
    images/KEY           an image's own bytes; KEY hashes them
    spans/KEY            which documents of which parts a file holds, or a range of a large file
    corpora/KEY/         a source's documents, sorted by the hash of their tokens, and lists of its parts and spans
    packings/KEY/        those documents laid out in samples of one length

Nothing is changed once it is there, and everything appears by a rename. Each file that is read
again has a checksum beside it (see `checksums.py`).
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from packtrain.data.cache.checksums import is_intact, write_checksum
from packtrain.storage.local_cache import cache_home

FORMAT_VERSION = 1
FOLDER_VERSION = 2  # of corpora and packings; 1 listed the parts in a corpus's description
DESCRIPTION = "description.json"
TOKENS_START = 128  # bytes into a part's .npy file
PART = np.dtype([("key", "V16"), ("width", "u1")])  # a part, and the bytes of a token in it, with any numbers
# One document. `key` is the hash of its tokens; `row` is its line or row in input number `file`.
ENTRY = np.dtype(
    [("key", "<u8"), ("row", "<u8")] + [(name, "<u4") for name in ("file", "part", "offset", "length", "first_target")]
)


def cache_root(stated: str | None = None) -> Path:
    return cache_home(stated) / f"tokens-v{FORMAT_VERSION}"


def key_of(*settings: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(settings).encode())


def read_description(folder: Path) -> dict[str, Any]:
    """Read a folder's description, which is empty if it cannot be read. The files that it lists are not checked."""
    with contextlib.suppress(OSError, ValueError):
        return json.loads((folder / DESCRIPTION).read_bytes())
    return {}


def described(folder: Path, usable: Callable[[], bool]) -> Any:
    """Return the folder's description, or None if the folder is not all there or is damaged."""
    with contextlib.suppress(OSError, ValueError, KeyError):
        description = read_description(folder)
        if all(is_intact(folder / name) for name in description["sizes"]) and usable():
            return description
    return None


def build_once(folder: Path, build: Callable[[Path], dict[str, Any]], usable: Callable[[], bool]) -> Any:
    """Return the folder's description, and build the folder if it has none. A second process waits for the first."""
    if (description := described(folder, usable)) is not None:
        return description
    folder.parent.mkdir(parents=True, exist_ok=True)
    with open(folder.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if (description := described(folder, usable)) is None:
            draft = folder.with_suffix(".draft")
            for stale in (draft, folder):
                shutil.rmtree(stale, ignore_errors=True)
            draft.mkdir()
            description = build(draft) | {"version": FOLDER_VERSION}
            description["sizes"] = {path.name: path.stat().st_size for path in draft.iterdir()}
            for name in description["sizes"]:
                write_checksum(draft / name)
            text = json.dumps(description)
            (draft / DESCRIPTION).write_text(text)
            draft.rename(folder)
            description = json.loads(text)
    return description


def listed_keys(path: Path) -> list[str]:
    return [key.hex() for key in np.fromfile(path, PART)["key"].tolist()]


def read_entries(path: Path) -> Iterator[np.ndarray]:
    with path.open("rb") as file:
        while len(block := np.fromfile(file, ENTRY, 1 << 16)):
            yield block


def sort_by_key(blocks: Iterable[np.ndarray], scratch: Path) -> Iterator[np.ndarray]:
    """Sort on disk, holding 1/256 of the entries at a time. Equal keys come in one block."""
    paths = dict[int, Path]()
    dtype = ENTRY
    name = uuid.uuid4().hex
    for block in blocks:
        block, dtype = block[np.argsort(block["key"], kind="stable")], block.dtype
        numbers, starts = np.unique(block["key"] >> np.uint64(56), return_index=True)
        for number, entries in zip(numbers.tolist(), np.split(block, starts)[1:], strict=True):
            with paths.setdefault(number, scratch / f"bucket-{name}-{number}").open("ab") as file:
                file.write(entries.tobytes())
    for _, path in sorted(paths.items()):
        block = np.fromfile(path, dtype)
        path.unlink()
        yield block[np.argsort(block["key"], kind="stable")]
