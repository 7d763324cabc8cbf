"""A run that starts from another's checkpoint. The parent's folder is only ever read."""

from __future__ import annotations

import math

from packtrain.checkpoint.references import Reference
from packtrain.checkpoint.store import StoredCheckpoint
from packtrain.errors import InputError
from packtrain.model.files import pinned_checkpoint
from packtrain.recipe.recipe import Recipe
from packtrain.recipe.running import RunSection
from packtrain.runs.folder import RunFolder
from packtrain.runs.records.journal import read_lines


def with_parent_pinned(recipe: Recipe, folder: RunFolder) -> Recipe:
    """Return the recipe with the iteration and the digest of its `run.from` checkpoint written out.

    A branch that has a checkpoint needs no parent any more.
    """
    stored = folder.stored_recipe()
    asked = recipe.run.parent
    earlier = stored.run if stored else RunSection()
    if asked and Reference.of(asked).run == folder.location:
        raise InputError(
            f"run.from and run.dir are both {folder.location}; name a new run.dir, or use `packtrain rollback`"
        )
    if folder.checkpoints.iterations():
        if asked and not _may_be_its_parent(Reference.of(asked), earlier):
            raise InputError(f"{folder.location} holds a run that did not start from {asked}; name a new run.dir")
        return recipe.override({"run.from": earlier.parent, "run.revision": earlier.revision})
    if asked is None:
        return recipe
    try:
        _refuse_a_parent_that_was_trained_again(recipe)
        pinned = pinned_checkpoint("run.from", asked, recipe.run.revision, earlier.parent, earlier.revision)
        recipe = recipe.override(dict(zip(("run.from", "run.revision"), pinned, strict=True)))
        parent_checkpoint(recipe)
    except InputError as error:
        replay = (
            ". A branch's own recipe.yaml replays from the start with run.from=null"
            if recipe.phases or recipe.origin
            else ""
        )
        raise InputError(f"run.from: {str(error).removeprefix('run.from: ')}{replay}") from None
    return recipe


def _may_be_its_parent(asked: Reference, earlier: RunSection) -> bool:
    """Return whether the asked checkpoint may be the one that this branch began from.

    Another folder may be the parent, moved. Then its checkpoint tells, if it still has that.
    """
    if not earlier.parent:
        return False
    began = Reference.of(earlier.parent)
    if isinstance(asked.which, int) and asked.which != began.which:
        return False
    if asked.run == began.run or not earlier.revision or began.which not in asked.store.iterations():
        return True
    return asked.store.with_digest(int(began.which or 0), earlier.revision) is not None


def _refuse_a_parent_that_was_trained_again(recipe: Recipe) -> None:
    """Refuse to replay a branch whose parent has since been rolled back to before the branch point.

    This concerns a branch that an earlier release made, whose recipe names its parent by iteration alone.
    """
    branch = RunFolder(recipe.origin) if recipe.origin and not recipe.run.revision else None
    if (
        not branch
        or not (stored := branch.stored_recipe())
        or stored.run.parent != recipe.run.parent
        or stored.run.revision
    ):
        return
    if parent_was_trained_again(branch, recipe):
        raise InputError(f"{recipe.run.parent} was rolled back and trained again after {branch.location} began from it")


def parent_was_trained_again(branch: RunFolder, recipe: Recipe) -> bool:
    """Return whether the branch's parent has since gone back to before the branch point."""
    began = min(
        (event["time"] for _, event in read_lines(branch.events) if event["event"] == "branch"), default=math.inf
    )
    return any(
        event["event"] == "rollback" and event["time"] > began and event["iteration"] < branch_point(recipe)
        for _, event in read_lines(parent_folder(recipe).events)
    )


def parent_checkpoint(recipe: Recipe) -> StoredCheckpoint | None:
    return Reference.of(recipe.run.parent).open(recipe.run.revision) if recipe.run.parent else None


def parent_folder(recipe: Recipe) -> RunFolder:
    return RunFolder(Reference.of(recipe.run.parent or "").run)


def branch_point(recipe: Recipe) -> int:
    """Return the last iteration that the run's parent trained, or 0 for a run that has no parent."""
    which = Reference.of(recipe.run.parent).which if recipe.run.parent else 0
    return which if isinstance(which, int) else 0
