"""Going back to a checkpoint, with everything after it set aside.

The intent is written first and removed last, and each step between can be repeated. So whoever next holds the
folder's lock finishes a rollback that a kill cut short.
"""

from __future__ import annotations

import json
import uuid
import warnings
from collections.abc import Sequence
from typing import Any

from packtrain.checkpoint.references import Reference
from packtrain.errors import InputError
from packtrain.metrics.log import Log
from packtrain.recipe.recipe import Recipe
from packtrain.runs.events import EventLog
from packtrain.runs.folder import RunFolder
from packtrain.runs.headline import headline_at
from packtrain.runs.journal import Journal
from packtrain.runs.writer import Writer
from packtrain.storage import cache_home
from packtrain.tracking.relay import Relay, start_afresh

FORMAT_VERSION = 1
_INTENT = "rollback.json"
_PATIENCE_SECONDS = 300.0


def checked_request(folder: RunFolder, which: int | str, skip: Sequence[Any]) -> dict[str, Any]:
    """The arguments of `roll_back`, once they are known to be possible."""
    iteration, recipe = Reference(folder.location, which).open().iteration, _recipe_of(folder)
    ranges = recipe.override({"data.skip": list(skip)}).data.skip
    if ranges and ranges[0][0] <= iteration:
        raise InputError(
            f"iteration {ranges[0][0]} cannot be skipped by going back to {iteration}; name an earlier checkpoint"
        )
    return {"iteration": iteration, "skip": [list(each) for each in ranges]}


def _recipe_of(folder: RunFolder) -> Recipe:
    if (recipe := folder.stored_recipe()) is None:
        raise InputError(f"{folder.recipe} is missing or cannot be read; restore it, or train once more to write it")
    return recipe


def roll_back(folder: RunFolder, log: Log, iteration: int, skip: Sequence[Sequence[int]]) -> None:
    """Only with the folder's lock, and while no rank runs."""
    finish_rollback(folder, log)
    request = checked_request(folder, iteration, skip)
    number = 1 + max(map(int, filter(str.isdecimal, folder.rolled_back.names())), default=0)
    intent = {"version": FORMAT_VERSION, "number": number, "tracking_id": uuid.uuid4().hex, **request}
    (folder.location / _INTENT).write_json(intent)
    finish_rollback(folder, log)


def finish_rollback(folder: RunFolder, log: Log) -> None:
    if (intent := (folder.location / _INTENT).read_json()) is None:
        return
    iteration, number, aside = intent["iteration"], intent["number"], folder.rolled_back / str(intent["number"])
    if (aside / "metrics.jsonl").size() is None:
        folder.recipe.copy_to(aside / "recipe.yaml")
        with (aside / "metrics.jsonl").create() as file:
            for record in folder.records(iteration + 1):
                file.write(json.dumps(record).encode() + b"\n")
    folder.checkpoints.roll_back(iteration, number)
    recipe = _recipe_of(folder)
    recipe = recipe.override({"data.skip": [*recipe.data.skip, *intent["skip"]]})
    folder.write_recipe(recipe, Reference(folder.location, iteration).open().about.get("history", {}).get("anchor"))
    summary = (folder.read_summary() or {}) | {"state": "stopped", "iteration": iteration, "error": None}
    folder.write_summary(summary | headline_at(folder, iteration))
    _cut_records(folder, log, intent)
    start_afresh(folder.location, intent["tracking_id"])
    relay = Relay(recipe, folder.location, cache_home(), iteration, folder.records)
    relay.close("stopped")
    for tracker, cause in relay.problems():
        warnings.warn(f"track.{tracker} is failing, and catches up at the next start ({cause})", stacklevel=1)
    (folder.location / _INTENT).remove()


def _cut_records(folder: RunFolder, log: Log, intent: dict[str, Any]) -> None:
    writer, iteration, aside = Writer(), intent["iteration"], folder.rolled_back / str(intent["number"])
    metrics, events = Journal(folder.metrics, writer), Journal(folder.events, writer)
    metrics.cut(lambda record: record["iteration"] > iteration)
    metrics.publish(durable=True)
    if (events.last_at_opening or {}).get("number") != intent["number"]:
        text = f"rolled back to iteration {iteration}; the later records are in {aside}"
        details = {key: intent[key] for key in ("iteration", "skip", "number")}
        EventLog(events, log).add("rollback", text, **details, path=str(aside))
        events.publish(durable=True)
    try:
        if not writer.drain(_PATIENCE_SECONDS):
            raise writer.last_transient or TimeoutError("it does not answer")
    finally:
        writer.close()
    metrics.close()
    events.close()
