"""A run, through its folder."""

from __future__ import annotations

import html
import os
import re
import time
import uuid
from collections.abc import Iterator, Sequence
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from packtrain.checkpoint.references import Reference
from packtrain.errors import InputError, RunError
from packtrain.layout.ranks import size_problem
from packtrain.metrics.log import Log, iteration_line
from packtrain.metrics.rank_figures import with_ranks
from packtrain.recipe import yaml_file
from packtrain.recipe.recipe import Recipe
from packtrain.runs.commits.rollback import checked_request, finish_rollback, roll_back
from packtrain.runs.exporting import export_run
from packtrain.runs.folder import RunFolder, seconds_left
from packtrain.runs.liveness import live_supervisor, supervisor_folder, unfinished_state
from packtrain.runs.lock import RunLock, live_driver
from packtrain.runs.records.journal import last_line, last_lines, newest_first, read_lines, records_from
from packtrain.storage.location import Location

if TYPE_CHECKING:
    import pandas

_POLL_SECONDS = 0.25


class Run:
    """Reads and steers a run, live or ended. It needs the folder only, and no connection to a cluster.

    With `@N` or `@best` after the folder, `export` takes that checkpoint.
    """

    _checkpoint: int | str | None = None
    job_id: str | None = None  # of the Ray job, for a run that `submit` or `attach` returned
    dashboard: str | None = None  # that job's page

    def __init__(self, dir: str | os.PathLike[str]) -> None:
        reference = Reference.of(dir)
        self._folder = RunFolder(reference.run)
        self._checkpoint = reference.which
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
        return bool(live_driver(self._folder.location) or live_supervisor(self._folder.location))

    @property
    def _refresh_seconds(self) -> float:
        return 1.0 if self._folder.location.is_local else 5.0

    def _latest(self, records: int, events: int) -> dict[str, Any]:
        """Return the latest records and events and the time left, which `packtrain status` shows beside the status."""
        folder = self._folder
        latest = {"records": last_lines(folder.metrics, records), "events": last_lines(folder.events, events)}
        return latest | {"seconds_left": seconds_left(folder.read_summary() or {})}

    @property
    def dir(self) -> str:
        """The run's folder: an absolute path or a URI."""
        return str(self._folder.location)

    @property
    def recipe(self) -> Recipe:
        """The resolved recipe of the latest start."""
        stored = yaml_file.parse_stored(self._folder.recipe.read(), str(self._folder.recipe))[0]
        recipe = Recipe.from_stored(stored).override({"run.dir": self.dir})  # the folder may have been moved
        return recipe.with_the_steps_of(self._folder.location)

    def status(self) -> dict[str, Any]:
        """The run's `state`, `iteration` and `iterations`, and its summary once it has ended.

        A live run is `running`, `waiting` for devices, or `restarting` its driver. One that has ended is `finished`,
        `stopped`, `failed` or `interrupted`.
        A submitted run is `pending` until its job begins to train, and adds `job_id`, `job_status` and `exit_status`.
        """
        alive = live_driver(self._folder.location) is not None  # first: a driver writes its summary before it leaves
        summary = self._folder.read_summary() or {"state": "running"}
        summary.pop("version", None)
        if summary["state"] == "running":
            last = last_line(self._folder.metrics)
            return {
                "state": unfinished_state(self._folder.location, summary, alive),
                "iteration": last["iteration"] if last else 0,
                "iterations": summary.get("iterations"),
            }
        return summary

    def metrics(self) -> list[dict[str, Any]]:
        """One record an iteration."""
        return list(map(with_ranks, self._folder.records()))

    def history(self) -> pandas.DataFrame:
        """The records as a data frame with a row an iteration, without `ranks`."""
        from packtrain.runs.records.history import read_columns

        return read_columns(self._folder.metrics).to_pandas()

    def stream(self, start: int = 1) -> Iterator[dict[str, Any]]:
        """Each iteration's record from `start` on, once and in order, as it comes, until the run ends."""
        metrics = self._folder.metrics
        live = self._is_live()
        start, records = max(start, 1), _read_from(metrics, max(start, 1))
        while True:
            for record in records:
                start = record["iteration"] + 1
                yield with_ranks(record)
            if not live:
                return
            time.sleep(_POLL_SECONDS)
            # From the end, because a rollback rewrites the file's last lines and so moves every offset.
            live = self._is_live()
            records = iter(_from_iteration(metrics, start))

    def log(self, follow: bool = False) -> Iterator[str]:
        """The log's lines; with `follow`, until the run ends. A submitted run gives its job's whole log, and any
        other its iteration lines."""
        total = self.status().get("iterations")
        for record in self.stream() if follow else self._folder.records():
            yield from iteration_line(record, total).splitlines()

    def events(self) -> list[dict[str, Any]]:
        """What happened to the run, oldest first."""
        return [event for _, event in read_lines(self._folder.events)]

    def checkpoints(self) -> list[int]:
        """The iterations that have a checkpoint, oldest first."""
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
        if supervisor := live_supervisor(self._folder.location):
            supervisor_folder(self._folder.location).request(supervisor["token"], stop=True)
        if driver := live_driver(self._folder.location):
            self._folder.request(driver["token"], stop=True)

    def resize(self, replicas: int) -> None:
        """Ask the run to go on with this many replicas, or as near to that as the cluster has room for.

        If the recipe has `parallel.devices`, the number counts devices.
        """
        recipe = self.recipe
        if recipe.restarts:
            recipe = recipe.with_layout_of((self.status()["iteration"] or 0) + 1)
        if problem := size_problem(recipe, replicas):
            raise InputError(problem)
        if (driver := live_driver(self._folder.location)) is None:
            key = "devices" if recipe.parallel.devices else "data"
            raise InputError(f"{self.dir} is not running; continue it with parallel.{key}={replicas} instead")
        self._folder.request(driver["token"], replicas=replicas)

    def rollback(self, checkpoint: int | str, skip: Sequence[Any] = ()) -> None:
        """Go back to a checkpoint, an iteration or "best", and set aside what came after. A live run goes on from it.

        `skip` holds `[first, last]` ranges of iterations to add to the run's `data.skip`. Returns once it is done.
        The run of a `Trainer` can also go back to a stored step that has no checkpoint, and takes no `skip`.
        """
        self._roll_back(checkpoint, skip)

    def _roll_back(self, checkpoint: int | str, skip: Sequence[Any]) -> dict[str, Any]:
        """Roll back, and return the event. The request's id tells it from that of another request at the same time."""
        folder = self._folder
        request_id = uuid.uuid4().hex
        request = checked_request(folder, _checked(checkpoint), skip)
        earlier = len(self._rollbacks())

        def outcome() -> dict[str, Any] | None:
            event = next((each for each in self._rollbacks()[earlier:] if each.get("request") == request_id), None)
            if event and event["event"] == "rollback_refused":
                raise InputError(event["cause"])
            return event

        if driver := live_driver(folder.location):
            folder.request(driver["token"], rollback=request, id=request_id)
            while not outcome() and (live_driver(folder.location) or {}).get("token") == driver["token"]:
                time.sleep(_POLL_SECONDS if folder.location.is_local else 2)
        if not outcome():
            try:
                with RunLock(folder.location):
                    finish_rollback(folder, Log(quiet=True))  # it may be this one, whose driver was killed
                    if not outcome():
                        roll_back(folder, Log(quiet=True), **request, request=request_id)
            except OSError as error:
                raise RunError(f"{self.dir} cannot be written ({error}); the same command finishes it") from error
        return outcome() or {}

    def _rollbacks(self) -> list[dict[str, Any]]:
        return [event for event in self.events() if event["event"] in ("rollback", "rollback_refused")]

    def export(
        self,
        out: str | os.PathLike[str],
        precision: str | None = None,
        checkpoint: int | str | None = None,
        *,
        adapter: bool = False,
        original_base: bool = False,
    ) -> Path:
        """Write a Hugging Face folder, by default from the newest checkpoint and in the precision that it trained in.

        `checkpoint` is an iteration, or "best". LoRA is merged in, unless `adapter` asks for a PEFT adapter. If
        rounding would spoil the merged update, the default precision is fp32. A quantised run has the dequantised
        values that it trained with, or with `original_base` those before quantisation.
        """
        if "://" in os.fspath(out):
            raise InputError(f"{out} is a URI; export to a local folder and upload that")
        path = Path(os.path.abspath(os.path.expanduser(out)))
        which = self._checkpoint if checkpoint is None else _checked(checkpoint)
        export_run(Reference(self._folder.location, which), path, precision, adapter, original_base)
        return path


def _checked(checkpoint: int | str) -> int | str:
    text = str(checkpoint).lower()
    if not re.fullmatch(r"[0-9]{1,18}|best", text):
        raise InputError(f"{checkpoint!r} names no checkpoint; give its iteration, or best")
    return int(text) if text.isdecimal() else text


def _read_from(metrics: Location, start: int) -> Iterator[dict[str, Any]]:
    """Yield the records from iteration `start` on.

    A gap is believed only at the second look, since a rollback may have moved the lines during the first.
    """
    doubted = None
    while True:
        for record in records_from(metrics, start):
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
