"""A run's own copies of the models that it was made from, in its folder's `inputs-v1/`.

Every run keeps its model's config and tokenizer, and any initial adapter. It also keeps the weights that it goes on
reading, if they came from somewhere that does not last: another run's checkpoint, or the folder of a Ray job.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import xxhash

from packtrain.checkpoint.references import is_run
from packtrain.errors import InputError
from packtrain.model.cache import ModelPart, atomic_cache_folder, cached_revision, folder_of_a_copy
from packtrain.model.files import FILES_OF, files_matching, local_folder
from packtrain.recipe.inputs import TEACHER, named_inputs
from packtrain.recipe.paths import is_in_a_jobs_folder
from packtrain.recipe.recipe import Recipe
from packtrain.storage.location import Location, copy_files, is_temporary

COPIES = "inputs-v1"
COPIED_FROM = "copied-from"  # written last, so a copy that has it is whole
_PARTS: dict[str, tuple[ModelPart, ...]] = {
    "model": ("files", "weights"),
    "tokenizer": ("files",),
    "adapter": ("adapter",),
}


@dataclass(frozen=True)
class KeptInput:
    key: str
    name: str
    revision_key: str
    revision: str | None
    part: ModelPart

    def copy_in(self, run: Location) -> Location:
        return run / COPIES / (f"{self.key}.weights" if self.part == "weights" else self.key)

    @property
    def may_vanish(self) -> bool:
        return is_run(self.name) or is_in_a_jobs_folder(self.name)


def inputs_of(recipe: Recipe) -> Iterator[KeptInput]:
    """Yield each part of a model that the recipe names. A model's small files come before its weights."""
    for key, name, revision_key, revision, content in named_inputs(recipe):
        yield from (KeptInput(key, name, revision_key, revision, part) for part in _PARTS[content])


def keep_inputs(recipe: Recipe, run: Location, needs_its_initial_weights: bool) -> None:
    for each in inputs_of(recipe):
        is_needed = needs_its_initial_weights or each.key != "model.source"
        if each.part != "weights" or (is_needed and each.may_vanish):
            _keep(each, run)


def _keep(input_: KeptInput, run: Location) -> None:
    source = local_folder(input_.key, input_.name, input_.revision, input_.part)
    copy = input_.copy_in(run)
    names = files_matching(source, FILES_OF[input_.part])
    stats = {name: (source / name).stat() for name in names}
    version: Any = {name: [str(source / name), stat.st_size, stat.st_mtime_ns] for name, stat in stats.items()}
    if input_.part == "weights" and is_run(input_.name):  # its revision is a digest, and its cached copy comes and goes
        version = input_.revision
    if not is_a_copy_of(copy, version):
        (copy / COPIED_FROM).remove()
        copy.remove()
        _share_or_copy(names, Location.of(source), copy, may_share=is_run(input_.name))
        (copy / COPIED_FROM).write_json(version)


def is_a_copy_of(copy: Location, version: Any) -> bool:
    with contextlib.suppress(ValueError):
        return version is not None and (copy / COPIED_FROM).read_json() == version
    return False


def _share_or_copy(names: list[str], source: Location, target: Location, may_share: bool) -> None:
    """Hard-link the files where that is allowed and possible, and copy the rest.

    The files of the cache and of a run's copies are never changed, so on one disk they can be shared.
    """
    left = list(names)
    with contextlib.suppress(OSError):
        while left and may_share and source.is_local and target.is_local:
            os.makedirs((target / left[-1]).parent.path, exist_ok=True)
            os.link((source / left[-1]).path, (target / left[-1]).path)
            left.pop()
    copy_files(left, source, target)


def files_of_a_copy(copy: Location) -> list[str]:
    """Return the names of a copy's files, or none unless the copy is whole."""
    names = copy.names(recursive=True)
    return [name for name in names if name != COPIED_FROM and not is_temporary(name)] if COPIED_FROM in names else []


def restore(input_: KeptInput, run: Location, revision: str | None) -> str | None:
    """Put the run's copy into the cache if the input itself is gone. Returns the revision that then finds it."""
    copy = input_.copy_in(run)
    if cached_revision(revision, input_.part) or not (names := files_of_a_copy(copy)):
        return revision
    if input_.part != "weights" or not is_run(input_.name):  # looking for those would export them again
        with contextlib.suppress(InputError):
            local_folder(input_.key, input_.name, revision, input_.part)
            return revision
    revision = revision or xxhash.xxh3_64_hexdigest((copy / COPIED_FROM).read())
    with atomic_cache_folder(folder_of_a_copy(input_.part, revision)) as draft:
        _share_or_copy(names, copy, Location.of(draft), may_share=True)
    return revision


def with_its_base_restored(stored: Recipe, run: Location) -> Recipe:
    """Return the run's recipe with revisions that find its initial model, tokenizer and adapter, if it has kept them.

    A teacher is left alone, since an export has no use for it and its copy may be large.
    """
    revisions: dict[str, str | None] = {}
    for each in inputs_of(stored):
        if each.key != TEACHER:
            revisions[each.revision_key] = restore(each, run, revisions.get(each.revision_key) or each.revision)
    return stored.override({key: revision for key, revision in revisions.items() if revision})
