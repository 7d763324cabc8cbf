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
    """Carries the user's Python modules to the ranks, as a zip file that they import from memory."""

    folder: str | None = None
    archive: bytes = b""  # a zip file of them

    @classmethod
    def around(cls, name: str, folder: str | None) -> Modules:
        """Pack the module of `name`, and the modules in the folder that it imports."""
        return cls(folder, _zipped(source_files(name, folder)))

    def importable(self) -> contextlib.AbstractContextManager[None]:
        """Return a context in which the packed modules can be imported."""
        return importing_from(_in_memory(self.archive) if self.archive else None)

    def load(self, name: str) -> None:
        with self.importable():
            importlib.import_module(name)

    def with_original_paths(self, trace: str) -> str:
        """Rewrite a traceback so that it shows the user's folder, and not the archive in memory."""
        return trace.replace(_in_memory(self.archive), self.folder) if self.archive and self.folder else trace


@functools.cache
def _in_memory(archive: bytes) -> str:
    """Return a path from which the archive can be imported, and which leaves no file behind."""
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
    """Wrap the first import of what the recipe's `key` names. An error shows the user's part of its traceback."""
    try:
        with importing_from(folder):
            yield
    except Exception as error:  # the user's module and constructor may raise anything
        user_frames = [
            frame for frame in traceback.extract_tb(error.__traceback__) if not _is_machinery(frame.filename)
        ]
        trace = "".join([*traceback.format_list(user_frames), *traceback.format_exception_only(error)]).rstrip()
        missing = isinstance(error, ModuleNotFoundError) and not user_frames
        fix = "\nPut the module beside the recipe or in the current folder, or install it" if missing else ""
        raise InputError(f"{key} {name} cannot be loaded:\n{trace}{fix}") from None


def _is_machinery(file: str) -> bool:
    return file in (pkgutil.__file__, importlib.__file__) or file.startswith(("<frozen", os.path.dirname(__file__)))


def import_model_code(name: str, folder: str | None) -> str | None:
    """Import the module of `model.code`, and return the folder that was searched.

    That is the current folder if the stated one is gone, as a finished job's is.
    """
    folder = os.getcwd() if folder and not os.path.isdir(folder) else folder
    with loading("model.code", name, folder):
        importlib.import_module(name)
    return folder


@contextlib.contextmanager
def importing_from(folder: str | None) -> Iterator[None]:
    """Put the folder first on `sys.path` within the context, and last afterwards."""
    sys.path[:0] = added = [folder] if folder else []
    importlib.invalidate_caches()
    try:
        yield
    finally:
        for path in added:
            sys.path.remove(path)
            if path not in sys.path:  # for its later imports
                sys.path.append(path)


class UsersCodeFailed(Exception):
    """The user's objective or optimiser raised an error. The message names which, and has the user's traceback."""


@contextlib.contextmanager
def users_call(what: str, modules: Modules) -> Iterator[None]:
    """Wrap a rank's call of the user's class, and turn any error into `UsersCodeFailed`."""
    try:
        yield
    except Exception as error:
        user_traceback = error.__traceback__
        for _ in range(2):  # this frame, and that of the call
            user_traceback = user_traceback and user_traceback.tb_next
        trace = modules.with_original_paths(
            "".join(traceback.format_exception(type(error), error, user_traceback)).rstrip()
        )
        raise UsersCodeFailed(f"the {what} failed:\n{trace[-4000:]}") from error
