"""What the cache holds, and removing what has not been used."""

from __future__ import annotations

import contextlib
import shutil
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from packtrain.data.cache.files import cache_root, listed_keys, read_description
from packtrain.data.cache.image_store import IMAGES, listed_images
from packtrain.data.cache.token_files import FETCHED
from packtrain.data.cache.upgrades import keys_in_description
from packtrain.model.cache import MODEL_NAME
from packtrain.storage import claims


@dataclass(frozen=True)
class CacheEntry:
    kind: str  # corpus, weights, model, or fetched
    name: str
    path: Path
    size: int  # parts that two corpora share count in both
    used_at: float
    in_use: bool


def _size(paths: Iterable[Path]) -> int:
    """Return the bytes that these paths take on the disk, where a sparse file takes only what has been written."""
    total = 0
    for path in paths:
        for file in path.rglob("*") if path.is_dir() else [path]:
            with contextlib.suppress(OSError):
                total += file.stat().st_blocks * 512
    return total


def _keys(corpus: Path, kind: str) -> set[str]:
    """Return the keys of a corpus's parts or of its spans."""
    with contextlib.suppress(OSError):
        return set(listed_keys(corpus / kind))
    return set(keys_in_description(corpus, kind))


def _folders(parent: Path) -> list[Path]:
    """Return the folders in `parent`, including those that are claimed or were being built, and are not there yet."""
    return sorted({parent / stem for path in parent.glob("*") if (stem := path.name.partition(".")[0])})


def _item(kind: str, name: str, folder: Path, files: Iterable[Path]) -> CacheEntry:
    times = [path.stat().st_mtime for path in (folder, folder.with_suffix(claims.SUFFIX)) if path.exists()]
    size = _size([folder, folder.with_suffix(".draft"), *files])
    return CacheEntry(kind, name, folder, size, max(times, default=0), claims.is_claimed(folder))


def _model_name(folder: Path) -> str:
    with contextlib.suppress(OSError):
        return (folder / MODEL_NAME).read_text(errors="replace")
    return folder.name


def list_cache(stated: str | None = None) -> list[CacheEntry]:
    root = cache_root(stated)
    items = []
    packings = [(path, read_description(path).get("layout")) for path in _folders(root / "packings")]
    for folder in _folders(root / "corpora"):
        about = read_description(folder)
        files = [root / "parts" / f"{key}{suffix}" for key in _keys(folder, "parts") for suffix in (".npy", ".npz")]
        files += [root / "spans" / key for key in _keys(folder, "spans")]
        files += [root / name for name in {*listed_images(folder / IMAGES)}]
        files += [path for path, layout in packings if layout and layout == about.get("layout")]
        items.append(_item("corpus", about.get("source", folder.name if about else "unfinished"), folder, files))
    items += [_item("weights", folder.name, folder, ()) for folder in _folders(root.parent / "weights")]
    items += [_item("model", _model_name(folder), folder, ()) for folder in _folders(root.parent / "models")]
    items += [_item("fetched", "tokens from the stores of runs", folder, ()) for folder in root.glob(FETCHED)]
    return [item for item in items if item.size or item.in_use]


def prune_cache(stated: str | None, unused_days: float) -> tuple[list[CacheEntry], int]:
    """Remove what has not been used for so many days. Return what was removed, and the bytes that this freed."""
    root = cache_root(stated)
    if not root.parent.is_dir():
        return [], 0
    with contextlib.ExitStack() as stack:
        for parent in (root / "corpora", root.parent / "weights", root.parent / "models", root):
            claims.hold_back_claims(parent, stack)
        items = list_cache(stated)
        before = time.time() - unused_days * 86400
        doomed = [item for item in items if not item.in_use and item.used_at <= before]
        freed = _remove(path for item in doomed for path in (item.path, item.path.with_suffix(".draft")))
        kept = [item.path for item in items if item.kind == "corpus" and item not in doomed]
        # A preparation that is under way, or was cut short, has not yet said which parts are its own.
        if all(read_description(folder) for folder in kept):
            layouts = {read_description(folder).get("layout") for folder in kept}
            packings = (path for path in (root / "packings").glob("*") if path.is_dir() and not path.suffix)
            freed += _remove([path for path in packings if read_description(path).get("layout") not in layouts])
            for kind in ("parts", "spans"):
                needed = {key for folder in kept for key in _keys(folder, kind)}
                freed += _remove([path for path in (root / kind).glob("*") if path.name[:32] not in needed])
            needed = {name for folder in kept for name in listed_images(folder / IMAGES)}
            images = (root / IMAGES).glob("*")
            freed += _remove([path for path in images if f"{IMAGES}/{path.name.partition('.')[0]}" not in needed])
    return doomed, freed


def _remove(paths: Iterable[Path]) -> int:
    freed = 0
    for path in paths:
        freed += _size([path])
        shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
    return freed
