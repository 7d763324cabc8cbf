"""A source's inputs: which files or dataset it names, and a hash of what each holds."""

from __future__ import annotations

import functools
import glob
import os
import pickle
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import xxhash

from packtrain.data.documents.readers import DATA_SUFFIXES, file_records, may_have_ranges, suffix_of
from packtrain.data.documents.readers.columnar import dataset_records
from packtrain.data.documents.readers.megatron import tokens_file
from packtrain.data.documents.records import Records
from packtrain.errors import InputError
from packtrain.recipe.paths import BUILTIN
from packtrain.recipe.sections import IN_MEMORY, Source
from packtrain.storage.local_cache import remembered_hash
from packtrain.storage.location import Location, each_of

_NOT_DATA = re.compile(r"(readme|license|licence)(\.\w+)?|dataset_infos?\.json", re.IGNORECASE)


_STAMPED_ABOVE = 1 << 20  # bytes; a smaller local file is hashed on every start
_TAG_OF_CONTENT = re.compile(r'"?(?!0{32})[0-9a-f]{32}(-\d+)?"?')


@dataclass(frozen=True)
class Input:
    name: str
    digest: str  # changes with the content, and with whatever in the name decides how it is read
    records: Callable[..., Records]  # a file's takes a range of its bytes
    size: int = 0
    unit: str = "line"
    location: Location | None = None

    @property
    def may_have_ranges(self) -> bool:
        return self.location is not None and may_have_ranges(self.name)

    def has_changed(self) -> bool:
        """Since the digest was taken, or on another machine than the one that took it."""
        try:
            return self.location is not None and _file_digest(self.location)[0] != self.digest
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            return True


def list_inputs(key: str, source: Source, cache: Path, most_files: int | None = None) -> list[Input]:
    """`key` is the source's place in the recipe, for messages."""
    try:
        if source.origin.startswith(BUILTIN):
            return [_builtin(key, source.origin)]
        if (dataset := _dataset(key, source)) is not None:
            return [_of_dataset(dataset, source, cache)]
        if source.split:
            raise InputError(f"{key}.split applies to hub datasets and save_to_disk folders only; remove it")
        return each_of(lambda location: _of_file(location, source), list_files(key, source.origin)[:most_files])
    except OSError as error:
        raise InputError(f"{key}: {source.origin} cannot be read ({error}); check the path and its access") from None


def _builtin(key: str, name: str) -> Input:
    if name != f"{BUILTIN}python-docs":
        raise InputError(f"{key}: {name} is unknown; the one built-in corpus is {BUILTIN}python-docs")
    from pydoc_data.topics import topics

    # Some topics repeat others' sections; a set keeps each once.
    sections = sorted({part.strip() for text in topics.values() for part in text.split("\n\n\n")})
    return _of_records(name, lambda: enumerate(sections, 1))


def _of_records(name: str, records: Callable[[], Records]) -> Input:
    digest = xxhash.xxh3_128()
    size = 0
    for _, record in records():
        data = pickle.dumps(record, 5)
        digest.update(data)
        size += len(data)
    return Input(name, digest.hexdigest(), records, size, unit="row")


def _of_dataset(dataset: Any, source: Source, cache: Path) -> Input:
    records = functools.partial(dataset_records, dataset, source)
    files = [Location.of(file["filename"]) for file in dataset.cache_files]
    if source.dataset is not None or not files:  # the caller's own may be a selection or a view of its files
        return _of_records(source.origin, records)
    digest = "+".join([str(source.split), *(remembered_hash(file, cache) for file in files)])
    return Input(source.origin, digest, records, sum(file.size() or 0 for file in files), unit="row")


def is_saved_dataset(path: str) -> bool:
    return any((Location.of(path) / marker).size() is not None for marker in ("state.json", "dataset_dict.json"))


