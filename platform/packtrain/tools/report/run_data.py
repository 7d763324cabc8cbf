"""A run, cut down to what a page can draw: a few thousand points a curve, however long the run."""

from __future__ import annotations

import itertools
import statistics
from dataclasses import dataclass
from typing import Any

import numpy as np

from packtrain.metrics.fields import FIELDS, PHASES
from packtrain.runs.folder import RunFolder
from packtrain.runs.history import read_source_columns
from packtrain.runs.journal import last_lines, read_lines
from packtrain.tools.compare.measured import read_environment, read_iterations, read_settings

BUCKETS = 1000
MOST_MARKS = 300
CURVES = ("loss", "validation_loss", "grad_norm", "tokens_per_s", "tokens_per_s_per_device", "world_size")
_RANK_ITERATIONS = 50


@dataclass(frozen=True)
class Curve:
    tokens: list[float]
    iterations: list[int]
    values: list[float]


@dataclass(frozen=True)
class Mark:
    tokens: float
    kind: str  # fault, resize, phase, spike, rollback or branch
    iteration: int
    text: str


@dataclass(frozen=True)
class RunData:
    curves: dict[str, Curve]
    sources: dict[str, dict[str, Curve]]  # by name
    marks: list[Mark]
    phases: dict[str, float]  # seconds
    wall: dict[str, float]  # seconds, over all of its drivers
    ranks: dict[int, dict[str, Any]]
    summary: dict[str, str]
    environment: dict[str, Any]
    settings: dict[str, Any]


def thinned(values: np.ndarray) -> np.ndarray:
    """The indices of the ends and of each bucket's lowest and highest finite value, so that no spike is lost."""
    finite = np.flatnonzero(np.isfinite(values))
    if len(finite) <= 2 * BUCKETS:
        return finite
    parts = np.array_split(finite, BUCKETS)
    extremes = [part[at] for part in parts for at in (values[part].argmin(), values[part].argmax())]
    return np.unique([finite[0], finite[-1], *extremes])


