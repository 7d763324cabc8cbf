"""What is made up for when a run continues, or branches, from the checkpoint of an earlier release."""

from __future__ import annotations

from dataclasses import replace

from packtrain.checkpoint.store import StoredCheckpoint
from packtrain.data.order.plan import Position, Standing
from packtrain.data.order.shuffling import Mixture
from packtrain.preparation.prepared_run import PreparedRun
from packtrain.recipe.data import Source
from packtrain.runs.folder import RunFolder
from packtrain.runs.records.journal import read_lines
from packtrain.runs.steering.history import History
from packtrain_models.parameters import ADAMW_SLOTS


def with_muon_where_it_was(asked: PreparedRun, checkpoint: StoredCheckpoint) -> PreparedRun:
    """Keep AdamW for each tensor that has AdamW's state in the checkpoint of a run with Muon.

    Earlier releases left the experts of DBRX, of JetMoE and in a `ModuleList` to AdamW.
    """
    stored = checkpoint.parameters
    if asked.recipe.optim.kind != "muon" or not any(spec.by_matrix for spec in stored.values()):
        return asked
    kept = {
        name: replace(spec, slots=stored[name].slots, by_matrix=False)
        for name, spec in asked.config.parameters.items()
        if spec.by_matrix and name in stored and stored[name].slots == ADAMW_SLOTS
    }
    return replace(asked, config=asked.config.with_changes(kept)) if kept else asked


def history_of(checkpoint: StoredCheckpoint, folder: RunFolder, asked: PreparedRun) -> History:
    """Return the history of a checkpoint in this folder. Before version 3, a manifest stored none."""
    if "history" in checkpoint.about:
        return History.of(checkpoint)
    return _history_before_phases(checkpoint, folder, asked)


def _history_before_phases(checkpoint: StoredCheckpoint, folder: RunFolder, asked: PreparedRun) -> History:
    """Work out a history from the latest settings, since the data was dealt as if those had always held."""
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
                    source.model_copy(update={"weight": share}) for source, share in zip(sources, shares, strict=True)
                ]
    settings = {key: value for key, value in identity.items() if key.startswith(("optim.", "batch.", "data.seq_len"))}
    length = (folder.read_summary() or {}).get("iterations") or recipe.train.iterations or asked.data.iterations
    if recipe.train.iterations:
        settings["train.iterations"] = length
    recipe = recipe.override(
        settings | {"parallel": {}, "memory": {}, "data.sources": [dict(source) for source in sources]}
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
