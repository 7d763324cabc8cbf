"""What a run's summary says of its training, so that a list of runs need read nothing else."""

from __future__ import annotations

import itertools
import time
from collections.abc import Mapping
from typing import Any

from packtrain.data.prepare import PreparedData
from packtrain.metrics.fields import task_scores
from packtrain.metrics.records import Record
from packtrain.runs.folder import RunFolder

_SMOOTHING = 0.1


class Headline:
    """A run's main results so far. `best_loss` is the lowest validation loss, and `tasks` has the latest scores."""

    def __init__(self, previous: Mapping[str, Any] | None, data: PreparedData, parent: str | None) -> None:
        names = "loss", "validation_loss", "best_loss", "tokens_per_s", "started", "tasks"
        kept = {key: (previous or {}).get(key) for key in names}
        self.fields: dict[str, Any] = kept | {
            "started": kept["started"] or time.time(),
            "parent": parent,
            "seconds_left": None,
        }
        self._work_through = data.plan.positions_through
        self._last = data.iterations
        self._knows_its_work = bool(data.corpora)  # without a corpus, the ranks do not set the run's pace
        self._waits_for_samplers = bool(data.corpora) and not data.all_corpora
        self._last_time: float | None = None
        self._pace = 0.0

    def add(self, record: Record) -> None:
        fields = self.fields
        iteration = record["iteration"]
        if (validated := record.get("validation_loss")) is not None:
            fields["validation_loss"] = validated
            fields["best_loss"] = min(validated, fields["best_loss"] or validated)
        fields["tasks"] = task_scores(record) or fields["tasks"]
        if record["tokens"]:
            done = self._work_through(iteration)
            seconds = record["iteration_ms"] / 1000
            if self._waits_for_samplers:
                seconds = max(seconds, record["time"] - (self._last_time or record["time"]))
                self._last_time = record["time"]
            pace = seconds / max(done - self._work_through(iteration - 1), 1)
            self._pace += (pace - self._pace) * (_SMOOTHING if self._pace else 1)
            fields |= {key: record[key] for key in ("loss", "tokens_per_s")}
            if self._knows_its_work:
                fields["seconds_left"] = round((self._work_through(self._last) - done) * self._pace)


def headline_at(folder: RunFolder, iteration: int) -> dict[str, Any]:
    """Return the losses and task scores as they stood after this iteration, for a run that goes back to it."""
    loss = latest = best = tasks = None
    for record in itertools.takewhile(lambda each: each["iteration"] <= iteration, folder.records()):
        loss = record["loss"] if record["tokens"] else loss
        tasks = task_scores(record) or tasks
        if (validated := record.get("validation_loss")) is not None:
            latest = validated
            best = min(validated, best or validated)
    return {"loss": loss, "validation_loss": latest, "best_loss": best, "tasks": tasks}
