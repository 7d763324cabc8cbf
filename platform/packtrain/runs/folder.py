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
from packtrain.recipe import yaml_file
from packtrain.recipe.sections import Model
from packtrain.storage import Location, is_temporary

FORMAT_VERSION = 1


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

    def copy_tokenizer(self, into: Path) -> None:
        for name in self.tokenizer.names():
            (into / name).write_bytes((self.tokenizer / name).read())

    def remove_temporary_files(self) -> None:
        """Those of a driver that was killed while it wrote. Only with the folder's lock, and before writing more."""
        for folder in (self.location, self.tokenizer):
            for name in folder.names():
                if is_temporary(name):
                    (folder / name).remove()

    def stored_model(self) -> Model | None:
        """The model section of the latest start's recipe."""
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            return Model.model_validate(yaml_file.parse(self.recipe.read().decode(), str(self.recipe))[0]["model"])
        return None

    def read_summary(self) -> dict[str, Any] | None:
        """None if there is no run here."""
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
        folder, requests = self.location / "requests", []
        for name in folder.names():
            if not is_temporary(name):
                with contextlib.suppress(ValueError):
                    requests.append((folder / name).read_json())
                (folder / name).remove()
        return [request for request in requests if isinstance(request, dict) and request.get("driver") == driver]
