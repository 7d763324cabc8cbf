"""What a checkpoint says of how its run was trained."""

from __future__ import annotations

from dataclasses import dataclass

from packtrain.checkpoint.store import StoredCheckpoint
from packtrain.data.order.plan import Standing
from packtrain.recipe.recipe import Recipe


@dataclass(frozen=True)
class History:
    """The recipe that led to a checkpoint, with every change as a phase, and the run's place in the data."""

    recipe: Recipe
    digests: list[str]  # of the documents of each source that the run has had so far
    lengths: dict[int, int]  # as in `PreparedData`
    standing: Standing
    anchor: Standing | None  # where the run stood at the last change that its recipe does not describe

    @classmethod
    def of(cls, checkpoint: StoredCheckpoint) -> History:
        """Read the history that the checkpoint stores."""
        stored = checkpoint.about["history"]
        recipe = Recipe.from_stored(stored["recipe"])
        standing = Standing.from_json(stored["standing"])
        digests = checkpoint.about["identity"]["data.sources"][: len(standing.positions)]
        anchor = Standing.from_json(stored["anchor"]) if stored["anchor"] else None
        return cls(recipe, digests, dict(stored["lengths"]), standing, anchor)
