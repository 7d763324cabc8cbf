"""Finding the recipe's objective, and carrying the user's own to the ranks. The built-in ones cost no torch here."""

from __future__ import annotations

import contextlib
import functools
import importlib
import io
import os
import pickle
import pkgutil
import re
import sys
import traceback
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cloudpickle

from packtrain.errors import InputError
from packtrain.metrics.fields import FIELDS
from packtrain.recipe.sections import ObjectiveSection

_CLASSES = {
    "lm": "packtrain.trainer.objectives.objective:LanguageModelling",
    "dpo": "packtrain.trainer.objectives.dpo:DPO",
}


@dataclass(frozen=True)
class ObjectiveCode:
    kind: str = "lm"
    arguments: dict[str, Any] = field(default_factory=dict)
    pairs: bool = False
    needs_reference: bool = False
    pickled: bytes | None = None  # the user's class: by name, or with its code if a script or a notebook defines it
    folder: str | None = None  # `objective.path`
    sources: bytes = b""  # a zip file of its modules, since the nodes may not have that folder

    def create(self) -> Any:
        if self.pickled is None:
            return pkgutil.resolve_name(_CLASSES[self.kind])(**self.arguments)
        with _importing_from(_in_memory(self.sources) if self.sources else None):
            return pickle.loads(self.pickled)(**self.arguments)

    def with_own_paths(self, trace: str) -> str:
        return trace.replace(_in_memory(self.sources), self.folder) if self.sources and self.folder else trace


@functools.cache
def _in_memory(archive: bytes) -> str:
    """A path to import from, which leaves no file behind."""
    descriptor = os.memfd_create("packtrain-objective")
    with open(descriptor, "wb", closefd=False) as file:
        file.write(archive)
    return f"/proc/self/fd/{descriptor}"


def source_files(section: ObjectiveSection) -> dict[str, str]:
    """By their paths within `objective.path`: the objective's package, and the modules beside it."""
    if not section.path:
        return {}
    folder = Path(section.path)
    package = re.split(r"[.:]", section.kind)[0]
    return {
        str(file.relative_to(folder)): str(file) for file in (*folder.glob("*.py"), *(folder / package).rglob("*.py"))
    }


def _zipped(files: dict[str, str]) -> bytes:
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        for folder in {parent for name in files for parent in Path(name).parents[:-1]}:
            archive.mkdir(str(folder))  # or a package without an __init__.py would not be found
        for name, path in files.items():
            archive.write(path, name)
    return content.getvalue() if files else b""


def load_objective(section: ObjectiveSection) -> ObjectiveCode:
    if section.kind == "lm":
        return ObjectiveCode()
    if section.kind == "dpo":
        return ObjectiveCode("dpo", {"beta": section.beta or 0.1}, pairs=True, needs_reference=True)
    arguments = section.options | ({} if section.beta is None else {"beta": section.beta})
    try:
        with _importing_from(section.path):
            found = pkgutil.resolve_name(section.kind)
            objective = found(**arguments)
            pickled = cloudpickle.dumps(found)
    except Exception as error:  # the user's module and constructor may raise anything
        own = [each for each in traceback.extract_tb(error.__traceback__) if not _is_machinery(each.filename)]
        trace = "".join([*traceback.format_list(own), *traceback.format_exception_only(error)]).rstrip()
        missing = isinstance(error, ModuleNotFoundError) and not own
        fix = "\nPut the module beside the recipe or in the current folder, or install it" if missing else ""
        raise InputError(f"objective.kind {section.kind} cannot be loaded:\n{trace}{fix}") from None
    _check(section.kind, objective)
    pairs = getattr(objective, "data", "") == "pairs"
    needs_reference = getattr(objective, "needs_reference", False)
    sources = _zipped(source_files(section))
    return ObjectiveCode(section.kind, arguments, pairs, bool(needs_reference), pickled, section.path, sources)


def _is_machinery(file: str) -> bool:
    return file in (__file__, pkgutil.__file__, importlib.__file__) or file.startswith("<frozen")


@contextlib.contextmanager
def _importing_from(folder: str | None) -> Iterator[None]:
    sys.path[:0] = added = [folder] if folder else []
    importlib.invalidate_caches()
    try:
        yield
    finally:
        for each in added:
            sys.path.remove(each)
            if each not in sys.path:  # for its later imports
                sys.path.append(each)


def _check(kind: str, objective: Any) -> None:
    metrics = getattr(objective, "metrics", ())
    data = getattr(objective, "data", "documents")
    if not callable(objective):
        raise InputError(f"objective.kind {kind} has no __call__(self, outputs); see packtrain.Objective")
    if data not in ("documents", "pairs"):
        raise InputError(f'objective.kind {kind} has data = {data!r}; use "documents" or "pairs"')
    if getattr(objective, "needs_reference", False) and data != "pairs":
        raise InputError(f'objective.kind {kind} has needs_reference, which scores pairs; add data = "pairs"')
    if not isinstance(metrics, list | tuple):
        raise InputError(f"objective.kind {kind}: metrics must be a tuple of names, and is {metrics!r}")
    for name in metrics:
        if not isinstance(name, str) or name in FIELDS or not re.fullmatch(r"(?!validation_)\w+", name):
            raise InputError(f"objective.kind {kind}: the metric {name!r} is no word, or is in every record; rename it")
