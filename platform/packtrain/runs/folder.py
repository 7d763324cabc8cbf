"""The files of a run folder."""

from __future__ import annotations

import contextlib
import time
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packtrain.checkpoint.store import CheckpointStore
from packtrain.errors import InputError
from packtrain.storage import TEMPORARY, Place

FORMAT_VERSION = 1


@dataclass(frozen=True)
class RunFolder:
    place: Place

    @property
    def checkpoints(self) -> CheckpointStore:
        return CheckpointStore(self.place / "checkpoints")

    @property
    def metrics(self) -> Place:
        return self.place / "metrics.jsonl"

    @property
    def events(self) -> Place:
        return self.place / "events.jsonl"

    @property
    def recipe(self) -> Place:
        return self.place / "recipe.yaml"

    @property
    def environment(self) -> Place:
        return self.place / "environment.json"

    @property
    def tokenizer(self) -> Place:
        return self.place / "tokenizer"

    def copy_tokenizer(self, into: Path) -> None:
        for name in self.tokenizer.names():
            (into / name).write_bytes((self.tokenizer / name).read())

    def read_summary(self) -> dict[str, Any] | None:
        """None if there is no run here."""
        try:
            summary = (self.place / "run.json").read_json()
        except ValueError:
            return {"state": "interrupted"}
        if summary and summary.get("version", 0) > FORMAT_VERSION:
            raise InputError(
                f"{self.place} has format {summary['version']}, and this Packtrain reads {FORMAT_VERSION}; upgrade it"
            )
        return summary

    def write_summary(self, summary: dict[str, Any]) -> None:
        (self.place / "run.json").write_json({"version": FORMAT_VERSION, **summary})

    def request(self, driver: str, **request: Any) -> None:
        """Leave a request for the driver with this token. It needs no connection to the cluster."""
        name = f"{time.time_ns()}-{uuid.uuid4().hex[:8]}.json"
        (self.place / "requests" / name).write_json({"driver": driver, **request}, durable=False)

    def take_requests(self, driver: str) -> list[dict[str, Any]]:
        folder, requests = self.place / "requests", []
        for name in folder.names():
            if not name.endswith(TEMPORARY):
                with contextlib.suppress(ValueError):
                    requests.append((folder / name).read_json())
                (folder / name).remove()
        return [request for request in requests if isinstance(request, dict) and request.get("driver") == driver]
