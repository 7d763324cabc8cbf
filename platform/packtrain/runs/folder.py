"""The files of a run folder."""

from __future__ import annotations

import contextlib
import re
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from packtrain.checkpoint.store import CheckpointStore
from packtrain.errors import InputError
from packtrain.recipe.model import Model
from packtrain.recipe.recipe import Recipe
from packtrain.runs.records.journal import records_from
from packtrain.storage.location import Location, is_temporary

FORMAT_VERSION = 2  # 1 had its records in one file each, with every rank spelt out
_NO_REPLAY = "# This does not replay the run: up to iteration {} it had another recipe.\n"


@dataclass(frozen=True)
class RunFolder:
    location: Location

    @property
    def checkpoints(self) -> CheckpointStore:
        return CheckpointStore(self.location / "checkpoints")

    @property
    def metrics(self) -> Location:
        return self.location / "metrics.jsonl"

    @property
    def events(self) -> Location:
        return self.location / "events.jsonl"

    @property
    def recipe(self) -> Location:
        return self.location / "recipe.yaml"

    @property
    def environment(self) -> Location:
        return self.location / "environment.json"

    @property
    def tokenizer(self) -> Location:
        return self.location / "tokenizer"

    @property
    def rolled_back(self) -> Location:
        return self.location / "rolled-back"

    def records(self, first: int = 1) -> Iterator[dict[str, Any]]:
        """Yield the metrics records as they are stored, from this iteration on."""
        return records_from(self.metrics, first)

    def remove_temporary_files(self) -> None:
        """Remove the temporary files of a driver that was killed while it wrote.

        Call it only with the folder's lock, and before writing more.
        """
        for folder in (self.location, self.tokenizer):
            for name in folder.names():
                if is_temporary(name):
                    (folder / name).remove()

    def stored_recipe(self) -> Recipe | None:
        return Recipe.stored(self.location)

    def stored_model(self) -> Model | None:
        return stored.model if (stored := self.stored_recipe()) else None

    def write_recipe(self, recipe: Recipe, anchor: Sequence[Any] | None) -> None:
        """Write recipe.yaml, with a note on its first line if it cannot replay the whole run.

        `anchor` begins with the iteration of the last change that is no phase.
        """
        note = _NO_REPLAY.format(anchor[0]) if anchor else ""
        self.recipe.write((note + recipe.to_yaml()).encode())

    def last_unreplayable_iteration(self) -> int:
        """Return the iteration in the note on recipe.yaml's first line, or -1 if the recipe replays the whole run."""
        found = re.match(_NO_REPLAY.format(r"(\d+)").encode(), self.recipe.read(0, 200))
        return int(found[1]) if found else -1

    def read_summary(self) -> dict[str, Any] | None:
        """Read run.json. Return None if there is no run in this folder."""
        try:
            summary = (self.location / "run.json").read_json()
        except ValueError:
            return {"state": "interrupted"}
        if summary and summary.get("version", 0) > FORMAT_VERSION:
            raise InputError(
                f"{self.location} has format {summary['version']}, and this Packtrain reads {FORMAT_VERSION}; "
                "upgrade it"
            )
        return summary

    def write_summary(self, summary: dict[str, Any]) -> None:
        (self.location / "run.json").write_json({"version": FORMAT_VERSION, **summary})

    def request(self, driver: str, **request: Any) -> None:
        """Leave a request for the driver with this token. It needs no connection to the cluster."""
        name = f"{time.time_ns()}-{uuid.uuid4().hex[:8]}.json"
        (self.location / "requests" / name).write_json({"driver": driver, **request}, durable=False)

    def take_requests(self, driver: str) -> list[dict[str, Any]]:
        folder = self.location / "requests"
        requests = []
        for name in folder.names():
            if not is_temporary(name):
                with contextlib.suppress(ValueError):
                    requests.append((folder / name).read_json())
                (folder / name).remove()
        return [request for request in requests if isinstance(request, dict) and request.get("driver") == driver]


def seconds_left(summary: Mapping[str, Any]) -> float | None:
    """Return a running run's time left: its driver's last estimate less the time since, or None before the first."""
    if summary.get("seconds_left") is None:
        return None
    return max(summary["seconds_left"] - (time.time() - summary["updated"]), 0)
