"""The checkpoints that a run keeps for good, whatever a later start's recipe says. They are listed in `kept.json`."""

from __future__ import annotations

from collections.abc import Iterable

from packtrain.checkpoint.retention import CheckpointScore, milestones_and_best
from packtrain.checkpoint.store import CheckpointStore, StoredCheckpoint
from packtrain.errors import InputError
from packtrain.recipe.running import Checkpoint as Policy
from packtrain.runs.folder import RunFolder

FORMAT_VERSION = 1
_FILE = "kept.json"


def kept_for_good(folder: RunFolder, newest: StoredCheckpoint | None, policy: Policy) -> set[int]:
    """Return the checkpoints that earlier starts kept for good, as far as `policy` would not keep them.

    Call it before recipe.yaml is written again.
    """
    store = folder.checkpoints
    existing = folder.checkpoints.iterations()
    kept = _listed(store, existing)
    # Both, since a person may have edited recipe.yaml, and a start may have ended before its first checkpoint.
    earlier = [stored.checkpoint] if (stored := folder.stored_recipe()) else []
    if newest and "history" in newest.about:
        earlier.append(Policy.model_validate(newest.about["history"]["recipe"]["checkpoint"]))
    for each in earlier:
        every = each.keep_every if each.keep_every != policy.keep_every else 0
        best = each.best_kept if each.best_kept > policy.best_kept or each.best_by != policy.best_by else 0
        kept |= milestones_and_best(existing, rankings(store, each.best_by) if best else {}, every, best)
    return kept


def _listed(store: CheckpointStore, existing: Iterable[int]) -> set[int]:
    try:
        stored = (store.root / _FILE).read_json() or {"version": FORMAT_VERSION, "iterations": []}
    except ValueError:  # any of them may have been listed
        return set(existing)
    if stored["version"] > FORMAT_VERSION:
        raise InputError(
            f"{store.root / _FILE} has format {stored['version']}, and this Packtrain reads {FORMAT_VERSION}; "
            "upgrade it"
        )
    return set(stored["iterations"]).intersection(existing)


def list_as_kept(store: CheckpointStore, iterations: set[int]) -> None:
    if iterations or (store.root / _FILE).size() is not None:
        (store.root / _FILE).write_json({"version": FORMAT_VERSION, "iterations": sorted(iterations)})


def rankings(store: CheckpointStore, best_by: str | None) -> dict[int, CheckpointScore]:
    found = (
        (each.iteration, CheckpointScore.of(each.state.progress, best_by))
        for each in store.newest_first(lambda *_: None)
    )
    return {iteration: ranking for iteration, ranking in found if ranking is not None}
