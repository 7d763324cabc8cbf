"""Finding the files that a source's path names, on a disk or in a bucket."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterator
from pathlib import PurePosixPath

from packtrain.data.documents.readers import DATA_SUFFIXES, suffix_of
from packtrain.data.documents.splits import ALL, choose_split
from packtrain.errors import InputError
from packtrain.recipe.data import Source
from packtrain.storage.location import Location

_NOT_DATA = re.compile(r"(readme|license|licence)(\.\w+)?|dataset_infos?\.json", re.IGNORECASE)


def files_of_source(key: str, source: Source, defaults_version: int) -> list[Location]:
    """Return the files of the source's split. `key` is the source's place in the recipe, for messages."""
    files = list_files(key, source.origin, defaults_version)
    named = Location.of(source.origin)
    folder = named if named.is_dir() else _where_the_glob_begins(named)
    by_name = {os.path.relpath(file.path, folder.path): file for file in files}
    split = source.split or (ALL if defaults_version == 1 else None)
    return [by_name[name] for name in choose_split(key, source.origin, list(by_name), split)]


def list_files(key: str, pattern: str, defaults_version: int = 2) -> list[Location]:
    """Return the files that a file's name, a Megatron prefix, a folder or a glob stands for, whatever their split."""
    location = Location.of(pattern)
    if location.size() is not None:
        found = [location]
    elif (prefixed := Location(f"{location.path}.idx", location.query)).size() is not None:
        found = [prefixed]
    elif location.is_dir():
        found = list(_folder(location))
    elif not glob.has_magic(location.path):
        found = []
    else:
        found = _glob_on_disk(location) if location.is_local else _glob_in_bucket(location, defaults_version)
    if not found:
        what = f"holds no data files ({', '.join(DATA_SUFFIXES)})" if location.is_dir() else "matches no file"
        raise InputError(f"{key}.path: {pattern} {what}; check the path (the current folder is {os.getcwd()})")
    # Either half of a Megatron pair stands for the pair, and a file reached by two names is read once.
    halves = (Location(re.sub(r"\.bin$", ".idx", file.path), file.query) for file in found)
    unique = {os.path.realpath(file.path) if file.is_local else file.path: file for file in halves}
    return sorted(unique.values(), key=lambda file: file.path)


def _is_data(name: str) -> bool:
    parts = name.split("/")
    hidden = any(part.startswith((".", "__MACOSX", "~$")) for part in parts)
    return not hidden and not _NOT_DATA.fullmatch(parts[-1]) and suffix_of(name) in DATA_SUFFIXES


def _folder(folder: Location) -> Iterator[Location]:
    return (folder / name for name in folder.names(recursive=True) if _is_data(name))


def _where_the_glob_begins(pattern: Location) -> Location:
    return Location(re.split(r"[*?\[]", pattern.path)[0], pattern.query).parent


def _glob_on_disk(pattern: Location) -> list[Location]:
    """Return the local files that match a glob.

    A folder that matches stands for its data files. A final `**` takes every file itself.
    """
    found = list[Location]()
    for match in map(Location, glob.glob(pattern.path, recursive=True)):
        if match.size() is not None:
            found.append(match)
        elif match.is_dir() and not pattern.path.endswith("**"):
            found += _folder(match)
    return found


def _glob_in_bucket(pattern: Location, defaults_version: int) -> list[Location]:
    """Match the bucket's listing as `_glob_on_disk` would match the same files."""
    from wcmatch import glob as matching

    root = _where_the_glob_begins(pattern)
    rest = pattern.path[len(root.path) + 1 :]
    names = root.names(recursive=True)
    if defaults_version == 1:  # its runs were trained on all that the part after the last `**` matched
        rest = rest.rpartition("**")[2].lstrip("/") or "*" if "**" in rest else f"/{rest}"
        return [root / name for name in names if PurePosixPath("/", name).match(rest)]
    # Python's glob has no escapes, and takes a ^ at the start of a set literally.
    matcher = matching.compile(rest.replace("\\", "\\\\").replace("[^", "[\\^"), flags=matching.GLOBSTAR)
    folders = (
        set() if rest.endswith("**") else {str(each) for name in names for each in PurePosixPath(name).parents[:-1]}
    )
    matched = set(matcher.filter(folders))

    def is_in_a_matched_folder(name: str) -> bool:
        path = PurePosixPath(name)
        return any(str(each) in matched and _is_data(str(path.relative_to(each))) for each in path.parents)

    return [root / name for name in names if matcher.match(name) or (matched and is_in_a_matched_folder(name))]
