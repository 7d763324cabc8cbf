"""Deciding whether a run loads its model's vision tower, where the recipe does not say."""

from __future__ import annotations

import contextlib
import itertools

from packtrain.data.cache.files import cache_root
from packtrain.data.cache.image_store import images_named_by
from packtrain.data.documents.shapes.fields import choose_fields
from packtrain.data.documents.sources import list_inputs
from packtrain.data.first_records import FILES, RECORDS
from packtrain.data.prepare import source_for_objective
from packtrain.errors import InputError
from packtrain.model.vision import has_a_tower
from packtrain.plugins.objectives import load_objective
from packtrain.recipe.data import Source
from packtrain.recipe.recipe import Recipe


def with_vision_stated(recipe: Recipe) -> Recipe:
    """Set `model.vision` to frozen if the model has a tower, and the first records of a source or a task have images.

    So a run on text alone neither holds the tower nor pays for its checks.
    """
    model = recipe.model
    if model.vision or recipe.rollouts or not has_a_tower(model):
        return recipe
    tasks = {f"evaluation.tasks.{number}": task.source for number, task in enumerate(recipe.evaluation.tasks)}
    objective = load_objective(recipe.full_objective)
    sources = {key: source_for_objective(key, each, objective.pairs) for key, each in recipe.sources_by_key().items()}
    if model.processor or any(_begins_with_images(key, each, recipe) for key, each in (sources | tasks).items()):
        return recipe.override({"model.vision": "frozen"})
    return recipe


def _begins_with_images(key: str, source: Source, recipe: Recipe) -> bool:
    with contextlib.suppress(InputError):  # preparing the data will report it
        for input_ in list_inputs(key, source, cache_root(recipe.data.cache), recipe.defaults_version, FILES):
            for _, record in itertools.islice(input_.records(), RECORDS):
                fields = choose_fields(record, source) if images_named_by(record, source) else None
                if fields and (fields.is_chat or "chosen" in fields.parts or key.startswith("evaluation")):
                    return True
    return bool(source.columns.get("images"))
