"""A run keeps the defaults that it began with, as do its branches and its replays."""

from __future__ import annotations

from typing import Any

from packtrain.checkpoint.about import About
from packtrain.checkpoint.references import Reference
from packtrain.data.steps.store import StepStore
from packtrain.recipe.recipe import Recipe
from packtrain.runs.folder import RunFolder

# What a key meant under `defaults_version` 1 if the recipe left it out. The readers of the data ask for the version.
_FIRST_DEFAULTS = {"checkpoint.keep_best": 0, "model.reset_tokens": [], "moe.accept_export_without_bias": True}


def about_the_run(folder: RunFolder) -> About | None:
    """Return what the run's newest checkpoint says of it, or None if it has none."""
    checkpoint = next(folder.checkpoints.newest_first(lambda *_: None), None)
    return checkpoint.about if checkpoint else None


def with_the_defaults_it_began_with(recipe: Recipe, folder: RunFolder) -> Recipe:
    """Give the recipe the versions of the run that it continues, branches from or replays.

    A run that has trained nothing that it can go on from starts afresh, with today's defaults.
    """
    others = (Reference.of(recipe.run.parent).run if recipe.run.parent else None, recipe.origin)
    for run in (folder, *(RunFolder(each) for each in others if each)):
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
    had_no_other = about and "data.selection_version" not in about["identity"]
    if not recipe.data.selection_version and (had_no_other or (stored and stored.data.selection_version == 1)):
        overrides["data.selection_version"] = 1
    return overrides