def load(folder: RunFolder) -> RunData:
    table = read_iterations(folder)
    column = {key: table[key].to_numpy().astype(float) for key in table.column_names if key != "skipped"}
    iterations = column["iteration"].astype(int)
    # An iteration whose record is missing counts with the tokens of the next one that has a record.
    events = [event for _, event in read_lines(folder.events)]
    branch = next((event for event in reversed(events) if event["event"] == "branch"), {"iteration": 0, "tokens": 0})
    tokens = branch["tokens"] + np.nancumsum(column["tokens"] * np.diff(iterations, prepend=branch["iteration"]))

    def curve(values: np.ndarray) -> Curve:
        chosen = thinned(values)
        return Curve(tokens[chosen].tolist(), iterations[chosen].tolist(), values[chosen].tolist())

    curves = {key: curve(column[key]) for key in column if key in CURVES or key not in FIELDS}
    sources = {name: {key: curve(each) for key, each in columns.items()} for name, columns in _sources(folder).items()}
    marks = [
        Mark(float(tokens.take(np.searchsorted(iterations, at), mode="clip")), kind, at, text)
        for kind, at, text in _incidents(events)
    ]
    if "parent" in branch:
        marks.insert(0, Mark(branch["tokens"], "branch", branch["iteration"], f"from {branch['parent']}"))
    wall = _wall(events, column["time"], float(np.nansum(column["iteration_ms"])) / 1000)
    losses, validations = curves["loss"].values, curves["validation_loss"].values
    summary = {
        "iterations": f"{iterations[-1]:,}",
        "tokens": f"{tokens[-1]:,.0f}",
        "last loss": f"{losses[-1]:.4f}" if losses else "not finite",
        "last validation loss": f"{validations[-1]:.4f}" if validations else "none",
        "median tokens/s": f"{np.median(column['tokens_per_s']):,.0f}",
        "for each device": f"{np.median(column['tokens_per_s_per_device']):,.0f}",
        "MFU": f"{np.nanmedian(column['mfu']):.1%}" if np.isfinite(column["mfu"]).any() else "unknown",
        "goodput": f"{wall['kept iterations'] / sum(wall.values()):.1%}",
        "faults": str(sum(mark.kind == "fault" for mark in marks)),
        "resizes": str(sum(mark.kind == "resize" for mark in marks)),
    }
    if "parent" in branch:
        summary["branched from"] = f"{branch['parent']}@{branch['iteration']}"
    if missing := iterations[-1] - branch["iteration"] - len(iterations):
        summary["iterations without a record"] = f"{missing:,}; their tokens are estimated"
    phases = {phase: float(np.nansum(column[f"{phase}_ms"])) / 1000 for phase in PHASES}
    shown = marks[:: -(-len(marks) // MOST_MARKS) or 1]
    return RunData(
        curves, sources, shown, phases, wall, _ranks(folder), summary, read_environment(folder), read_settings(folder)
    )


def _sources(folder: RunFolder) -> dict[str, dict[str, np.ndarray]]:
    """Each named source's losses in every iteration, and its tokens so far."""
    names = [name for record in last_lines(folder.metrics, 1) for name in record.get("sources", ())]
    columns = read_source_columns(folder.metrics, names) if names else {}
    return {name: each | {"tokens": np.nancumsum(each["tokens"])} for name, each in columns.items()}


def _incidents(events: list[dict[str, Any]]) -> list[tuple[str, int, str]]:
    found, shape, iteration = [], "", 1
    for event in events:
        iteration = event.get("iteration") or iteration
        if event["event"] == "fault":
            found.append(("fault", iteration, str(event.get("cause"))))
        elif event["event"] == "phase":
            found.append(("phase", iteration, ", ".join(f"{key}={value}" for key, value in event["changes"].items())))
        elif event["event"] == "spike":
            found.append(("spike", iteration, event["command"]))
        elif event["event"] == "rollback":
            found = [each for each in found if each[1] <= iteration or each[0] not in ("phase", "spike")]
            found.append(("rollback", iteration, f"what came after is in {event['path']}"))
        elif event["event"] == "layout":
            before, shape = shape, f"TP{event.get('tp')} x PP{event.get('pp')} x DP{event.get('dp')}"
            if before not in ("", shape):
                found.append(("resize", iteration, f"from {before} to {shape}"))
    # A new driver may train an iteration again, and then tells of its phase or its spike again.
    return [each for n, each in enumerate(found) if each[0] not in ("phase", "spike") or each not in found[:n]]


def _wall(events: list[dict[str, Any]], finished: np.ndarray, training: float) -> dict[str, float]:
    """Time while a driver ran; the time between one's end and the next one's start belongs to no one."""
    total = starting = 0.0
    starts = [event["time"] for event in events if event["event"] == "start"]
    for start, following in itertools.pairwise([*starts, np.inf]):
        own = [event for event in events if start <= event["time"] < following]
        ends = finished[(finished >= start) & (finished < following)]
        total += max(own[-1]["time"] if own else start, ends.max(initial=start)) - start
        starting += next((event["time"] for event in own if event["event"] == "layout"), start) - start
    stalls = sum(e["stall_s"] for e in events if e["event"] == "resumed" and "last driver" not in e["cause"])
    rest = max(total - training - starting - stalls, 0.0)
    return {"kept iterations": training, "starting": starting, "stalls": stalls, "loading, validating, repeating": rest}


def _ranks(folder: RunFolder) -> dict[int, dict[str, Any]]:
    """Medians over the last iterations at the last size."""
    records = last_lines(folder.metrics, _RANK_ITERATIONS)
    alike = [record.get("ranks", []) for record in records if record["world_size"] == records[-1]["world_size"]]
    return {
        seen[0]["rank"]: {"node": seen[-1]["node"][:8]}
        | {key: statistics.median(each[key] or 0 for each in seen) for key in ("compute_ms", "peak_memory_bytes")}
        for seen in zip(*alike, strict=False)
    }
