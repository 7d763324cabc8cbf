"""The events that tell how a run was steered, and what is notable in an iteration."""

from __future__ import annotations

import json
import shlex

from packtrain.metrics.fields import completions_of
from packtrain.metrics.records import Record
from packtrain.recipe.recipe import Recipe
from packtrain.runs.folder import RunFolder
from packtrain.runs.records.events import EventLog
from packtrain.runs.records.journal import read_lines
from packtrain.runs.steering.steer import Steered


def note_start(events: EventLog, steered: Steered, first: int, parent: RunFolder | None) -> None:
    """Record the events of a driver's start: any branching, and any changes to the recipe.

    `first` is the iteration that the driver begins with, and `parent` is given at a branch's start.
    """
    if parent:
        text = f"branching from {parent.location} after iteration {first - 1}"
        events.add("branch", text, parent=str(parent.location), iteration=first - 1, tokens=_tokens(parent, first - 1))
    changes = [str(change) for change in steered.changes]
    listed = "; ".join(changes)
    if steered.changes and steered.is_a_phase:
        text = f"accepted as a phase from iteration {first}: {listed}"
        events.add("recipe_changed", text, changes=changes, iteration=first, phase=True)
    elif steered.changes:
        text = (
            f"accepted: {listed}\nwarning: no phase can make that change, so recipe.yaml will no longer replay the run"
        )
        events.add("recipe_changed", text, changes=changes, iteration=first, phase=False)


def _tokens(folder: RunFolder, last: int) -> int:
    """Count the tokens that a run trained up to this iteration, including those of its parent."""
    from packtrain.runs.records.history import column_blocks

    trained_here = sum(block["tokens"][block["iteration"] <= last].sum() for block in column_blocks(folder.metrics))
    inherited = [event["tokens"] for _, event in read_lines(folder.events) if event["event"] == "branch"]
    return int(trained_here) + sum(inherited[-1:])


def note_iteration(events: EventLog, record: Record, recipe: Recipe, folder: RunFolder) -> None:
    iteration = record["iteration"]
    for phase in recipe.phases:
        if phase.start == iteration:
            changes = phase.model_dump(mode="json")["set"]
            listed = ", ".join(f"{key}={value}" for key, value in changes.items())
            events.add("phase", f"phase from iteration {iteration}: {listed}", iteration=iteration, changes=changes)
    if record.get("skip_cause") == "spike":
        command = f"packtrain data show {shlex.quote(str(folder.recipe))} --iteration {iteration}"
        figures = {key: record[key] for key in ("loss", "grad_norm")}
        text = f"warning: iteration {iteration} is a spike and does not update the weights; see its batch: {command}"
        events.add("spike", text, iteration=iteration, command=command, **figures)
    if completions := [{key: each[key] for key in ("prompt", "text")} for each in completions_of(record)]:
        quoted = ([json.dumps(text, ensure_ascii=False) for text in each.values()] for each in completions)
        text = "\n".join(f"prompt {prompt}: {answer}" for prompt, answer in quoted)
        events.add("completions", text, iteration=iteration, completions=completions)
