"""A run, through its folder."""

from __future__ import annotations

import os
import time
from pathlib import Path
from typing import Any

from packtrain.errors import InputError
from packtrain.recipe import yaml_file
from packtrain.recipe.recipe import Recipe
from packtrain.runs.claim import live_driver
from packtrain.runs.exporting import export_run
from packtrain.runs.folder import RunFolder
from packtrain.runs.journal import last_line, read_lines
from packtrain.storage import Place

_POLL_SECONDS = 0.25


class Run:
    """Reads and steers a run, live or ended. It needs the folder only, and no connection to a cluster."""

    def __init__(self, dir: str | os.PathLike[str]) -> None:
        self._folder = RunFolder(Place.of(dir))
        try:
            found = self._folder.read_summary() is not None or self._folder.recipe.size() is not None
        except OSError as error:
            raise InputError(f"{self.dir} cannot be read ({error}); check the path and its access") from None
        if not found:
            raise InputError(f"{self.dir} is not a run folder: it has no run.json; give the recipe's run.dir")

    def __repr__(self) -> str:
        return f"Run({self.dir!r})"

    @property
    def dir(self) -> str:
        return str(self._folder.place)

    @property
    def recipe(self) -> Recipe:
        """The resolved recipe of the latest start."""
        return Recipe.model_validate(yaml_file.parse(self._folder.recipe.read().decode(), str(self._folder.recipe))[0])

    def status(self) -> dict[str, Any]:
        """`state` (running, finished, stopped, failed or interrupted), `iteration`, `iterations` and the summary."""
        alive = live_driver(self._folder.place) is not None  # first: a driver writes its summary before it leaves
        summary = self._folder.read_summary() or {"state": "running"}
        summary.pop("version", None)
        if summary["state"] == "running":
            last = last_line(self._folder.metrics)
            state = "running" if alive else "interrupted"
            return {
                "state": state,
                "iteration": last["iteration"] if last else 0,
                "iterations": summary.get("iterations"),
            }
        return summary

    def metrics(self) -> list[dict[str, Any]]:
        """One record an iteration."""
        return [record for _, record in read_lines(self._folder.metrics)]

    def events(self) -> list[dict[str, Any]]:
        return [event for _, event in read_lines(self._folder.events)]

    def checkpoints(self) -> list[int]:
        """The iterations that have a checkpoint, oldest first."""
        return self._folder.checkpoints.iterations()

    def wait(self, timeout: float | None = None) -> dict[str, Any]:
        """Block until no driver is writing the run, and return its status."""
        started = time.monotonic()
        while live_driver(self._folder.place):
            if timeout is not None and time.monotonic() - started > timeout:
                raise TimeoutError(f"{self.dir} is still running after {timeout} s")
            time.sleep(_POLL_SECONDS)
        return self.status()

    def stop(self) -> None:
        """Ask the run to finish the iteration in hand, write a checkpoint and end. Does nothing if it has ended."""
        if driver := live_driver(self._folder.place):
            self._folder.request(driver["token"], stop=True)

    def resize(self, replicas: int) -> None:
        """Ask the run to go on with this many replicas, or as near to that as the cluster has room for."""
        most = self.recipe.batch.global_size
        if isinstance(replicas, bool) or not isinstance(replicas, int) or not 1 <= replicas <= most:
            raise InputError(f"{replicas!r} replicas cannot share a global batch of {most}; use 1 to {most}")
        if (driver := live_driver(self._folder.place)) is None:
            raise InputError(f"{self.dir} is not running; continue it with parallel.data={replicas} instead")
        self._folder.request(driver["token"], replicas=replicas)

    def export(self, out: str | os.PathLike[str], precision: str | None = None) -> Path:
        """Write the newest checkpoint as a Hugging Face folder, by default in the precision that it trained in."""
        if "://" in os.fspath(out):
            raise InputError(f"{out} is a URI; export to a local folder and upload that")
        path = Path(os.path.abspath(os.path.expanduser(out)))
        export_run(self._folder, path, precision)
        return path
