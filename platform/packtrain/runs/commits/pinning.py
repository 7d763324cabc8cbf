"""Holding a recipe's models and datasets to the versions that its run started from, even once those are gone."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from packtrain.checkpoint.references import is_run
from packtrain.data.documents.hub import pinned_revision
from packtrain.errors import InputError
from packtrain.model.cache import Part, cache_a_copy
from packtrain.model.files import (
    FILES_OF,
    files_matching,
    local_folder,
    pinned_checkpoint,
    pinned_revisions,
    revision_with_weights,
)
from packtrain.model.teacher import pinned_teacher
from packtrain.recipe.recipe import Recipe
from packtrain.recipe.sections import Source
from packtrain.runs.commits.defaults import about_the_run, with_the_defaults_it_began_with
from packtrain.runs.folder import RunFolder
from packtrain.storage.location import Location, is_temporary

_COPIES = "inputs-v1"
_COPIED_FROM = "copied-from"


class _Input(NamedTuple):
    """Files that a run reads at every start."""

    key: str
    name: str
    revision_key: str
    revision: str | None
    part: Part


def _inputs(recipe: Recipe) -> Iterator[_Input]:
    model = recipe.model
    lora = recipe.lora
    if model.source:
        yield _Input("model.source", model.source, "model.revision", model.revision, "files")
    if model.tokenizer and model.tokenizer != "bytes":
        yield _Input("model.tokenizer", model.tokenizer, "model.tokenizer_revision", model.tokenizer_revision, "files")
    if lora and lora.source:
        yield _Input("lora.source", lora.source, "lora.revision", lora.revision, "adapter")


def with_models_pinned(recipe: Recipe, folder: RunFolder | None) -> Recipe:
    """Without a folder, or without an earlier start in it, they are held to today's."""
    stored = folder.stored_recipe() if folder else None
    if folder:
        recipe = with_the_defaults_it_began_with(recipe, folder)
    if folder and stored:
        recipe = recipe.override(_pins_for_what_has_changed(recipe, stored, folder))
    pins = pinned_revisions(recipe.model, lambda: stored.model if stored else None)
    if (lora := recipe.lora) and lora.source and is_run(lora.source):
        earlier = (stored.lora.source, stored.lora.revision) if stored and stored.lora else (None, None)
        pinned = pinned_checkpoint("lora.source", lora.source, lora.revision, *earlier)
        pins |= dict(zip(("lora.source", "lora.revision"), pinned, strict=True))
    if teacher := recipe.teacher:
        pins |= pinned_teacher(teacher, stored.teacher if stored else None)
    return recipe.override(pins | _dataset_pins(recipe, stored))


def _dataset_pins(recipe: Recipe, stored: Recipe | None) -> dict[str, str | None]:
    """Return the overrides that hold each hub dataset of the sources, the validation and the tasks to one commit."""

    def hub_sources(each: Recipe) -> dict[str, Source]:
        tasks = {f"evaluation.tasks.{number}": task.source for number, task in enumerate(each.evaluation.tasks)}
        return {key: source for key, source in (each.sources_by_key() | tasks).items() if source.hub}

    earlier = list(hub_sources(stored).values()) if stored else []
    return {f"{key}.revision": pinned_revision(source, earlier) for key, source in hub_sources(recipe).items()}


def _pins_for_what_has_changed(recipe: Recipe, stored: Recipe, folder: RunFolder) -> dict[str, str]:
    """Where the run's earlier input cannot be had any more, its own copy goes into the cache under a revision."""
    pins = {}
    earlier_inputs = {each.key: each for each in _inputs(stored)}
    for each in _inputs(recipe):
        if (earlier := earlier_inputs.get(each.key)) is None or earlier.name != each.name:
            continue
        revision = earlier.revision
        if each.key == "model.source" and is_run(each.name) and not revision:  # an earlier release pinned no content
            revision = revision_with_weights(each.name, _identity(folder).get(each.key))
        try:
            local_folder(each.key, each.name, revision, each.part)
        except InputError:
            if files := _own_copy(folder, each) or _from_the_checkpoint(folder, stored, each):
                revision = cache_a_copy(files, each.part, revision)
        if revision and not each.revision:
            pins[each.revision_key] = revision
    return pins


def keep_small_files(recipe: Recipe, folder: RunFolder) -> None:
    """The initial model's config and tokenizer, and any initial adapter, which no checkpoint holds as they were."""
    for each in _inputs(recipe):
        source = local_folder(each.key, each.name, each.revision, each.part)
        copy = _copy_of(folder, each)
        files = {name: source / name for name in files_matching(source, FILES_OF[each.part])}
        version = {name: [str(path), path.stat().st_size, path.stat().st_mtime_ns] for name, path in files.items()}
        if _is_a_copy_of(copy, version):
            continue
        (copy / _COPIED_FROM).remove()
        copy.remove()
        for name, path in files.items():
            Location.of(path).copy_to(copy / name)
        (copy / _COPIED_FROM).write_json(version)


def _is_a_copy_of(copy: Location, version: dict[str, Any]) -> bool:
    with contextlib.suppress(ValueError):
        return (copy / _COPIED_FROM).read_json() == version
    return False


def _copy_of(folder: RunFolder, input_: _Input) -> Location:
    return folder.location / _COPIES / input_.key


def _own_copy(folder: RunFolder, input_: _Input) -> dict[str, bytes]:
    copy = _copy_of(folder, input_)
    names = copy.names(recursive=True)
    return {name: (copy / name).read() for name in names if name != _COPIED_FROM} if _COPIED_FROM in names else {}


def _from_the_checkpoint(folder: RunFolder, stored: Recipe, input_: _Input) -> dict[str, bytes]:
    """A run of an earlier release has no copy. Unless it added tokens, what it keeps for exports is as good."""
    about = about_the_run(folder)
    if input_.part != "files" or not about or about["identity"].get("model.add_tokens"):
        return {}
    files = {name: (folder.tokenizer / name).read() for name in folder.tokenizer.names() if not is_temporary(name)}
    return files | {"config.json": json.dumps(about["config"]).encode()}


def _identity(folder: RunFolder) -> dict[str, Any]:
    """Empty until the run has a checkpoint."""
    about = about_the_run(folder)
    return about["identity"] if about else {}


def known_weights(recipe: Recipe, folder: RunFolder) -> str | None:
    """The digest of the initial weights, if the run is past them and they are pinned where they would be fetched."""
    model = recipe.model
    if not model.source or (Path(model.source).is_dir() and not is_run(model.source)):
        return None
    stored = folder.stored_model()
    if stored and stored.source == model.source and stored.revision in (None, model.revision):
        return _identity(folder).get("model.source")
    return None
