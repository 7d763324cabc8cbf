"""`verify RUN@N`: training a stretch of a run again, elsewhere, to see whether the same comes out."""

from __future__ import annotations

import contextlib
import itertools
import math
import tempfile
import uuid
from collections.abc import Iterable, Mapping
from typing import Any

from packtrain.checkpoint.references import Reference
from packtrain.checkpoint.store import StoredCheckpoint
from packtrain.cluster.connection import Connection
from packtrain.data.step_source import step_source_of
from packtrain.driver.training import run_training
from packtrain.errors import InputError, StopRun
from packtrain.layout.ranks import Layout
from packtrain.metrics.fields import scale_of_the_loss
from packtrain.metrics.log import Log
from packtrain.metrics.records import Record
from packtrain.recipe.recipe import Recipe
from packtrain.runs.commits.branching import branch_point
from packtrain.runs.commits.exactness import kept_micro_sizes
from packtrain.runs.folder import RunFolder
from packtrain.runs.records.journal import read_lines
from packtrain.runs.steering.settings import at
from packtrain.storage.location import Location
from packtrain.tools.replay_layout import on_the_fewest_devices, with_fewest_replicas

# Relative, on each loss of a run that was not exact. In 16 bits another layout's rounding grows to about this.
TOLERANCES = {"fp32": 1e-4, "bf16": 3e-2, "fp16": 3e-2}


def replay(reference: Reference, overrides: Iterable[str], log: Log) -> dict[str, Any]:
    folder = RunFolder(reference.run)
    last = reference.which if isinstance(reference.which, int) else reference.open().iteration
    if (stored := folder.stored_recipe()) is None:
        raise InputError(f"{folder.recipe} is missing or cannot be read; restore it")
    saved = folder.checkpoints.iterations()
    recorded = next(folder.records(last), None)
    if not recorded or recorded["iteration"] != last:
        raise InputError(f"{folder.location} has no record of iteration {last}; name one that it has trained")
    start = max((each for each in saved if each < last), default=branch_point(stored))
    later = Reference(folder.location, min((each for each in saved if each >= last), default=None)).open()
    if (anchor := later.about.get("history", {}).get("anchor")) and start < anchor[0] + 1:
        raise InputError(
            f"up to iteration {anchor[0]} the run had another recipe, so it replays only from a checkpoint after that"
        )
    is_exact = bool(later.about.get("exact"))
    precision = later.about["precision"]
    with Connection() as connection, contextlib.ExitStack() as stack:
        if connection.embedded:
            scratch = Location.of(stack.enter_context(tempfile.TemporaryDirectory()))
        else:  # every node must see it
            scratch = folder.location.parent / f"{folder.location.name}.verify-{uuid.uuid4().hex[:8]}"
            stack.callback(scratch.remove)
        settings = {
            "run.dir": str(scratch),
            **_layout(folder, stored, range(start + 1, last + 1), later),
            "train.precision": precision,
            "train.digest_every": last,
        }
        settings |= {"track": {"tensorboard": False}, "profile": {}, "evaluation": {}, "checkpoint": {"every": 0}}
        settings |= step_source_of(stored).replay_overrides(folder.location)
        settings |= {"run.from": str(Reference(folder.location, start))} if start in saved else {}
        recipe = stored.override(settings)
        if is_exact and start not in saved:  # no checkpoint hands them on
            recipe = with_micro_sizes(recipe, kept_micro_sizes(later.about["exact"]))
        log.line(f"verify: replaying iterations {start + 1} to {last}")
        again = _train(recipe.untyped().override(list(overrides)), last, connection)
        log.line(f"verify: replayed at {again[last]['layout']}")
        notes = [
            each
            for _, e in read_lines(RunFolder(scratch).events)
            if e["event"] == "bits_changed"
            for each in e["changes"]
        ]
    tolerance = 0.0 if is_exact and not notes else TOLERANCES[precision]
    stretch = itertools.takewhile(lambda each: each["iteration"] <= last, folder.records(start + 1))
    errors = {each["iteration"]: _error(each, again[each["iteration"]]) for each in stretch}
    digest = later.state_digest if later.iteration == last else recorded.get("digest")
    digest_again = again[last].get("digest") if digest and not tolerance else None
    parted = next((iteration for iteration, error in errors.items() if not error <= tolerance), None)
    return {
        "ok": parted is None and digest_again in (None, digest),
        "first": start + 1,
        "last": last,
        "layout": again[last]["layout"],
        "tolerance": tolerance,
        "largest_error": max(errors.values()),
        "parts_at": parted,
        "digest": digest,
        "replayed_digest": digest_again,
        "changes": notes,
    }


def _layout(folder: RunFolder, recipe: Recipe, iterations: range, later: StoredCheckpoint) -> dict[str, Any]:
    """Return the overrides for the replay's layout. `later` is the first checkpoint from its last iteration on."""
    conditions = later.about.get("exact")
    if conditions and not any(iterations[-1] < start <= later.iteration for start in recipe.restarts):
        with contextlib.suppress(FileNotFoundError):
            if fewest := on_the_fewest_devices(recipe, iterations, conditions, folder.environment.read_json()):
                return fewest
    return with_fewest_replicas(recipe)


def with_micro_sizes(recipe: Recipe, sizes: Mapping[int, int]) -> Recipe:
    """Return the recipe with these micro-batch sizes: what `auto` came to, by each phase's first iteration."""
    phases = [
        {"start": each.start, "set": each.set | {"batch.micro_size": at(sizes, each.start)}} for each in recipe.phases
    ]
    return recipe.override({"phases": phases, "batch.micro_size": at(sizes, 1)})


def _train(recipe: Recipe, last: int, connection: Connection) -> dict[int, Record]:
    records: dict[int, Record] = {}

    def keep(record: Record) -> None:
        records[record["iteration"]] = {key: record.get(key) for key in ("loss", "grad_norm", "digest")}
        records[record["iteration"]]["layout"] = str(Layout.of_record(record))
        if record["iteration"] >= last:  # a shorter run would have another schedule
            raise StopRun

    run_training(recipe, Log(quiet=True), connection, [keep])
    if last not in records:
        raise InputError(f"the replay ended before iteration {last}; leave the run's length as it is")
    return records


def _error(recorded: Record, again: Record) -> float:
    """Return the relative error of an iteration's loss. For a policy, the gradient norm's counts too."""
    scales = {"loss": max(scale_of_the_loss(recorded), abs(again["loss"] or 0.0))}
    scales |= {"grad_norm": max(recorded["grad_norm"] or 0.0, 1e-30)} if "logprob_gap" in recorded else {}
    pairs = ((recorded[key], again[key], scale) for key, scale in scales.items() if recorded[key] != again[key])
    return max(
        (math.inf if None in (one, other) else abs(one - other) / scale for one, other, scale in pairs), default=0.0
    )
