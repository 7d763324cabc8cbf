"""What a checkpoint says of how its run was trained."""

from __future__ import annotations

from dataclasses import dataclass

from packtrain.checkpoint.store import Checkpoint
from packtrain.data.order.plan import Position, Standing
from packtrain.data.order.shuffling import Mixture
from packtrain.preparation.prepared_run import PreparedRun
from packtrain.recipe.recipe import Recipe
from packtrain.recipe.sections import Source
from packtrain.runs.folder import RunFolder
from packtrain.runs.records.journal import read_lines


@dataclass(frozen=True)
class History:
    recipe: Recipe
    digests: list[str]  # of the documents of each source that the run has had so far
    lengths: dict[int, int]  # as in `PreparedData`
    standing: Standing
    anchor: Standing | None  # where the run stood at the last change that its recipe does not describe

    @classmethod
    def of(cls, checkpoint: Checkpoint, folder: RunFolder, asked: PreparedRun) -> History:
        if (stored := checkpoint.about.get("history")) is None:
            return _before_phases(checkpoint, folder, asked)
        recipe = Recipe.from_stored(stored["recipe"])
        standing = Standing.from_json(stored["standing"])
        digests = checkpoint.about["identity"]["data.sources"][: len(standing.positions)]
        anchor = Standing.from_json(stored["anchor"]) if stored["anchor"] else None
        return cls(recipe, digests, dict(stored["lengths"]), standing, anchor)


def _before_phases(checkpoint: Checkpoint, folder: RunFolder, asked: PreparedRun) -> History:
    """Until format 3 a checkpoint had only the latest settings, and the data was dealt as if they had always held."""
    identity = checkpoint.about["identity"]
    progress = checkpoint.state.progress
    digests = identity["data.sources"]
    shares = identity["data.sources.weight"]
    recipe = (folder.stored_recipe() or asked.recipe).override({"phases": [], "data.skip": []})
    sources = list(recipe.data.sources)
    first = asked.recipe.at(1)
    weights = asked.data.planner.weights(first)
    if asked.data.digests[: len(weights)] == digests and _shares(weights) == shares:
        sources = list(first.data.sources)
    else:
        if len(sources) != len(digests):
            sources = [
                Source(path=f"<source {number} of {folder.location}>", weight=1) for number in range(len(digests))
            ]
        weights = tuple(1.0 if source.weight is None else source.weight for source in sources)
        if _shares(weights) != shares:
            by_size = all(source.weight is None for source in sources)
            weights = tuple(shares)
            if not by_size:
                sources = [
                    each.model_copy(update={"weight": share}) for each, share in zip(sources, shares, strict=True)
                ]
    settings = {key: value for key, value in identity.items() if key.startswith(("optim.", "batch.", "data.seq_len"))}
    length = (folder.read_summary() or {}).get("iterations") or recipe.train.iterations or asked.data.iterations
    if recipe.train.iterations:
        settings["train.iterations"] = length
    recipe = recipe.override(
        settings | {"parallel": {}, "memory": {}, "data.sources": [dict(each) for each in sources]}
    )
    consumed = progress.consumed_samples
    positions = tuple(Position(0, ((recipe.data.seq_len, count),)) for count in Mixture(weights).counts(consumed))
    standing = Standing(progress.iteration, consumed, consumed, positions)
    was_steered = consumed != progress.iteration * recipe.batch.global_size or any(
        event["event"] == "recipe_changed" and not event.get("phase") for _, event in read_lines(folder.events)
    )
    return History(recipe, digests, {1: length}, standing, standing if was_steered else None)


def _shares(weights: tuple[float, ...]) -> list[float]:
    return [round(weight / sum(weights), 12) for weight in weights]
