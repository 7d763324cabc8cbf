"""Training as a Ray job, which goes on after this process has ended."""

from __future__ import annotations

import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from packtrain.errors import InputError
from packtrain.jobs import shipping
from packtrain.layout.ranks import check_layout
from packtrain.objectives import ObjectiveCode
from packtrain.recipe.recipe import Recipe
from packtrain.runs.folder import RunFolder
from packtrain.runs.lock import live_driver
from packtrain.sdk.run import Run
from packtrain.storage import Location
from packtrain.trained_model import trained_config

if TYPE_CHECKING:
    from packtrain.jobs.service import JobService

_ENDED = {"SUCCEEDED": "finished", "STOPPED": "stopped", "FAILED": "failed"}


def submit(recipe: Recipe | str | os.PathLike[str], address: str | None = None, *, accept_changes: bool = False) -> Run:
    """Start or continue the run as a Ray job, and return at once.

    `address` is the dashboard's; by default that of RAY_API_SERVER_ADDRESS or RAY_ADDRESS, else this machine's.
    The job brings this Packtrain's code and up to 100 MiB of the recipe's local files. No credential goes with it.
    """
    recipe = recipe.anchored() if isinstance(recipe, Recipe) else Recipe.load(recipe)
    names = recipe.model.source, recipe.lora and recipe.lora.source
    if all(not name or os.path.isdir(str(name)) for name in names):  # a hub's model may be the cluster's to fetch
        installed_there = ":" in recipe.objective.kind and not recipe.objective.path
        check_layout(recipe.parallel, trained_config(recipe, objective=ObjectiveCode() if installed_there else None))
    location = Location.of(recipe.run.dir or "")
    with tempfile.TemporaryDirectory(prefix="packtrain-") as folder:
        shipping.pack(recipe, Path(folder))
        from packtrain.jobs.service import JobService

        service = JobService(address)
        flags = " --accept-changes" if accept_changes else ""
        job = service.submit(Path(folder), f"train {shipping.RECIPE}{flags}", location.path)
    return _JobRun(location, service, job)


class _JobRun(Run):
    """Ray's word on the job covers the time before it has written to the folder, and a folder out of sight."""

    def __init__(self, location: Location, service: JobService, job: str) -> None:
        self._folder, self._service, self._job = RunFolder(location), service, job
        self.job_id, self.dashboard = job, f"{service.address}/#/jobs/{job}"

    def _in_sight(self) -> bool:
        try:
            return self._folder.read_summary() is not None
        except OSError:
            return False

    def _is_live(self) -> bool:
        return self._service.describe(self._job)["status"] not in _ENDED

    def _check_in_sight(self) -> None:
        if not self._in_sight() and "\nrun: " in f"\n{self._service.log(self._job)}" and not self._in_sight():
            raise InputError(
                f"run.dir {self.dir} is on the cluster and cannot be read from here; use a shared folder or an "
                "s3:// URI, or follow the job's log()"
            )

    def status(self) -> dict[str, Any]:
        job = self._service.describe(self._job)
        known: dict[str, Any] = dict.fromkeys(("state", "iteration", "iterations"))
        known |= super().status() if self._in_sight() else {}
        if job["status"] not in _ENDED:
            state = "running" if known["state"] == "running" or not self._in_sight() else "pending"
            known = {key: known.get(key) for key in ("iteration", "iterations")}
            known["state"] = "pending" if job["status"] == "PENDING" else state
        elif job["status"] == "FAILED":
            lines = job["message"].strip().splitlines() or [""]
            error = next((line for line in reversed(lines) if line.startswith("error: ")), lines[-1])
            known |= {"state": "failed", "error": error.removeprefix("error: ")}
        elif known["state"] not in ("finished", "stopped"):
            known["state"] = _ENDED[job["status"]]
        return known | {"job_id": self._job, "job_status": job["status"], "exit_status": job["code"]}

    def log(self, follow: bool = False) -> Iterator[str]:
        rest = ""
        for piece in self._service.follow(self._job) if follow else [self._service.log(self._job)]:
            *lines, rest = (rest + piece).split("\n")
            yield from lines
        yield from filter(None, [rest])

    def stop(self) -> None:
        self._service.stop(self._job)

    def resize(self, replicas: int) -> None:
        while self._is_live() and not live_driver(self._folder.location):
            self._check_in_sight()
            time.sleep(0.5)
        super().resize(replicas)
