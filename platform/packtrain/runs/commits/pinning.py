"""Holding a recipe's models and datasets to the versions that its run started from, even once those are gone."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from pathlib import Path
from typing import Any

from packtrain.checkpoint.references import Reference, is_run
from packtrain.data.documents.hub import pinned_revision
from packtrain.model.files import (
    pinned_revisions,
    revision_with_weights,
    with_the_code_of_its_run,
)
from packtrain.model.kept_inputs import KeptInput, inputs_of, restore
from packtrain.recipe.data import Source
from packtrain.recipe.model import Model
from packtrain.recipe.recipe import Recipe
from packtrain.runs.folder import RunFolder
from packtrain.runs.upgrades.defaults import about_the_run, related_runs, with_the_defaults_it_began_with
from packtrain.runs.upgrades.inputs import restore_small_files


def with_models_pinned(recipe: Recipe, folder: RunFolder | None) -> Recipe:
    """Return the recipe with its models and datasets held to the versions that the run in `folder` began with.

    Without a folder, or without an earlier start in it, they are held to today's.
    """
    stored = folder.stored_recipe() if folder else None
    if folder:
        recipe = with_the_defaults_it_began_with(recipe, folder)
        for run in related_runs(recipe, folder):
            with contextlib.suppress(*(OSError,) if run is not folder else ()):  # another's bucket may be out of reach
                recipe = recipe.override(_pins_for_what_is_gone(recipe, run))
    pins: dict[str, Any] = pinned_revisions(recipe, stored)
    pins |= _code_of_the_source(recipe.model, stored.model if stored else None)
    return recipe.override(pins | _dataset_pins(recipe, stored))


def _code_of_the_source(model: Model, earlier: Model | None) -> dict[str, Any]:
    """Return the overrides that give a model from another run's checkpoint that run's `model.code`."""
    if model.code or not (model.source and is_run(model.source)):
        return {}
    coded = earlier if earlier and earlier.code else with_the_code_of_its_run(model)
    return {"model.code": coded.code, "model.code_path": coded.code_path} if coded.code else {}


def _dataset_pins(recipe: Recipe, stored: Recipe | None) -> dict[str, str | None]:
    """Return the overrides that hold each hub dataset of the sources, the validation and the tasks to one commit."""

    def hub_sources(each: Recipe) -> dict[str, Source]:
        tasks = {f"evaluation.tasks.{number}": task.source for number, task in enumerate(each.evaluation.tasks)}
        return {key: source for key, source in (each.sources_by_key() | tasks).items() if source.hub}

    earlier = list(hub_sources(stored).values()) if stored else []
    return {f"{key}.revision": pinned_revision(source, earlier) for key, source in hub_sources(recipe).items()}


def _pins_for_what_is_gone(recipe: Recipe, folder: RunFolder) -> dict[str, str]:
    """Put the run's copy of each input that is gone into the cache, and return the overrides that find it there."""
    pins: dict[str, str] = {}
    stored = folder.stored_recipe()
    earlier_inputs = {each.key: each for each in inputs_of(stored)} if stored else {}
    for each in inputs_of(recipe):
        if (earlier := earlier_inputs.get(each.key)) is None or not _names_the_same(each, earlier):
            continue
        revision = pins.get(each.revision_key) or earlier.revision
        if each.key == "model.source" and is_run(each.name) and not revision:  # an earlier release pinned no content
            revision = revision_with_weights(each.name, _identity(folder).get(each.key))
        kept = replace(each, name=earlier.name)
        revision = restore(kept, folder.location, revision)
        if each.part == "files" and each.key.startswith("model."):
            revision = restore_small_files(folder, kept, revision)
        if revision and not each.revision:
            pins |= {each.key: earlier.name, each.revision_key: revision}
    return pins


def _names_the_same(asked: KeptInput, earlier: KeptInput) -> bool:
    """Return whether two starts name the same input.

    A recipe may name a run whose checkpoint the earlier start has written out as `RUN@N`.
    """
    if not is_run(earlier.name):
        return asked.name == earlier.name
    now, before = Reference.of(asked.name), Reference.of(earlier.name)
    return now.run == before.run and now.which in (None, "best", before.which)


def _identity(folder: RunFolder) -> dict[str, Any]:
    """Return the identity in the run's newest checkpoint. It is empty until the run has a checkpoint."""
    about = about_the_run(folder)
    return about["identity"] if about else {}


def known_weights(recipe: Recipe, folder: RunFolder) -> str | None:
    """Return the stored digest of the initial weights, or None if they must be hashed again.

    The stored one serves if the run is past its initial weights, and they are pinned where they would be fetched.
    """
    model = recipe.model
    if not model.source or (Path(model.source).is_dir() and not is_run(model.source)):
        return None
    stored = folder.stored_model()
    if stored and stored.source == model.source and stored.revision in (None, model.revision):
        return _identity(folder).get("model.source")
    return None
