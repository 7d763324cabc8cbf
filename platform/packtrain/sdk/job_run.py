"""A run, through its Ray job."""

from __future__ import annotations

import contextlib
import json
import math
import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from packtrain.errors import InputError
from packtrain.metrics.rank_figures import with_ranks
from packtrain.recipe.recipe import Recipe
from packtrain.runs.folder import RunFolder
from packtrain.runs.liveness import LIVE_STATES
from packtrain.sdk import remote
from packtrain.sdk.run import Run
from packtrain.storage.location import Location

if TYPE_CHECKING:
    import pandas

    from packtrain.jobs.service import Job, JobService

_STATES = {"SUCCEEDED": "finished", "STOPPED": "stopped", "FAILED": "failed"}
_POLL_SECONDS = 0.5
_REQUEST_SECONDS = 5.0  # between two requests to the head, each of which starts a process there


class JobRun(Run):
    """A run that is followed through its Ray job, whose status covers the time before it has written to the folder.

    A folder that this machine cannot read, or has only an older copy of, is read on the head.
    """

    def __init__(self, location: Location, service: JobService, job: Job) -> None:
        self._folder = RunFolder(location)
        self._service = service
        self._job = job
        self._was_in_sight = False
        self.job_id = job.id
        self.dashboard = f"{service.address}/#/jobs/{job.id}"

    def _is_live(self) -> bool:
        if not self._job.has_ended:
            self._job = self._service.describe(self._job.id)
        return not self._job.has_ended

    def _folder_is_visible(self) -> bool:
        """Return whether the run's folder, as this machine sees it, has been written since the job began."""
        with contextlib.suppress(OSError):
            if not self._was_in_sight and (summary := self._folder.read_summary()):
                self._was_in_sight = summary.get("updated", math.inf) >= self._job.started
        return self._was_in_sight

    def _folder_is_on_another_machine(self) -> bool:
        """Return whether the job writes to a folder that this machine cannot see.

        Until the job has got somewhere, nothing tells that the folder here is not the job's.
        """
        if self._folder_is_visible():
            return False
        self._is_live()
        return (self._job.has_connected or self._job.status == "SUCCEEDED") and not self._folder_is_visible()

    def _call(self, method: str, *arguments: Any) -> Any:
        if self._folder_is_on_another_machine():
            return remote.answer_in(self._service.output_of(remote.command(self.dir, method, arguments), self._job))
        return getattr(remote.RunFolderQueries(self.dir), method)(*arguments)

    def _latest(self, records: int, events: int) -> dict[str, Any]:
        with contextlib.suppress(OSError):
            return self._call("_latest", records, events)
        return {"records": [], "events": []}

    @property
    def _refresh_seconds(self) -> float:
        return super()._refresh_seconds if self._was_in_sight else _REQUEST_SECONDS

    @property
    def recipe(self) -> Recipe:
        return Recipe.model_validate(self._call("recipe_keys"))

    def status(self) -> dict[str, Any]:
        is_live, job = self._is_live(), self._job  # first, since a driver writes its summary before it ends
        known: dict[str, Any] = dict.fromkeys(("state", "iteration", "iterations"))
        with contextlib.suppress(OSError):
            known |= self._call("status_if_any")
        if is_live:
            # A job's process outlasts its run's last summary by a moment.
            state = "running" if known.get("updated", 0) >= job.started else "pending"
            state = known["state"] if known["state"] in LIVE_STATES else state
            known = {key: known.get(key) for key in ("iteration", "iterations")} | {"state": state}
        elif job.status == "FAILED":
            lines = job.message.strip().splitlines() or [""]
            error = next((line for line in reversed(lines) if line.startswith("error: ")), lines[-1])
            known |= {"state": "failed", "error": error.removeprefix("error: ")}
        elif known["state"] not in ("finished", "stopped"):
            known["state"] = _STATES[job.status]
        return known | {"job_id": job.id, "job_status": job.status, "exit_status": job.exit_status}

    def _records(self, first: int) -> Iterator[dict[str, Any]]:
        has_more = True
        while has_more:
            records, has_more = self._call("page", first)
            yield from records
            first = records[-1]["iteration"] + 1 if records else first

    def metrics(self) -> list[dict[str, Any]]:
        return list(map(with_ranks, self._records(1))) if self._folder_is_on_another_machine() else super().metrics()

    def history(self) -> pandas.DataFrame:
        if not self._folder_is_on_another_machine():
            return super().history()
        with tempfile.TemporaryDirectory() as scratch:
            with open(f"{scratch}/metrics.jsonl", "w") as file:
                file.writelines(json.dumps(record) + "\n" for record in self._records(1))
            return remote.RunFolderQueries(scratch).history()

    def stream(self, start: int = 1) -> Iterator[dict[str, Any]]:
        while ((is_live := self._is_live()) and not self._folder_is_visible()) or self._folder_is_on_another_machine():
            if self._folder_is_on_another_machine():
                for record in self._records(start):
                    start = record["iteration"] + 1
                    yield with_ranks(record)
                if not is_live:
                    return
            time.sleep(_REQUEST_SECONDS if self._job.has_connected else _POLL_SECONDS)
        yield from super().stream(start)

    def log(self, follow: bool = False) -> Iterator[str]:
        rest = ""
        for piece in self._service.follow(self._job.id) if follow else [self._service.log(self._job.id)]:
            *lines, rest = (rest + piece).split("\n")
            yield from lines
        yield from filter(None, [rest])

    def events(self) -> list[dict[str, Any]]:
        return self._call("events")

    def checkpoints(self) -> list[int]:
        return self._call("checkpoints")

    def stop(self) -> None:
        if not self._job.stops_cleanly and self.status()["state"] in LIVE_STATES:
            self._call("stop")
        else:
            self._service.stop(self._job.id)

    def resize(self, replicas: int) -> None:
        while self.status()["state"] in ("pending", "restarting"):
            time.sleep(_POLL_SECONDS)
        self._call("resize", replicas)

    def _roll_back(self, checkpoint: int | str, skip: Sequence[Any]) -> dict[str, Any]:
        return self._call("_roll_back", checkpoint, list(skip))

    def export(
        self,
        out: str | os.PathLike[str],
        precision: str | None = None,
        checkpoint: int | str | None = None,
        *,
        adapter: bool = False,
        original_base: bool = False,
    ) -> Path:
        with contextlib.suppress(OSError):
            if self._folder.read_summary():
                return super().export(out, precision, checkpoint, adapter=adapter, original_base=original_base)
        raise InputError(
            f"run.dir {self.dir} cannot be read from here; run `packtrain export` on the cluster, or use a shared "
            "folder or an s3:// URI"
        )
