"""Going back to a checkpoint, with everything after it set aside.

The intent is written first and removed last, and each step between can be repeated. So whoever next holds the
folder's lock finishes a rollback that a kill cut short.
"""

from __future__ import annotations

import contextlib
import json
import os
import uuid
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from packtrain.checkpoint.references import Reference, warn_of_damage
from packtrain.checkpoint.retention import best_of
from packtrain.checkpoint.store import StoredCheckpoint
from packtrain.data.documents.listing import list_files
from packtrain.data.steps.store import StepStore
from packtrain.errors import InputError
from packtrain.metrics.log import Log
from packtrain.recipe.inputs import INPUT_KEYS
from packtrain.recipe.paths import split_checkpoint
from packtrain.recipe.recipe import Recipe
from packtrain.runs.commits.branching import branch_point
from packtrain.runs.commits.keeping import rankings
from packtrain.runs.folder import RunFolder
from packtrain.runs.records.events import EventLog
from packtrain.runs.records.headline import headline_at
from packtrain.runs.records.journal import open_journals
from packtrain.runs.rescue.files import revoke_rescues
from packtrain.runs.steering.commands import Commands
from packtrain.runs.steering.settings import top_settings
from packtrain.runs.stored_steps import refuse_skips_in_a_rollback
from packtrain.storage.local_cache import cache_home
from packtrain.storage.location import Location
from packtrain.tracking.relay import Relay, start_afresh

FORMAT_VERSION = 1
_INTENT = "rollback.json"
_INPUTS = (*INPUT_KEYS, "model.code_path", "objective.path", "optim.path", "data.chat_template", "data.replay")
_ONLY_A_PLACE = ("data.cache", "data.store")  # no result depends on these


def checked_request(folder: RunFolder, which: int | str, skip: Sequence[Any]) -> dict[str, Any]:
    """Check that a rollback is possible, and return the arguments for `roll_back`."""
    is_a_stored_step = isinstance(which, int) and _can_be_trained_up_to(folder, which)
    iteration = int(which) if is_a_stored_step else Reference(folder.location, which).open().iteration
    recipe = _recipe_of(folder)
    ranges = recipe.override({"data.skip": list(skip)}).data.skip
    if ranges:
        refuse_skips_in_a_rollback(recipe, folder)
    if ranges and ranges[0][0] <= iteration:
        raise InputError(
            f"iteration {ranges[0][0]} cannot be skipped by going back to {iteration}; name an earlier checkpoint"
        )
    return {"iteration": iteration, "skip": [list(each) for each in ranges]}


def _checkpoint_up_to(folder: RunFolder, iteration: int) -> StoredCheckpoint | None:
    return next((each for each in folder.checkpoints.newest_first(warn_of_damage) if each.iteration <= iteration), None)


def _can_be_trained_up_to(folder: RunFolder, step: int) -> bool:
    """Return whether the run's stored steps lead to this step, from a checkpoint or from the run's start."""
    index = StepStore(folder.location).read_index()
    if index is None or step > index.last:
        return False
    checkpoint = _checkpoint_up_to(folder, step)
    return index.first - 1 <= (checkpoint.iteration if checkpoint else branch_point(_recipe_of(folder))) <= step


def _recipe_of(folder: RunFolder) -> Recipe:
    if (recipe := folder.stored_recipe()) is None:
        raise InputError(f"{folder.recipe} is missing or cannot be read; restore it, or train once more to write it")
    return recipe


def roll_back(
    folder: RunFolder, log: Log, iteration: int, skip: Sequence[Sequence[int]], request: str | None = None
) -> None:
    """Take the run back to this iteration, and set aside all that came after.

    Call it only with the folder's lock, and while no rank runs. `request` is an id that its event is to carry.
    """
    finish_rollback(folder, log)
    checked = checked_request(folder, iteration, skip) | {"request": request}
    number = 1 + max(map(int, filter(str.isdecimal, folder.rolled_back.names())), default=0)
    intent = {"version": FORMAT_VERSION, "number": number, "tracking_id": uuid.uuid4().hex, **checked}
    (folder.location / _INTENT).write_json(intent)
    finish_rollback(folder, log)


