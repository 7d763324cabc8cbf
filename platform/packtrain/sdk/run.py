"""A run, through its folder."""

from __future__ import annotations

import html
import os
import time
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from packtrain.errors import InputError
from packtrain.recipe import yaml_file
from packtrain.recipe.recipe import Recipe
from packtrain.runs.exporting import export_run
from packtrain.runs.folder import RunFolder
from packtrain.runs.journal import last_line, newest_first, read_lines
from packtrain.runs.lock import live_driver
from packtrain.storage import Location

if TYPE_CHECKING:
    import pandas

_POLL_SECONDS = 0.25


class Run:
    """Reads and steers a run, live or ended. It needs the folder only, and no connection to a cluster."""

    job_id: str | None = None  # of the Ray job, for a run that `submit` returned
    dashboard: str | None = None  # that job's page

    def __init__(self, dir: str | os.PathLike[str]) -> None:
        self._folder = RunFolder(Location.of(dir))
        try:
            found = self._folder.read_summary() is not None or self._folder.recipe.size() is not None
        except OSError as error:
            raise InputError(f"{self.dir} cannot be read ({error}); check the path and its access") from None
        if not found:
            raise InputError(f"{self.dir} is not a run folder: it has no run.json; give the recipe's run.dir")

    def __repr__(self) -> str:
        return f"Run({self.dir!r})"

    def _repr_html_(self) -> str:
        rows = (f"<tr><th>{key}</th><td>{html.escape(str(value))}</td></tr>" for key, value in self.status().items())
        return f"<table><caption>{html.escape(self.dir)}</caption>{''.join(rows)}</table>"

    def _is_live(self) -> bool:
        return live_driver(self._folder.location) is not None

    def _check_in_sight(self) -> None:
        """Only a submitted run's folder can be somewhere that this machine cannot read."""

    @property
    def dir(self) -> str:
        """The run's folder: an absolute path or a URI."""
        return str(self._folder.location)

    @property
    def recipe(self) -> Recipe:
        """The resolved recipe of the latest start."""
        self._check_in_sight()
        stored = yaml_file.parse(self._folder.recipe.read().decode(), str(self._folder.recipe))[0]
        return Recipe.model_validate(stored | {"run": {"dir": self.dir}})  # the folder may have been moved

    def status(self) -> dict[str, Any]:
        """`state` (running, finished, stopped, failed or interrupted), `iteration`, `iterations` and the summary.

        A submitted run is `pending` until its job begins to train, and adds `job_id`, `job_status` and `exit_status`.
        """
        alive = live_driver(self._folder.location) is not None  # first: a driver writes its summary before it leaves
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
        self._check_in_sight()
        return [record for _, record in read_lines(self._folder.metrics)]

    def history(self) -> pandas.DataFrame:
        """The records as a data frame with a row an iteration, without `ranks`."""
        from packtrain.runs.history import read_columns

        self._check_in_sight()
        return read_columns(self._folder.metrics).to_pandas()

    def stream(self, start: int = 1) -> Iterator[dict[str, Any]]:
        """Each iteration's record from `start` on, once and in order, as it comes, until the run ends."""
        metrics, live = self._folder.metrics, self._is_live()
        start, records = max(start, 1), _read_from(metrics, max(start, 1))
        while True:
            for record in records:
                start = record["iteration"] + 1
                yield record
            self._check_in_sight()
            if not live:
                return
            time.sleep(_POLL_SECONDS)
            # From the end, because a rollback rewrites the file's last lines and so moves every offset.
            live = self._is_live()
            records = iter(_from_iteration(metrics, start))

    def log(self, follow: bool = False) -> Iterator[str]:
        """The log's lines; with `follow`, until the run ends. A submitted run gives its job's whole log, and any
        other its iteration lines."""
        from packtrain.metrics.log import iteration_line

        total = self.status().get("iterations") or 0
        for record in self.stream() if follow else self.metrics():
            yield from iteration_line(record, total).splitlines()

    def events(self) -> list[dict[str, Any]]:
        """What happened to the run, oldest first."""
        self._check_in_sight()
        return [event for _, event in read_lines(self._folder.events)]

    def checkpoints(self) -> list[int]:
        """The iterations that have a checkpoint, oldest first."""
        self._check_in_sight()
        return self._folder.checkpoints.iterations()

    def wait(self, timeout: float | None = None) -> dict[str, Any]:
        """Block until the run has ended, and return its status. Raises `TimeoutError` after `timeout` seconds."""
        started = time.monotonic()
        while self._is_live():
            if timeout is not None and time.monotonic() - started > timeout:
                raise TimeoutError(f"{self.dir} is still running after {timeout} s")
            time.sleep(_POLL_SECONDS)
        return self.status()

    def stop(self) -> None:
        """Ask the run to finish the iteration in hand, write a checkpoint and end. Does nothing if it has ended."""
        if driver := live_driver(self._folder.location):
            self._folder.request(driver["token"], stop=True)

    def resize(self, replicas: int) -> None:
        """Ask the run to go on with this many replicas, or as near to that as the cluster has room for."""
        most = self.recipe.batch.global_size
        if isinstance(replicas, bool) or not isinstance(replicas, int) or not 1 <= replicas <= most:
            raise InputError(f"{replicas!r} replicas cannot share a global batch of {most}; use 1 to {most}")
        if (driver := live_driver(self._folder.location)) is None:
            raise InputError(f"{self.dir} is not running; continue it with parallel.data={replicas} instead")
        self._folder.request(driver["token"], replicas=replicas)

    def export(self, out: str | os.PathLike[str], precision: str | None = None) -> Path:
        """Write the newest checkpoint as a Hugging Face folder, by default in the precision that it trained in."""
        if "://" in os.fspath(out):
            raise InputError(f"{out} is a URI; export to a local folder and upload that")
        self._check_in_sight()
        path = Path(os.path.abspath(os.path.expanduser(out)))
        export_run(self._folder, path, precision)
        return path


def is_run(target: str) -> bool:
    """Rather than a Hugging Face folder or a hub id."""
    return "://" in target or RunFolder(Location.of(target)).read_summary() is not None


def _read_from(metrics: Location, start: int) -> Iterator[dict[str, Any]]:
    """A gap is believed at the second look, since a rollback may have moved the lines during the first."""
    doubted = None
    while True:
        for _, record in read_lines(metrics):
            if record["iteration"] > start != doubted:
                break
            if record["iteration"] >= start:
                start = record["iteration"] + 1
                yield record
        else:
            return
        doubted = start


def _from_iteration(metrics: Location, first: int) -> list[dict[str, Any]]:
    return list(takewhile(lambda record: record["iteration"] >= first, newest_first(metrics)))[::-1]