def _dataset(key: str, source: Source) -> Any:
    dataset = source.dataset
    if dataset is None:
        if source.path == IN_MEMORY:
            raise InputError(f"{key} was a dataset given to the SDK; give it again, or name files")
        if source.path and not is_saved_dataset(source.path):
            return None
        import datasets

        try:
            if source.hub:
                split = source.split or "train"
                return datasets.load_dataset(source.hub, source.config, split=split, revision=source.revision)
            dataset = datasets.load_from_disk(source.path)
        except Exception as error:  # datasets raises a dozen unrelated kinds
            raise InputError(f"{key}: datasets could not load {source.origin}: {str(error)[:300]}") from None
    if isinstance(dataset, dict):
        split = source.split or "train"
        if split not in dataset:
            raise InputError(f"{key}: there is no split {split}; set `split` to one of {', '.join(dataset)}")
        dataset = dataset[split]
    if not hasattr(dataset, "__len__"):
        raise InputError(f"{key}: a streaming dataset has no fixed content; give a datasets.Dataset")
    return dataset


def list_files(key: str, pattern: str) -> list[Location]:
    location = Location.of(pattern)
    if location.size() is not None:
        found = [location]
    elif (prefixed := Location(f"{location.path}.idx", location.query)).size() is not None:
        found = [prefixed]
    elif location.is_dir():
        found = list(_folder(location))
    else:
        matches = _glob(location) if glob.has_magic(location.path) else []
        found = [file for match in matches for file in (_folder(match) if match.is_dir() else [match])]
    if not found:
        what = f"holds no data files ({', '.join(DATA_SUFFIXES)})" if location.is_dir() else "matches no file"
        raise InputError(f"{key}.path: {pattern} {what}; check the path (the current folder is {os.getcwd()})")
    # Either half of a Megatron pair stands for the pair, and a file reached by two names is read once.
    halves = (Location(re.sub(r"\.bin$", ".idx", file.path), file.query) for file in found)
    unique = {os.path.realpath(file.path) if file.is_local else file.path: file for file in halves}
    return sorted(unique.values(), key=lambda file: file.path)


def _folder(folder: Location) -> Iterator[Location]:
    for name in folder.names(recursive=True):
        parts = name.split("/")
        hidden = any(part.startswith((".", "__MACOSX", "~$")) for part in parts)
        if not hidden and not _NOT_DATA.fullmatch(parts[-1]) and suffix_of(name) in DATA_SUFFIXES:
            yield folder / name


def _glob(pattern: Location) -> list[Location]:
    if pattern.is_local:
        matches = glob.glob(pattern.path, recursive=True)
        return [Location(path) for path in matches if not (pattern.path.endswith("**") and os.path.isdir(path))]
    root = re.split(r"[*?\[]", pattern.path)[0].rpartition("/")[0]
    rest = pattern.path[len(root) + 1 :]
    folder = Location(root, pattern.query)

    def matches_rest(name: str) -> bool:
        if "**" in rest:
            return PurePosixPath(name).match(rest.rpartition("**")[2].lstrip("/") or "*")
        return PurePosixPath(f"/{name}").match(f"/{rest}")

    return [folder / name for name in folder.names(recursive=True) if matches_rest(name)]


def _of_file(location: Location, source: Source) -> Input:
    digest, size = _file_digest(location)
    unit = "row" if suffix_of(location.name) in (".parquet", ".arrow", ".feather", ".idx") else "line"
    return Input(location.path, digest, functools.partial(file_records, location, source, size), size, unit, location)


def _file_digest(location: Location) -> tuple[str, int]:
    """A file's digest and its size. Neither needs a large file to be read."""
    suffix = suffix_of(location.name)
    marks, sizes = zip(*map(_mark, [location, tokens_file(location)] if suffix == ".idx" else [location]), strict=True)
    return "+".join([suffix, *marks]), sum(sizes)


def _mark(file: Location) -> tuple[str, int]:
    size, tag = file.version()
    if tag is None or (file.is_local and size <= _STAMPED_ABOVE):
        return file.content_hash(), size
    if file.is_local:  # an edit within the same tick of the file system's clock would leave the times as they are
        changed = os.stat(file.path).st_ctime_ns
        tick = 0.02 if changed % 10**9 else 2.0
        time.sleep(min(max(changed / 1e9 + tick - time.time(), 0), tick))
    return f"{size} {tag}" + ("" if _TAG_OF_CONTENT.fullmatch(tag) else f" {file}"), size