def finish_rollback(folder: RunFolder, log: Log) -> None:
    if (intent := (folder.location / _INTENT).read_json()) is None:
        return
    revoke_rescues(folder.location)  # a lost driver's nodes hold only what is being set aside
    iteration = intent["iteration"]
    number = intent["number"]
    aside = folder.rolled_back / str(intent["number"])
    if (aside / "metrics.jsonl").size() is None:
        folder.recipe.copy_to(aside / "recipe.yaml")
        with (aside / "metrics.jsonl").create() as file:
            for record in folder.records(iteration + 1):
                file.write(json.dumps(record).encode() + b"\n")
    StepStore(folder.location).set_aside_after(iteration, StepStore(aside))
    folder.checkpoints.roll_back(iteration, number)
    recipe = write_recipe_for_going_back(folder, _checkpoint_up_to(folder, iteration), iteration, intent["skip"])
    summary = (folder.read_summary() or {}) | {"state": "stopped", "iteration": iteration, "error": None}
    best_by = latest.checkpoint.best_by if (latest := folder.stored_recipe()) else None
    summary["best_checkpoint"] = best_of(rankings(folder.checkpoints, best_by))
    folder.write_summary(summary | headline_at(folder, iteration))
    _cut_records(folder, log, intent)
    start_afresh(folder.location, intent["tracking_id"])
    relay = Relay(recipe, folder.location, cache_home(), iteration, folder.records)
    relay.close("stopped")
    for tracker, cause in relay.problems():
        warnings.warn(f"track.{tracker} is failing, and catches up at the next start ({cause})", stacklevel=1)
    (folder.location / _INTENT).remove()


def write_recipe_for_going_back(
    folder: RunFolder, checkpoint: StoredCheckpoint | None, iteration: int, skip: Sequence[Sequence[int]]
) -> Recipe:
    """Write and return the recipe that the run has after a rollback to this iteration.

    The run's phases stay. A later change that was no phase has no place to stay in, so it is undone.
    """
    recipe = _recipe_of(folder)
    history = checkpoint.about.get("history") if checkpoint else None
    skips = [*recipe.data.skip, *skip]
    if history and folder.last_unreplayable_iteration() >= iteration:
        keeps = recipe.model_dump(include={"parallel", "memory", "checkpoint", "track", "run"})
        trained = _with_corrected_paths(Recipe.from_stored(history["recipe"]), recipe)
        with contextlib.suppress(InputError):  # unless they go only with the later settings
            trained = trained.override(keeps)
        commands = Commands.of(folder, trained).as_of(iteration)
        replace(commands, first=top_settings(trained)).write(folder)
        recipe = trained
    recipe = recipe.override({"data.skip": skips})
    folder.write_recipe(recipe, history["anchor"] if history else None)
    return recipe


def _with_corrected_paths(trained: Recipe, latest: Recipe) -> Recipe:
    """Where a file that the checkpoint's recipe names has since been moved, keep the path that the user corrected."""
    then, now = (_paths_by_key(each) for each in (trained, latest))
    overrides = {}
    for key, path in then.items():
        if key not in now or now[key] == path or (key not in _ONLY_A_PLACE and _is_there(path)):
            continue
        # A source may also have changed its place in the list.
        namesakes = [each for each in now.values() if os.path.basename(each) == os.path.basename(path)]
        overrides[key] = namesakes[0] if len(namesakes) == 1 else now[key]
    pins = {key: value for key, value in trained.by_key().items() if key.endswith("revision")}
    return trained.override(overrides | pins)


def _paths_by_key(recipe: Recipe) -> dict[str, str]:
    values = recipe.by_key()
    sources = recipe.sources_by_key() | {
        f"evaluation.tasks.{n}": task.source for n, task in enumerate(recipe.evaluation.tasks)
    }
    paths = {key: values[key] for key in (*_INPUTS, *_ONLY_A_PLACE) if key in values}
    return paths | {f"{key}.path": source.path for key, source in sources.items() if source.path}


def _is_there(path: str) -> bool:
    """Return whether a path exists. A hub id, a template's text and a bucket out of reach all count as existing."""
    name = split_checkpoint(path)[0]
    if not os.path.isabs(name) and "://" not in name:
        return True
    try:
        return Location.of(name).is_dir() or bool(list_files("", name))
    except InputError:
        return False
    except OSError:
        return True


def refuse_rollback(folder: RunFolder, log: Log, cause: str, request: str | None) -> None:
    """Record that a rollback has become impossible, which tells whoever asked the live run for it."""
    with open_journals(folder.events) as (events,):
        EventLog(events, log).add(
            "rollback_refused", f"warning: there is no rollback: {cause}", cause=cause, request=request
        )
        events.publish(durable=True)


def _cut_records(folder: RunFolder, log: Log, intent: dict[str, Any]) -> None:
    iteration = intent["iteration"]
    aside = folder.rolled_back / str(intent["number"])
    with open_journals(folder.metrics, folder.events) as (metrics, events):
        metrics.cut(lambda record: record["iteration"] > iteration)
        metrics.publish(durable=True)
        if (events.last_at_opening or {}).get("number") != intent["number"]:
            text = f"rolled back to iteration {iteration}; the later records are in {aside}"
            details = {key: intent.get(key) for key in ("iteration", "skip", "number", "request")}
            EventLog(events, log).add("rollback", text, **details, path=str(aside))
            events.publish(durable=True)
