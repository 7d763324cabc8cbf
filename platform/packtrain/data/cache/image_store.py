"""Images in the token cache and the token store, each under a hash of its bytes.

    images/KEY     a header with the format's version, the upright size and the length, and then the image's own bytes

A run reads only these copies, so renaming or editing the originals cannot change what it trains on midway.
"""

from __future__ import annotations

import contextlib
import json
import os
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from packtrain.data.cache.access import Cache
from packtrain.data.cache.checksums import DamagedCache, is_intact
from packtrain.data.cache.files import key_of
from packtrain.data.cache.store import FOLDER, Store
from packtrain.data.cache.token_files import TokenFiles
from packtrain.data.documents.image_fields import TextRecord, document_with_marks, without_images
from packtrain.data.documents.records import Broken, Numbers
from packtrain.data.documents.shapes.interpreter import Interpreter
from packtrain.data.documents.sources import SourceFile
from packtrain.data.images.decoding import BadImage, bytes_of, check_size, decoded, file_of, name_of
from packtrain.data.images.marks import StoredImage
from packtrain.recipe.data import Source
from packtrain.storage.location import Location, map_in_threads
from packtrain_models.image_marks import KEY_DIGITS

IMAGES = "images"  # the folder, and the file in which a corpus lists the keys of its images
_VERSION = 1
_HEADER = struct.Struct("<4I")
_PATHS_AT_ONCE = 1024


def store_in(folder: str | None) -> Store | None:
    """Return the token store in a recipe's `data.store` or `run.dir`."""
    return Store(Location.of(folder) / FOLDER) if folder else None


def folder_of(input_: SourceFile | None, source: Source) -> Location:
    """Return the folder from which a record's relative paths start: its file's, or else the working directory."""
    folder = input_.location.parent if input_ and input_.location else Location.of(os.getcwd())
    return file_of(source.image_folder, folder) or folder


@dataclass
class ImageImporter:
    """Checks the images of records, and copies them into the cache.

    With `publishes`, they also go to the store at once. That is for images which no corpus lists.
    """

    cache: Cache
    most_pixels: int
    publishes: bool = False

    def add(self, content: Any, folder: Location) -> StoredImage:
        data = bytes_of(content, folder)
        key = xxhash.xxh3_128_hexdigest(data)[:KEY_DIGITS]
        name = f"{IMAGES}/{key}"
        is_known = is_intact(self.cache.root / name)
        if is_known:
            with (self.cache.root / name).open("rb") as file:
                _, width, height, _ = _HEADER.unpack(file.read(_HEADER.size))
            check_size((width, height), self.most_pixels, name_of(content))
        else:
            width, height = decoded(data, self.most_pixels, name_of(content)).size
        stored = _HEADER.pack(_VERSION, width, height, len(data)) + data
        if not (is_known and self.cache.writes_here):
            self.cache.put(name, stored)
        if self.publishes and self.cache.store and not self.cache.store.has(name):
            self.cache.store.put(name, stored)
        return StoredImage(key, width, height)

    def text_record(self, record: Any, source: Source, folder: Location, keys: list[str]) -> TextRecord:
        """Import a record's images, add their keys to `keys`, and return what is left of it."""

        def mark_of(content: Any) -> str:
            image = self.add(content, folder)
            keys.append(image.key)
            return image.mark

        return without_images(record, source.columns, mark_of)

    def reader(
        self, interpreter: Interpreter, source: Source, input_: SourceFile | None, keys: list[str]
    ) -> Callable[[Any], tuple[Any, Numbers]]:
        """Return `interpreter.with_numbers` for records that may have images."""
        folder = folder_of(input_, source)

        def read(record: Any) -> tuple[Any, Numbers]:
            try:
                found = self.text_record(record, source, folder, keys)
                document, numbers = interpreter.with_numbers(found.record)
                return document_with_marks(document, found), numbers
            except BadImage as error:
                return Broken(str(error)), {}

        return read


def stored_size(files: TokenFiles, key: str) -> tuple[int, int, int]:
    """Return a stored image's width and height, and the number of its bytes."""
    version, width, height, length = _HEADER.unpack(files.read(f"{IMAGES}/{key}", 0, _HEADER.size))
    if version != _VERSION:
        raise DamagedCache(f"the stored image {key} has version {version}, and this release reads {_VERSION}")
    return width, height, length


def stored_bytes(files: TokenFiles, key: str) -> bytes:
    return files.read(f"{IMAGES}/{key}", _HEADER.size, stored_size(files, key)[2])


def listed_images(path: Path) -> Iterator[str]:
    """Yield the names of the images in a corpus's list. A corpus without images has no such file."""
    with contextlib.suppress(FileNotFoundError), path.open() as file:
        yield from (f"{IMAGES}/{line.strip()}" for line in file)


def stamp_of_images(input_: SourceFile, source: Source, cache: Cache) -> str:
    """Return a hash of the sizes and the times of the image files that this input names, so that an edit is noticed.

    The list of those files is cached, so the records are read for it only once.
    """
    folder = folder_of(input_, source)
    name = f"spans/{key_of('the files of images', input_.digest, str(folder), source.columns, _VERSION)}"
    if not is_intact(cache.root / name):
        Cache(cache.root).put(name, "".join(f"{json.dumps(path)}\n" for path in _paths(input_, source)).encode())

    def stamp(line: bytes) -> bytes:
        with contextlib.suppress(BadImage, OSError, ValueError):  # reading its record will report it
            if file := file_of(json.loads(line), folder):
                size, tag = file.version()
                return f"{file} {size} {tag or file.content_hash()}".encode()
        return b"missing"

    digest = xxhash.xxh3_128()
    with (cache.root / name).open("rb") as file:
        while lines := file.readlines(64 * _PATHS_AT_ONCE):
            digest.update(b"\n".join(map(stamp, lines) if folder.is_local else map_in_threads(stamp, lines)))
    return digest.hexdigest()


def _paths(input_: SourceFile, source: Source) -> Iterator[str]:
    for _, record in input_.records():
        contents = images_named_by(record, source)
        yield from (each for each in contents if isinstance(each, str) and not each.startswith("data:"))


def images_named_by(record: Any, source: Source) -> list[Any]:
    """Return the paths, URLs and bytes of a record's images, without reading any."""
    contents: list[Any] = []

    def note(content: Any) -> str:
        contents.append(content)
        return ""

    with contextlib.suppress(BadImage):
        without_images(record, source.columns, note)
    return contents
