"""A run, cut down to what a page can draw: a few thousand points a curve, however long the run."""

from __future__ import annotations

import itertools
import statistics
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np

from packtrain.layout.ranks import Layout
from packtrain.metrics.fields import EXPERT_TOKENS_EVERY, FIELDS, OF_EXPERTS, TIMERS, step_metrics
from packtrain.metrics.rank_figures import ranks_of
from packtrain.runs.folder import RunFolder
from packtrain.runs.records.device_time import format_hours
from packtrain.runs.records.history import OF_A_PART, Sampled, part_column
from packtrain.runs.records.journal import last_lines, read_lines
from packtrain.tools.compare.measured import iteration_blocks, read_environment, read_settings

BUCKETS = 1000
MOST_MARKS = 300
CURVES = ("loss", "validation_loss", "lr", "grad_norm", "tokens_per_s", "tokens_per_s_per_device", "world_size")
_RANK_ITERATIONS = 50
_COMPLETIONS_SHOWN = 3
_METRIC_ITERATIONS = 1000  # the last so many records name the metrics of `Trainer.step` that get a chart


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
class ExpertLoad:
    iteration: int
    by_layer: dict[str, list[float]]  # each expert's tokens, as a multiple of the layer's mean


@dataclass(frozen=True)
class RunData:
    curves: dict[str, Curve]
    parts: dict[str, dict[str, dict[str, Curve]]]  # the curves of each of the `sources` and the `tasks`, by its name
    marks: list[Mark]
    phases: dict[str, float]  # seconds
    wall: dict[str, float]  # seconds, over all of its drivers
    ranks: dict[int, dict[str, Any]]
    summary: dict[str, str]
    environment: dict[str, Any]
    settings: dict[str, Any]
    experts: ExpertLoad | None
    completions: list[dict[str, Any]]  # the events of the first validation and of the latest few
    rollouts: list[dict[str, Any]]  # likewise, the events that show some rollouts


def thinned(values: np.ndarray, places: np.ndarray | None = None, buckets: int = BUCKETS) -> np.ndarray:
    """Choose the indices to draw: the ends, and each bucket's lowest and highest finite value, so no spike is lost.

    The buckets are of one width in `places`, which ascend.
    """
    finite = np.flatnonzero(np.isfinite(values))
    if len(finite) <= 2 * buckets:
        return finite
    at = finite if places is None else places[finite]
    parts = np.split(finite, np.searchsorted(at, np.linspace(at[0], at[-1], buckets + 1)[1:-1]))
    extremes = [part[n] for part in parts if len(part) for n in (values[part].argmin(), values[part].argmax())]
    return np.unique([finite[0], finite[-1], *extremes])


class _History:
    """What the page needs of the records, gathered in one pass and in bounded memory."""

    def __init__(self, branch: dict[str, Any], incidents: list[int], starts: list[float]) -> None:
        self.iteration = branch["iteration"]
        self.tokens = branch["tokens"]
        self.sampled = Sampled()
        self.sums: dict[str, float] = defaultdict(float)
        self.incident_tokens = np.zeros(len(incidents))
        self._incidents = np.array(incidents)
        self._starts, self.last_times = starts, np.array(starts)  # when each driver finished its last iteration
        self.points: dict[str, np.ndarray] = {}  # by curve: its tokens, iterations and values

    def add(self, column: dict[str, np.ndarray]) -> None:
        iterations = column["iteration"]
        times = column["time"][np.isfinite(column["time"])]
        # An iteration whose record is missing counts with the tokens of the next one that has a record.
        tokens = self.tokens + np.nancumsum(column["tokens"] * np.diff(iterations, prepend=self.iteration))
        later = (self._incidents > self.iteration) | (self.sampled.seen == 0)
        self.incident_tokens[later] = tokens.take(np.searchsorted(iterations, self._incidents[later]), mode="clip")
        drivers = np.searchsorted(self._starts, times, "right") - 1
        np.maximum.at(self.last_times, drivers[drivers >= 0], times[drivers >= 0])
        for key, values in column.items():
            if key in (*CURVES, *OF_EXPERTS) or key not in FIELDS:
                is_a_count = key.startswith("sources/") and key.endswith("/tokens")
                shown = self.sums[key] + np.nancumsum(values) if is_a_count else values
                points = np.hstack([self.points.get(key, np.zeros((3, 0))), [tokens, iterations, shown]])
                is_many = points.shape[1] > 32 * BUCKETS
                self.points[key] = points[:, thinned(points[2], points[1], 4 * BUCKETS)] if is_many else points
            self.sums[key] += float(np.nansum(values))
        self.sampled.add({key: column[key] for key in ("iteration", "tokens_per_s", "tokens_per_s_per_device", "mfu")})
        self.iteration, self.tokens = int(iterations[-1]), float(tokens[-1])

    def curve(self, key: str) -> Curve:
        tokens, iterations, values = self.points[key][:, thinned(self.points[key][2], self.points[key][1])]
        return Curve(tokens.tolist(), iterations.astype(int).tolist(), values.tolist())


