"""A run that starts from another's checkpoint. The parent's folder is only ever read."""

from __future__ import annotations

from packtrain.checkpoint.references import Reference
from packtrain.checkpoint.store import Checkpoint
from packtrain.errors import InputError
from packtrain.model_files import pinned_checkpoint
from packtrain.recipe.recipe import Recipe
from packtrain.runs.folder import RunFolder


def with_parent_pinned(recipe: Recipe, folder: RunFolder) -> Recipe:
    """`run.from` with its iteration written out. A branch that has a checkpoint of its own needs no parent any more."""
    stored = folder.stored_recipe()
    asked, earlier = recipe.run.parent, stored.run.parent if stored else None
    if asked and Reference.of(asked).run == folder.location:
        raise InputError(
            f"run.from and run.dir are both {folder.location}; name a new run.dir, or use `packtrain rollback`"
        )
    if folder.checkpoints.iterations():
        which = Reference.of(asked).which if asked else None
        if asked and (not earlier or (isinstance(which, int) and which != Reference.of(earlier).which)):
            raise InputError(f"{folder.location} holds a run that did not start from {asked}; name a new run.dir")
        return recipe.override({"run.from": earlier})
    if asked is None:
        return recipe
    try:
        recipe = recipe.override({"run.from": pinned_checkpoint(asked, earlier)})
        parent_checkpoint(recipe)
    except InputError as error:
        replay = ". A branch's own recipe.yaml replays from the start with run.from=null" if recipe.phases else ""
        raise InputError(f"run.from: {error}{replay}") from None
    return recipe


def parent_checkpoint(recipe: Recipe) -> Checkpoint | None:
    return Reference.of(recipe.run.parent).open() if recipe.run.parent else None


def parent_folder(recipe: Recipe) -> RunFolder:
    return RunFolder(Reference.of(recipe.run.parent or "").run)


def branch_point(recipe: Recipe) -> int:
    """The last iteration that the parent trained; 0 for a run that has none."""
    which = Reference.of(recipe.run.parent).which if recipe.run.parent else 0
    return which if isinstance(which, int) else 0
