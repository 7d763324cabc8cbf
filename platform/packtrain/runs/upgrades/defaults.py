"""A run keeps the defaults that it began with, as do its branches and its replays."""

from __future__ import annotations

from typing import Any

from packtrain.checkpoint.about import About, selection_version_of
from packtrain.checkpoint.references import Reference
from packtrain.data.cache.corpus import SELECTION_VERSION
from packtrain.data.steps.store import StepStore
from packtrain.layout.exact_layouts import stated_tensor_sizes
from packtrain.recipe.recipe import Recipe
from packtrain.runs.folder import RunFolder

# What a key meant under `defaults_version` 1 if the recipe left it out. The readers of the data ask for the version.
_FIRST_DEFAULTS = {"checkpoint.keep_best": 0}


def about_the_run(folder: RunFolder) -> About | None:
    """Return what the run's newest checkpoint says of it, or None if it has none."""
    checkpoint = next(folder.checkpoints.newest_first(lambda *_: None), None)
    return checkpoint.about if checkpoint else None


def related_runs(recipe: Recipe, folder: RunFolder) -> list[RunFolder]:
    """Return the recipe's own run, and then any run that it branches from or whose recipe it is."""
    others = (Reference.of(recipe.run.parent).run if recipe.run.parent else None, recipe.origin)
    return [folder, *(RunFolder(each) for each in dict.fromkeys(others) if each and each != folder.location)]


def with_the_defaults_it_began_with(recipe: Recipe, folder: RunFolder) -> Recipe:
    """Give the recipe the versions of the run that it continues, branches from or replays.

    A run that has trained nothing that it can go on from starts afresh, with today's defaults.
    """
    for run in related_runs(recipe, folder):
        about = about_the_run(run)
        if about or StepStore(run.location).read_index():
            return recipe.override(_versions(recipe, run.stored_recipe(), about))
    return recipe


def _versions(recipe: Recipe, stored: Recipe | None, about: About | None) -> dict[str, Any]:
    overrides: dict[str, Any] = {}
    if stored is None and about and "history" in about:
        stored = Recipe.from_stored(about["history"]["recipe"])
    if "defaults_version" not in recipe.typed and (stored is None or stored.defaults_version == 1):
        overrides["defaults_version"] = 1
    if overrides.get("defaults_version", recipe.defaults_version) == 1:
        stated = recipe.by_key()
        overrides |= {key: value for key, value in _FIRST_DEFAULTS.items() if key not in stated}
    if recipe.model.trainable_token_ids is None:  # they were chosen when the run began
        overrides["model.trainable_token_ids"] = (stored and stored.model.trainable_token_ids) or []
    if not recipe.model.vision and stored and stored.model.vision:
        overrides["model.vision"] = stored.model.vision
    elif not recipe.model.vision and about and "multimodal" in about and stored and stored.data.broken == "skip":
        overrides["model.vision"] = about["identity"].get("model.vision", "none")  # it passed over any with images
    kept = stored and stored.train.exact_tensor
    if kept and not recipe.train.exact_tensor and not any(kept % size for size in stated_tensor_sizes(recipe)):
        overrides["train.exact_tensor"] = kept
    began_with = selection_version_of(about) if about else stored and stored.data.selection_version
    if not recipe.data.selection_version and began_with not in (None, SELECTION_VERSION):
        overrides["data.selection_version"] = began_with
    return overrides
