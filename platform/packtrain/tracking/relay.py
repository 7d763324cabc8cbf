"""Handing records to the trackers, each in a thread, so that none can stop or slow training."""

from __future__ import annotations

import contextlib
import itertools
import re
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from packtrain.metrics.fields import step_metrics, task_scores
from packtrain.metrics.records import Record
from packtrain.recipe.recipe import Recipe
from packtrain.storage.location import Location
from packtrain.tracking.trackers import MLflow, Point, TensorBoard, Tracked, Tracker, WeightsAndBiases

FORMAT_VERSION = 1
BATCH_SECONDS = 2.0
RETRY_SECONDS = 30.0
PATIENCE_SECONDS = 30.0  # at the end, for all trackers together
_BACKLOG = 100_000  # iterations held for a tracker that is down; older ones are read again from the records
_BATCH = 1000
ReadRecords = Callable[[int], Iterable[Record]]  # reads the run's stored records from an iteration on


def _as_a_name(text: str) -> str:
    """Replace the characters that a metric's name may not have. MLflow refuses a whole batch for one such name."""
    return re.sub(r"[^\w -]", "_", text)


def _point(record: Record) -> Point:
    values = {key: float(value) for key, value in record.items() if isinstance(value, int | float)}
    for kind, parts in (("sources", record.get("sources", {})), ("tasks", task_scores(record))):
        for part, fields in parts.items():
            name = _as_a_name(part)
            values |= {f"{kind}/{name}/{key}": float(value) for key, value in fields.items() if value is not None}
    given = ((name, value) for name, value in step_metrics(record).items() if value is not None)
    values |= {"/".join(["metrics", *map(_as_a_name, filter(None, name.split("/")))]): value for name, value in given}
    return Point(record["iteration"], values.pop("time"), values)


class _TrackerThread:
    """Sends points to one tracker, on a thread.

    Whatever the tracker lacks before the points in hand, such as a dead driver's last, comes from `stored`.
    """

    def __init__(self, name: str, opener: Callable[[], Tracker], restored: int, stored: ReadRecords) -> None:
        self.name = name
        self._open = opener
        self._restored = restored
        self._stored = stored
        self.points: deque[Point] = deque(maxlen=_BACKLOG)
        self.problem: str | None = None
        self.state = "running"
        self.ending = threading.Event()
        self._sent = 0
        self.thread = threading.Thread(target=self._work, daemon=True)
        self.thread.start()

    def _work(self) -> None:
        tracker: Tracker | None = None
        batch: list[Point] = []
        pause = BATCH_SECONDS
        last = False
        while not last:
            last = self.ending.wait(pause)
            pause = BATCH_SECONDS
            try:
                if tracker is None and (self._restored or self.points):
                    tracker = self._open()
                    self._sent = tracker.last
                if tracker:
                    self._catch_up(tracker, self._restored)
                    while batch := batch or [self.points.popleft() for _ in range(min(len(self.points), _BATCH))]:
                        self._catch_up(tracker, batch[0].iteration - 1)
                        tracker.log(batch)
                        self._sent = batch[-1].iteration
                        batch = []
                    if last:
                        tracker.close(self.state)
            except ImportError as error:
                self.problem = (
                    f"{error.name} is not installed; run `pip install '.[{self.name}]'` in Packtrain's checkout"
                )
                return
            except Exception as error:
                self.problem = f"{type(error).__name__}: {str(error)[:300]}"
                pause = RETRY_SECONDS

    def _catch_up(self, tracker: Tracker, through: int) -> None:
        if self._sent < through:
            records = itertools.takewhile(lambda each: each["iteration"] <= through, self._stored(self._sent + 1))
            missing = map(_point, records)
            while batch := list(itertools.islice(missing, _BATCH)):
                tracker.log(batch)
                self._sent = batch[-1].iteration
            self._sent = through


class Relay:
    """Hands a run's records to its trackers. `restored` is the iteration that this driver goes on from."""

    def __init__(self, recipe: Recipe, folder: Location, scratch: Path, restored: int, stored: ReadRecords) -> None:
        track = recipe.track
        openers = dict[str, Callable[[], Tracker]]()
        settings = {".".join(map(_as_a_name, key.split("."))): value for key, value in recipe.by_key().items()}
        run = Tracked(folder, _identity(folder), settings, scratch)
        if track.tensorboard:
            openers["tensorboard"] = lambda: TensorBoard(run, restored)
        if project := track.wandb:
            openers["wandb"] = lambda: WeightsAndBiases(run, project)
        if experiment := track.mlflow:
            openers["mlflow"] = lambda: MLflow(run, experiment)
        self._senders = [_TrackerThread(name, opener, restored, stored) for name, opener in openers.items()]
        self._reported: set[str] = set()

    def add(self, record: Record) -> None:
        point = _point(record)
        for sender in self._senders:
            sender.points.append(point)

    def problems(self) -> Iterator[tuple[str, str]]:
        """Yield each tracker's first problem, once, with the tracker's name."""
        for sender in self._senders:
            if sender.problem and sender.name not in self._reported:
                self._reported.add(sender.name)
                yield sender.name, sender.problem

    def close(self, state: str) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        senders = [sender for sender in self._senders if not sender.ending.is_set()]
        for sender in senders:
            sender.state = state
            sender.ending.set()
        for sender in senders:
            sender.thread.join(max(deadline - time.monotonic(), 0))
            if sender.thread.is_alive():
                sender.problem = f"it did not finish within {PATIENCE_SECONDS:.0f} s"


def _identity(folder: Location) -> str:
    file = folder / "tracking.json"
    with contextlib.suppress(ValueError, KeyError, TypeError):
        return uuid.UUID(file.read_json()["id"]).hex
    identity = uuid.uuid4().hex
    start_afresh(folder, identity)
    return identity


def start_afresh(folder: Location, identity: str) -> None:
    """Give the run a new id at its trackers after a rollback, since W&B and MLflow cannot forget points.

    Their new run is filled from the records.
    """
    (folder / "tracking.json").write_json({"version": FORMAT_VERSION, "id": identity})
