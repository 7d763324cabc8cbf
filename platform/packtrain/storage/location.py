"""A file or a folder at a path or a URI, and reading and writing it."""

from __future__ import annotations

import contextlib
import errno
import functools
import io
import json
import os
import re
import resource
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import IO, Any, TypeVar, cast
from urllib.parse import unquote, urlsplit

import pyarrow as pa
import xxhash
from pyarrow import fs

from packtrain.errors import InputError
from packtrain.storage.retries import retrying
from packtrain.text.credentials import refuse_credentials

T = TypeVar("T")
_QUEUED_BYTES = 40 << 20
_REQUESTS_AT_ONCE = 16
_COPIED_BLOCK = 1 << 24
_BLOCKS_AT_ONCE = 8  # of one file that is copied from an object store
_FILES_AT_ONCE = 4
_SPARE_FILES = 512
# S3 takes an object in at most 10,000 parts, and Arrow makes each of them 10 MiB.
LARGEST_OBJECT = 10_000 * (10 << 20)
_GUARDS: dict[str, Callable[[], None]] = {}  # by the path of a folder


def is_temporary(name: str) -> bool:
    """Return whether this is a name that `create` gives a file until it is whole."""
    return re.search(r"\.[0-9a-f]{8}\.tmp$", name) is not None


def make_room_for_open_files(count: int) -> bool:
    """Raise this process's limit of open files as far as it may.

    Return whether it can then keep `count` files open, and still work.
    """
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    return count + _SPARE_FILES < hard


