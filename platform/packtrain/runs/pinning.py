"""Holding a recipe's models to the commits and checkpoints that its run started from."""

from __future__ import annotations

from packtrain.checkpoint.references import is_run
from packtrain.model_files import pinned_checkpoint, pinned_revisions
from packtrain.recipe.recipe import Recipe
from packtrain.runs.folder import RunFolder


def with_models_pinned(recipe: Recipe, folder: RunFolder | None) -> Recipe:
    """Without a folder, or without an earlier start in it, they are held to today's."""
    pins = pinned_revisions(recipe.model, folder.stored_model if folder else lambda: None)
    if recipe.lora and recipe.lora.source and is_run(recipe.lora.source):
        stored = folder.stored_recipe() if folder else None
        earlier = stored.lora.source if stored and stored.lora else None
        pins["lora.source"] = pinned_checkpoint(recipe.lora.source, earlier)
    return recipe.override(pins)
