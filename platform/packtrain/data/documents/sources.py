"""A source's inputs: which files or dataset it names, and a hash of what each holds."""

from __future__ import annotations

import functools
import os
import pickle
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from packtrain.data.documents.hub import load_from_hub
from packtrain.data.documents.listing import files_of_source
from packtrain.data.documents.readers import file_records, may_have_ranges, suffix_of
from packtrain.data.documents.readers.columnar import dataset_records
from packtrain.data.documents.readers.megatron import tokens_file
from packtrain.data.documents.records import Records
from packtrain.data.documents.splits import ALL, is_trained_on
from packtrain.data.images.corners import corner_records
from packtrain.errors import InputError
from packtrain.recipe.data import IN_MEMORY, Source
from packtrain.recipe.evaluation import TaskSource
from packtrain.recipe.paths import BUILTIN
from packtrain.storage.local_cache import remembered_hash
from packtrain.storage.location import Location, map_in_threads

_STAMPED_ABOVE = 1 << 20  # bytes; a smaller local file is hashed on every start
_TAG_OF_CONTENT = re.compile(r'"?(?!0{32})[0-9a-f]{32}(-\d+)?"?')


@dataclass(frozen=True)
class SourceFile:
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
        """Return whether the file differs from its digest: by a later change, or by being on another machine."""
        try:
            return self.location is not None and _file_digest(self.location)[0] != self.digest
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            return True


def list_inputs(
    key: str, source: Source, cache: Path, defaults_version: int = 2, most_files: int | None = None
) -> list[SourceFile]:
    """Return the files or the dataset that a source names. `key` is the source's place in the recipe, for messages."""
    try:
        if source.origin.startswith(BUILTIN):
            return [_builtin(key, source.origin)]
        if (dataset := _dataset(key, source, defaults_version)) is not None:
            return [_source_file_of_dataset(dataset, source, cache)]
        files = files_of_source(key, source, defaults_version)[:most_files]
        return map_in_threads(lambda location: _source_file_of_location(location, source, defaults_version), files)
    except OSError as error:
        raise InputError(f"{key}: {source.origin} cannot be read ({error}); check the path and its access") from None


def _builtin(key: str, name: str) -> SourceFile:
    if name == f"{BUILTIN}corners":
        return _source_file_of_records(name, lambda: enumerate(corner_records(), 1))
    if name != f"{BUILTIN}python-docs":
        raise InputError(f"{key}: {name} is unknown; the built-in ones are {BUILTIN}python-docs and {BUILTIN}corners")
    from pydoc_data.topics import topics

    # Some topics repeat others' sections; a set keeps each once.
    sections = sorted({part.strip() for text in topics.values() for part in text.split("\n\n\n")})
    return _source_file_of_records(name, lambda: enumerate(sections, 1))


def _source_file_of_records(name: str, records: Callable[[], Records]) -> SourceFile:
    digest = xxhash.xxh3_128()
    size = 0
    for _, record in records():
        data = pickle.dumps(record, 5)
        digest.update(data)
        size += len(data)
    return SourceFile(name, digest.hexdigest(), records, size, unit="row")


def _source_file_of_dataset(dataset: Any, source: Source, cache: Path) -> SourceFile:
    records = functools.partial(dataset_records, dataset, source)
    files = [Location.of(file["filename"]) for file in dataset.cache_files]
    if source.dataset is not None or not files:  # the caller's own may be a selection or a view of its files
        return _source_file_of_records(source.origin, records)
    digest = "+".join([str(source.split), *(remembered_hash(file, cache) for file in files)])
    return SourceFile(source.origin, digest, records, sum(file.size() or 0 for file in files), unit="row")


def is_saved_dataset(path: str) -> bool:
    return any((Location.of(path) / marker).size() is not None for marker in ("state.json", "dataset_dict.json"))


def _dataset(key: str, source: Source, defaults_version: int) -> Any:
    """Return the source's split as a `datasets.Dataset`, or None if the source names files."""
    dataset = source.dataset
    split = source.split or ("train" if is_trained_on(key) or defaults_version == 1 else None)
    if dataset is None:
        if source.path == IN_MEMORY:
            raise InputError(f"{key} was a dataset given to the SDK; give it again, or name files")
        if source.path and not is_saved_dataset(source.path):
            return None
        if source.hub and not split:
            raise InputError(f"{key} would score the training split of {source.hub}; set {key}.split, such as to test")
        import datasets

        try:
            dataset = load_from_hub(source, split) if source.hub else datasets.load_from_disk(source.path)
        except Exception as error:  # datasets raises a dozen unrelated kinds
            raise InputError(f"{key}: datasets could not load {source.origin}: {str(error)[:300]}") from None
    if isinstance(dataset, dict):
        split = split or (next(iter(dataset)) if len(dataset) == 1 else None)
        if split == ALL:
            import datasets

            return datasets.concatenate_datasets(list(dataset.values()))
        if split not in dataset:
            problem = f"there is no split {split}" if split else f"{source.origin} holds several splits"
            raise InputError(f"{key}: {problem}; set {key}.split to one of {', '.join(dataset)}")
        dataset = dataset[split]
    if not hasattr(dataset, "__len__"):
        raise InputError(f"{key}: a streaming dataset has no fixed content; give a datasets.Dataset")
    return dataset


def _source_file_of_location(location: Location, source: Source, defaults_version: int) -> SourceFile:
    digest, size = _file_digest(location)
    unit = "row" if suffix_of(location.name) in (".parquet", ".arrow", ".feather", ".idx") else "line"
    # A file of prompts has one on each line.
    records = functools.partial(
        file_records, location, source, size, by_line=defaults_version == 1 or isinstance(source, TaskSource)
    )
    return SourceFile(location.path, digest, records, size, unit, location)


def _file_digest(location: Location) -> tuple[str, int]:
    """Return a file's digest and its size. Neither needs a large file to be read."""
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
