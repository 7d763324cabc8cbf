"""Where the steps that a `Trainer` was given are to be had: in the run's folder, or in that of a run it replays."""

from __future__ import annotations

import shlex
from collections.abc import Sequence

from packtrain.checkpoint.references import Reference
from packtrain.data.step_source import StepSource
from packtrain.data.steps.rows import StepRows
from packtrain.data.steps.store import StepIndex, StepStore
from packtrain.errors import InputError
from packtrain.recipe.recipe import Recipe
from packtrain.runs.commits.branching import branch_point, parent_folder, parent_was_trained_again
from packtrain.runs.folder import RunFolder
from packtrain.storage.location import Location

_LEAVING_THE_STEPS_AS_THEY_ARE = (
    "run.", "parallel.", "memory.", "sampler.", "checkpoint.", "evaluation.", "track.", "profile.", "batch.micro_size",
    "train.iterations", "train.epochs", "train.device", "train.compile", "train.hang_timeout", "train.validate_",
    "train.digest_every", "data.replay", "data.keep_steps", "data.cache", "data.store", "rollouts.code_path",
    "rollouts.workers", "rollouts.timeout",
)  # fmt: skip


def with_the_run_to_replay(recipe: Recipe, folder: RunFolder, source: StepSource) -> Recipe:
    """Write out `data.replay`: the run whose own recipe this is, or else the parent of a new branch.

    Refuse a recipe that would have no step at all.
    """
    if source.is_known_ahead:
        return recipe
    if recipe.rollouts:
        return recipe.override({"data.replay": _rollouts_to_replay(recipe, folder)})
    if source.is_open_ended:
        return recipe.override({"data.skip": _skips_of_a_trainer(recipe, folder), "data.replay": None})
    has_own_steps = StepStore(folder.location).read_index() is not None
    replay = recipe.data.replay
    if recipe.origin not in (None, folder.location):
        theirs = Recipe.stored(recipe.origin)
        replay = str(recipe.origin) if theirs and replay == theirs.data.replay else replay
    if replay and Location.of(replay) == folder.location:
        replay = None
    if not replay and recipe.run.parent and not has_own_steps:
        replay = str(Reference.of(recipe.run.parent).run)
    recipe = recipe.override({"data.replay": replay})
    if not (replay or has_own_steps):
        raise no_steps(recipe)
    return recipe


def _rollouts_to_replay(recipe: Recipe, folder: RunFolder) -> str | None:
    """Return the run whose stored rollouts a recipe with `rollouts` trains on before it samples any, or None.

    Another run's own recipe replays that run, unless it was changed in a way that bears on the result. Stored rollouts
    would then be those of another model.
    """
    replay = recipe.data.replay
    theirs = Recipe.stored(recipe.origin) if recipe.origin not in (None, folder.location) and recipe.origin else None
    is_stated = "data.replay" in recipe.typed and (replay is None or not theirs or replay != theirs.data.replay)
    if theirs and not is_stated:
        replay = str(recipe.origin) if _deciding_keys(theirs) == _deciding_keys(recipe) else None
    return None if replay and Location.of(replay) == folder.location else replay


def _deciding_keys(recipe: Recipe) -> dict[str, object]:
    return {key: value for key, value in recipe.by_key().items() if not key.startswith(_LEAVING_THE_STEPS_AS_THEY_ARE)}


def within_the_stored_steps(
    ranges: Sequence[tuple[int, int]], folder: RunFolder, trained: int
) -> list[tuple[int, int]]:
    """Cut the ranges off after the last step that counts, which is at least `trained`."""
    index = StepStore(folder.location).read_index()
    counted = max(index.last if index else 0, trained)
    return [(first, min(last, counted)) for first, last in ranges if first <= counted]


def _skips_of_a_trainer(recipe: Recipe, folder: RunFolder) -> list[tuple[int, int]]:
    """Return the ranges of `data.skip` that lie among the stored steps, and refuse new ones beyond them.

    A Trainer's future rows are its loop's to choose, so passing over their iterations would only discard them.
    """
    past = within_the_stored_steps(recipe.data.skip, folder, branch_point(recipe))
    stored = folder.stored_recipe()
    if past != list(recipe.data.skip) and recipe.data.skip != (stored and stored.data.skip):
        raise InputError(
            "data.skip names steps that this Trainer has yet to be given, and their rows would not be trained; remove "
            "those ranges, and leave any bad rows out of the loop"
        )
    return past


class StoredSteps:
    """The stored steps of a run and, if it is a branch, those that its parents trained before it."""

    def __init__(self, run: Location) -> None:
        self.run = run
        self.index: StepIndex | None = StepStore(run).read_index()
        self.first = self.index.first if self.index else 1
        self.last = self.index.last if self.index else 0
        self._parent = None
        recipe = Recipe.stored(run) if self.first > 1 else None
        if recipe and branch_point(recipe) == self.first - 1 and not parent_was_trained_again(RunFolder(run), recipe):
            parent = StoredSteps(parent_folder(recipe).location)
            if parent.first < self.first <= parent.last + 1:
                self._parent = parent
                self.first = parent.first

    def require_from(self, step: int) -> None:
        if step < self.first:
            raise InputError(
                f"{self.run} has its steps from {self.first} on, and step {step} is needed; data.keep_steps has "
                f"removed it, or it was a parent's that is gone. Start from a checkpoint of iteration {self.first - 1} "
                "or later, with run.from"
            )

    def read(self, step: int) -> StepRows:
        self.require_from(step)
        if self._parent and self.index and step < self.index.first:
            return self._parent.read(step)
        return StepStore(self.run).read(step)


def refuse_skips_in_a_rollback(recipe: Recipe, folder: RunFolder) -> None:
    """Refuse `rollback --skip` for a run whose later steps the rollback itself sets aside."""
    if recipe.has_only_its_own_steps:
        raise InputError(
            f"{folder.location} gets its rows from a packtrain.Trainer, and a rollback sets its later steps aside, so "
            "there is nothing to skip; roll back without it, and leave the bad rows out of the loop"
        )


def advice_after_divergence(folder: RunFolder, last_kept: int) -> str:
    """Say how to go on with a run that has diverged, and whose steps after `last_kept` have been set aside."""
    if (recipe := folder.stored_recipe()) and recipe.rollouts:
        return f"The run is back at iteration {last_kept}, and samples anew from there; try a lower optim.lr."
    if not last_kept:
        return "No step is known to be good; a new Trainer starts again, and may have a lower optim.lr."
    return (
        f"Steps up to {last_kept} are kept, and a new Trainer goes on from there. To export them or to lower "
        f"optim.lr, first write their checkpoint with `packtrain train {shlex.quote(str(folder.location))}`."
    )


def no_steps(recipe: Recipe) -> InputError:
    """Return the error for a recipe that has neither sources nor stored steps."""
    if recipe.rollouts:
        return InputError(f"{recipe.run.dir} has no steps yet, and rollouts are known only once they are sampled")
    if recipe.data.replay:
        return InputError(f"data.replay: {recipe.data.replay} has no steps; name a run of a packtrain.Trainer")
    return InputError(
        "data.sources is missing; add it. Only a packtrain.Trainer trains without, and a replay of its run, which "
        "data.replay names"
    )
