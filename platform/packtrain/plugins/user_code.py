"""The user's own modules: importing them here, and carrying them to ranks whose nodes may not have their folder."""

from __future__ import annotations

import contextlib
import functools
import importlib
import io
import os
import pkgutil
import sys
import traceback
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from packtrain.errors import InputError
from packtrain.plugins.imports import source_files


@dataclass(frozen=True)
class Modules:
    folder: str | None = None
    archive: bytes = b""  # a zip file of them

    @classmethod
    def around(cls, name: str, folder: str | None) -> Modules:
        return cls(folder, _zipped(source_files(name, folder)))

    def importable(self) -> contextlib.AbstractContextManager[None]:
        return importing_from(_in_memory(self.archive) if self.archive else None)

    def load(self, name: str) -> None:
        with self.importable():
            importlib.import_module(name)

    def with_own_paths(self, trace: str) -> str:
        return trace.replace(_in_memory(self.archive), self.folder) if self.archive and self.folder else trace


@functools.cache
def _in_memory(archive: bytes) -> str:
    """A path to import from, which leaves no file behind."""
    descriptor = os.memfd_create("packtrain-code")
    with open(descriptor, "wb", closefd=False) as file:
        file.write(archive)
    return f"/proc/self/fd/{descriptor}"


def _zipped(files: dict[str, str]) -> bytes:
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        for folder in {parent for name in files for parent in Path(name).parents[:-1]}:
            archive.mkdir(str(folder))  # or a package without an __init__.py would not be found
        for name, path in files.items():
            archive.write(path, name)
    return content.getvalue() if files else b""


@contextlib.contextmanager
def loading(key: str, name: str, folder: str | None) -> Iterator[None]:
    """Around the first import of what this recipe key names. An error shows the user's part of its traceback."""
    try:
        with importing_from(folder):
            yield
    except Exception as error:  # the user's module and constructor may raise anything
        own = [each for each in traceback.extract_tb(error.__traceback__) if not _is_machinery(each.filename)]
        trace = "".join([*traceback.format_list(own), *traceback.format_exception_only(error)]).rstrip()
        missing = isinstance(error, ModuleNotFoundError) and not own
        fix = "\nPut the module beside the recipe or in the current folder, or install it" if missing else ""
        raise InputError(f"{key} {name} cannot be loaded:\n{trace}{fix}") from None


def _is_machinery(file: str) -> bool:
    return file in (pkgutil.__file__, importlib.__file__) or file.startswith(("<frozen", os.path.dirname(__file__)))


def import_model_code(name: str, folder: str | None) -> str | None:
    """Returns the folder that it looked in: the current one, if the stated one is gone, as a finished job's is."""
    folder = os.getcwd() if folder and not os.path.isdir(folder) else folder
    with loading("model.code", name, folder):
        importlib.import_module(name)
    return folder


@contextlib.contextmanager
def importing_from(folder: str | None) -> Iterator[None]:
    sys.path[:0] = added = [folder] if folder else []
    importlib.invalidate_caches()
    try:
        yield
    finally:
        for each in added:
            sys.path.remove(each)
            if each not in sys.path:  # for its later imports
                sys.path.append(each)


class UsersCodeFailed(Exception):
    """The user's objective or optimiser raised an error. The message names which, and has the user's traceback."""


@contextlib.contextmanager
def users_call(what: str, modules: Modules) -> Iterator[None]:
    """Around a rank's call of the user's class."""
    try:
        yield
    except Exception as error:
        own = error.__traceback__
        for _ in range(2):  # this frame, and that of the call
            own = own and own.tb_next
        trace = modules.with_own_paths("".join(traceback.format_exception(type(error), error, own)).rstrip())
        raise UsersCodeFailed(f"the {what} failed:\n{trace[-4000:]}") from error