def map_in_threads(function: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
    """Map the function over the items in threads, for calls that mostly wait for an object store."""
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as threads:
        return list(threads.map(function, items))


def copy_files(names: Iterable[str], source: Location, target: Location) -> None:
    """Copy files from one folder to another, several at a time."""
    with ThreadPoolExecutor(_FILES_AT_ONCE) as threads:
        list(threads.map(lambda name: (source / name).copy_to(target / name), names))


@functools.cache
def _file_system(uri: str) -> tuple[fs.FileSystem, str]:
    try:
        return fs.FileSystem.from_uri(uri)
    except pa.ArrowInvalid as error:
        raise InputError(f"{uri} is not a location that can be opened: {error}") from None


class _Flushing(io.RawIOBase):
    """An upload stream that flushes as it goes. Arrow queues an upload's parts without limit until it is told to."""

    def __init__(self, stream: pa.NativeFile) -> None:
        self._stream = stream
        self._queued = 0

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._stream.tell()

    def write(self, data: Any) -> int:
        view = memoryview(data).cast("B")
        if self.tell() + len(view) > LARGEST_OBJECT:
            raise OSError(errno.EFBIG, f"an object can take at most {LARGEST_OBJECT / 1e9:.0f} GB")
        for at in range(0, len(view), _QUEUED_BYTES):
            self._queued += self._stream.write(view[at : at + _QUEUED_BYTES])
            if self._queued >= _QUEUED_BYTES:
                self._stream.flush()
                self._queued = 0
        return len(view)


@dataclass(frozen=True)
class Location:
    """A file or a folder."""

    path: str  # absolute, or a URI without its query
    query: str = ""  # the URI's options, such as endpoint_override

    @classmethod
    def of(cls, location: str | os.PathLike[str]) -> Location:
        text = os.fspath(location)
        if text.startswith("file://"):
            text = unquote(urlsplit(text).path)
        if "://" not in text:
            return cls(os.path.abspath(os.path.expanduser(text)))
        refuse_credentials(text)
        path, mark, query = text.rpartition("?")
        return cls(path.rstrip("/"), query) if mark and "=" in query else cls(text.rstrip("/"))

    @classmethod
    def of_open(cls, file: IO[bytes]) -> Location:
        """Return the location of an open file.

        It need have no name, as with a temporary file that a kill is not to leave behind.
        """
        return cls(f"/proc/self/fd/{file.fileno()}")

    def __truediv__(self, name: str) -> Location:
        return Location(f"{self.path.rstrip('/')}/{name}", self.query)

    def __str__(self) -> str:
        return f"{self.path}?{self.query}" if self.query else self.path

    @property
    def name(self) -> str:
        return self.path.rsplit("/", 1)[-1]

    @property
    def parent(self) -> Location:
        return Location(self.path.rsplit("/", 1)[0] or "/", self.query)

    @property
    def is_local(self) -> bool:
        return self.path.startswith("/")

    def _resolve(self) -> tuple[fs.FileSystem, str]:
        if self.is_local:
            return fs.LocalFileSystem(), self.path
        scheme, _, rest = self.path.partition("://")
        bucket, _, key = rest.partition("/")
        system, root = _file_system(str(Location(f"{scheme}://{bucket}", self.query)))
        return system, f"{root.rstrip('/')}/{key}".rstrip("/")

    def guard_writes(self, check: Callable[[], None] | None) -> None:
        """Have `check` called, on any thread of this process, before each attempt to change anything in this folder."""
        if check:
            _GUARDS[self.path] = check
        else:
            _GUARDS.pop(self.path, None)

    def check_writable(self) -> None:
        for folder, check in list(_GUARDS.items()):
            if self.path.startswith(f"{folder}/"):
                check()

    def _info(self) -> fs.FileInfo:
        system, path = self._resolve()
        return retrying(lambda: system.get_file_info(path))

    def size(self) -> int | None:
        """Return the file's size in bytes, or None unless this is a file."""
        info = self._info()
        return info.size if info.is_file else None

    def is_dir(self) -> bool:
        return self._info().type == fs.FileType.Directory

    def names(self, recursive: bool = False, patient: bool = True) -> list[str]:
        """List what this folder holds, sorted. With `recursive`, list the relative paths of all files below it."""
        system, path = self._resolve()
        selector = fs.FileSelector(path, allow_not_found=True, recursive=recursive)
        found = retrying(lambda: system.get_file_info(selector)) if patient else system.get_file_info(selector)
        return sorted(info.path[len(path) :].strip("/") for info in found if info.is_file or not recursive)

    def sizes(self, recursive: bool = False) -> dict[str, int]:
        """Return the sizes of the files in this folder, by their relative paths, from one listing."""
        system, path = self._resolve()
        found = retrying(lambda: system.get_file_info(fs.FileSelector(path, allow_not_found=True, recursive=recursive)))
        return {info.path[len(path) :].strip("/"): info.size for info in found if info.is_file}

    def open(self) -> pa.NativeFile:
        system, path = self._resolve()
        return retrying(lambda: system.open_input_file(path))

    def read(self, offset: int = 0, length: int | None = None) -> bytes:
        system, path = self._resolve()

        def attempt() -> bytes:
            with system.open_input_file(path) as file:
                return file.read_at(file.size() if length is None else length, min(offset, file.size()))

        return retrying(attempt)

    def reader(self) -> Callable[[int, int], bytes]:
        """Return a function for many reads, each with an offset and a length.

        In an object store, each read is then one request instead of two.
        """
        if self.is_local:
            return self.read
        system, path = self._resolve()
        file = retrying(lambda: system.open_input_file(path))
        return lambda offset, length: retrying(lambda: file.read_at(length, min(offset, file.size())))

    def version(self) -> tuple[int, str | None]:
        """Return the file's size, and a tag that changes whenever its content does, if the storage has such a thing."""
        if self.is_local:  # no edit can keep the change time, or set it back
            stat = os.stat(self.path)
            return stat.st_size, f"{stat.st_mtime_ns} {stat.st_ctime_ns}"
        with self.open() as file:
            tags = file.metadata()
            tag = tags.get("ETag") or tags.get("generation")
            return file.size(), tag and tag.decode()

    def content_hash(self) -> str:
        digest = xxhash.xxh3_128()
        with self.open() as file:
            while block := file.read(1 << 22):
                digest.update(block)
        return digest.hexdigest()

    def read_json(self) -> Any:
        """Read the file as JSON. Return None if it is missing."""
        try:
            # Arrow asks for the size and then for that many bytes, so an object replaced meanwhile is cut short.
            with contextlib.suppress(ValueError):
                return json.loads(self.read())
            return json.loads(self.read())
        except FileNotFoundError:
            return None

    @contextlib.contextmanager
    def create(self, durable: bool = True) -> Iterator[IO[bytes]]:
        """Write a file that appears whole or not at all. `durable`: it also survives a power cut."""
        self.check_writable()
        if not self.is_local:
            system, path = self._resolve()
            # An object appears only when it is closed; one cut short is closed too, so take it away again.
            with system.open_output_stream(path, compression=None) as stream:
                try:
                    yield cast(IO[bytes], _Flushing(stream))
                except BaseException:
                    with contextlib.suppress(OSError):
                        stream.close()
                        system.delete_file(path)
                    raise
            return
        folder = os.path.dirname(self.path)
        temporary = f"{self.path}.{uuid.uuid4().hex[:8]}.tmp"
        os.makedirs(folder, exist_ok=True)
        try:
            with open(temporary, "wb") as file:
                yield file
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            os.replace(temporary, self.path)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(temporary)
        if durable:
            handle = os.open(folder, os.O_RDONLY)
            with contextlib.suppress(OSError):  # not every file system syncs folders
                os.fsync(handle)
            os.close(handle)

    def write(self, data: bytes, durable: bool = True) -> None:
        def attempt() -> None:
            with self.create(durable) as file:
                file.write(data)

        retrying(attempt)

    def write_json(self, value: Any, durable: bool = True) -> None:
        self.write(json.dumps(value, indent=1).encode() + b"\n", durable)

    def copy_to(self, target: Location) -> None:
        def attempt() -> None:
            with self.open() as source, target.create() as file, ThreadPoolExecutor(_BLOCKS_AT_ONCE) as threads:
                # One request to an object store carries a small part of what a node's network can.
                ahead: deque[Future[bytes]] = deque()
                for offset in range(0, source.size(), _COPIED_BLOCK):
                    ahead.append(threads.submit(source.read_at, _COPIED_BLOCK, offset))
                    if len(ahead) == (1 if self.is_local else _BLOCKS_AT_ONCE):
                        file.write(ahead.popleft().result())
                while ahead:
                    file.write(ahead.popleft().result())

        retrying(attempt)

    def remove(self) -> None:
        """Remove this file or folder, if it is there."""
        system, path = self._resolve()

        def attempt() -> None:
            self.check_writable()
            system.delete_dir(path) if self.is_dir() else system.delete_file(path)

        with contextlib.suppress(FileNotFoundError):
            retrying(attempt)