def load(folder: RunFolder) -> RunData:
    events = [event for _, event in read_lines(folder.events)]
    branch = next((event for event in reversed(events) if event["event"] == "branch"), {"iteration": 0, "tokens": 0})
    incidents = _incidents(events)
    starts = [event["time"] for event in events if event["event"] == "start"]
    names = [name for record in last_lines(folder.metrics, 1) for name in record.get("sources", ())]
    history = _History(branch, [at for _, at, _ in incidents], starts)
    stored = folder.read_summary() or {}
    tasks = stored.get("tasks") or {}
    recent = last_lines(folder.metrics, _METRIC_ITERATIONS)
    own_metrics = list(dict.fromkeys(name for record in recent for name in step_metrics(record)))
    for block in iteration_blocks(folder, names, list(tasks), own_metrics):
        history.add(block)
    column = history.sampled.columns
    parts = {
        kind: {name: {key: history.curve(part_column(kind, name, key)) for key in OF_A_PART[kind]} for name in each}
        for kind, each in (("sources", names), ("tasks", tasks))
    }
    curves = {key: history.curve(key) for key in history.points if "/" not in key or key.startswith("metrics/")}
    marks = [Mark(tokens, *each) for tokens, each in zip(history.incident_tokens.tolist(), incidents, strict=True)]
    if "parent" in branch:
        marks.insert(0, Mark(branch["tokens"], "branch", branch["iteration"], f"from {branch['parent']}"))
    wall = _wall_time_by_use(events, history.last_times, history.sums["iteration_ms"] / 1000)
    losses = curves["loss"].values
    validations = curves["validation_loss"].values
    summary = {
        "iterations": f"{history.iteration:,}",
        "tokens": f"{history.tokens:,.0f}",
        "last loss": f"{losses[-1]:.4f}" if losses else "not finite",
        "last validation loss": f"{validations[-1]:.4f}" if validations else "none",
        "median tokens/s": f"{np.median(column['tokens_per_s']):,.0f}",
        "for each device": f"{np.median(column['tokens_per_s_per_device']):,.0f}",
        "MFU": f"{np.nanmedian(column['mfu']):.1%}" if np.isfinite(column["mfu"]).any() else "unknown",
        "goodput": f"{wall['kept iterations'] / sum(wall.values()):.1%}",
        "faults": str(sum(mark.kind == "fault" for mark in marks)),
        "resizes": str(sum(mark.kind == "resize" for mark in marks)),
    }
    if (rewards := curves.get("reward")) and rewards.values:
        summary["last reward"] = f"{rewards.values[-1]:.4g}"
    if "device_hours" in stored:  # earlier releases did not count them
        summary["device-hours"] = format_hours(stored["device_hours"])
        summary["of those lost"] = format_hours(stored["lost_device_hours"])
    summary |= {
        f"task {name}": f"{each['accuracy']:.1%}" for name, each in tasks.items() if each["accuracy"] is not None
    }
    if "parent" in branch:
        summary["branched from"] = f"{branch['parent']}@{branch['iteration']}"
    if missing := history.iteration - branch["iteration"] - history.sampled.seen:
        summary["iterations without a record"] = f"{missing:,}; their tokens are estimated"
    phases = {timer: history.sums[f"{timer}_ms"] / 1000 for timer in TIMERS}
    shown = marks[:: -(-len(marks) // MOST_MARKS) or 1]
    described = read_environment(folder), read_settings(folder)
    completions, rollouts = (_first_and_latest(events, kind, history.iteration) for kind in ("completions", "rollouts"))
    return RunData(
        curves,
        parts,
        shown,
        phases,
        wall,
        _ranks(folder),
        summary,
        *described,
        _expert_load(folder),
        completions,
        rollouts,
    )


def _first_and_latest(events: list[dict[str, Any]], kind: str, last: int) -> list[dict[str, Any]]:
    """Return the first and the latest events of a kind. An iteration that was trained again has its later one."""
    latest = {event["iteration"]: event for event in events if event["event"] == kind}
    iterations = sorted(each for each in latest if each <= last)
    return [latest[each] for each in dict.fromkeys([*iterations[:1], *iterations[-_COMPLETIONS_SHOWN:]])]


def _expert_load(folder: RunFolder) -> ExpertLoad | None:
    for record in reversed(last_lines(folder.metrics, 2 * EXPERT_TOKENS_EVERY)):  # the last one may have been skipped
        if layers := record.get("expert_tokens"):
            loads = {layer: (np.array(counts) / np.mean(counts)).round(3).tolist() for layer, counts in layers.items()}
            return ExpertLoad(record["iteration"], loads)
    return None


def _incidents(events: list[dict[str, Any]]) -> list[tuple[str, int, str]]:
    found = []
    shape = ""
    iteration = 1
    for event in events:
        iteration = event.get("iteration") or iteration
        if event["event"] == "fault":
            found.append(("fault", iteration, str(event.get("cause"))))
        elif event["event"] == "sampler_lost":
            found.append(("fault", iteration, f"sampler {event['sampler']}: {event['cause']}"))
        elif event["event"] == "phase":
            found.append(("phase", iteration, ", ".join(f"{key}={value}" for key, value in event["changes"].items())))
        elif event["event"] == "spike":
            found.append(("spike", iteration, event["command"]))
        elif event["event"] == "rollback":
            found = [each for each in found if each[1] <= iteration or each[0] not in ("phase", "spike")]
            found.append(("rollback", iteration, f"what came after is in {event['path']}"))
        elif event["event"] == "layout":
            before = shape
            shape = str(Layout.of_record(event))
            if before not in ("", shape):
                found.append(("resize", iteration, f"from {before} to {shape}"))
    # A new driver may train an iteration again, and then tells of its phase or its spike again.
    return [each for n, each in enumerate(found) if each[0] not in ("phase", "spike") or each not in found[:n]]


def _wall_time_by_use(events: list[dict[str, Any]], finished: np.ndarray, training: float) -> dict[str, float]:
    """Divide up the time in which a driver ran. The time between two drivers is not counted.

    Nor does the time for which the ranks waited for the step source.
    """
    total = -sum(event.get("loop_s", 0.0) for event in events if event["event"] == "end")
    starting = 0.0
    starts = [event["time"] for event in events if event["event"] == "start"]
    for start, following in itertools.pairwise([*starts, np.inf]):
        driver_events = [event for event in events if start <= event["time"] < following]
        ends = finished[(finished >= start) & (finished < following)]
        total += max(driver_events[-1]["time"] if driver_events else start, ends.max(initial=start)) - start
        starting += next((event["time"] for event in driver_events if event["event"] == "layout"), start) - start
    stalls = sum(e["stall_s"] for e in events if e["event"] == "resumed" and "last driver" not in e["cause"])
    rest = max(total - training - starting - stalls, 0.0)
    return {"kept iterations": training, "starting": starting, "stalls": stalls, "loading, validating, repeating": rest}


def _ranks(folder: RunFolder) -> dict[int, dict[str, Any]]:
    """Return each rank's median figures over the last iterations at the run's last size."""
    records = last_lines(folder.metrics, _RANK_ITERATIONS)
    alike = [ranks_of(record) for record in records if record["world_size"] == records[-1]["world_size"]]
    return {
        seen[0]["rank"]: {"node": seen[-1]["node"][:8]}
        | {key: statistics.median(each[key] or 0 for each in seen) for key in ("compute_ms", "peak_memory_bytes")}
        for seen in zip(*alike, strict=False)
    }
