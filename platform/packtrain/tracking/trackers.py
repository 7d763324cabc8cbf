"""One small class a tracker. Each imports its library only when it is opened, and may fail in any way."""

from __future__ import annotations

import os
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Protocol

from packtrain.storage.location import Location

_UPLOAD_SECONDS = 30.0
_FILE_BYTES = 1 << 20


@dataclass(frozen=True)
class Tracked:
    """The run, as a tracker needs it."""

    folder: Location
    id: str  # the same in every restart
    settings: dict[str, Any]  # the recipe, by dotted key
    scratch: Path  # for a library's own files, which stay out of the run's folder


@dataclass(frozen=True)
class Point:
    iteration: int
    time: float
    values: dict[str, float]


class Tracker(Protocol):
    last: int  # when it is opened, the last iteration that it has

    def log(self, points: Sequence[Point]) -> None: ...

    def close(self, state: str) -> None: ...


class TensorBoard:
    """Writes TensorBoard's event files: one for each start, and another at each mebibyte.

    In an object store, the last one grows in a local copy.
    """

    def __init__(self, run: Tracked, restored: int) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog

        self._folder = run.folder / "tensorboard"
        self.last = min(_last_step(self._folder), restored)
        self._begin_a_file()
        # Readers forget what an earlier start wrote from this step on, as metrics.jsonl did.
        start = Event(wall_time=time.time(), step=self.last + 1, session_log=SessionLog(status=SessionLog.START))
        self._records.write(start.SerializeToString())

    def _begin_a_file(self) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        self._target = self._folder / f"events.out.tfevents.{time.time_ns()}.packtrain"
        self._file: IO[bytes]
        if self._target.is_local:
            os.makedirs(os.path.dirname(self._target.path), exist_ok=True)
            self._file = open(self._target.path, "wb")  # noqa: SIM115
        else:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._records = RecordWriter(self._file)
        self._uploaded = time.monotonic()
        self._records.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())

    def log(self, points: Sequence[Point]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        for point in points:
            summary = {"value": [{"tag": name, "simple_value": value} for name, value in point.values.items()]}
            self._records.write(Event(wall_time=point.time, step=point.iteration, summary=summary).SerializeToString())
        self._file.flush()
        if self._file.tell() > _FILE_BYTES:
            self.close("running")
            self._begin_a_file()
        elif time.monotonic() - self._uploaded > _UPLOAD_SECONDS:
            self._upload()

    def _upload(self) -> None:
        if not self._target.is_local:
            Location.of_open(self._file).copy_to(self._target)
        self._uploaded = time.monotonic()

    def close(self, state: str) -> None:
        self._file.flush()
        self._upload()
        self._file.close()


def _last_step(folder: Location) -> int:
    """Return the last step that the newest event file has whole.

    A record there is its length, a checksum, the event, and another checksum.
    """
    from tensorboard.compat.proto.event_pb2 import Event

    for name in reversed([name for name in folder.names() if name.endswith(".packtrain")]):
        data = (folder / name).read()
        at = 0
        last = b""
        while (end := at + 16 + int.from_bytes(data[at : at + 8], "little")) <= len(data) and end > at + 16:
            last = data[at + 12 : end - 4]
            at = end
        event = Event.FromString(last)
        if event.step:
            return event.step if event.HasField("summary") else event.step - 1
    return 0


class WeightsAndBiases:
    def __init__(self, run: Tracked, project: str) -> None:
        import wandb

        entity, _, project = project.rpartition("/")
        self._run = wandb.init(
            entity=entity or None,
            project=project,
            id=run.id,
            name=run.folder.name,
            resume="allow",
            dir=os.environ.get("WANDB_DIR") or run.scratch,
            reinit="create_new",
            settings=wandb.Settings(silent=True, console="off", x_disable_stats=True),
        )
        self._run.config.update(run.settings, allow_val_change=True)
        self.last = max(self._run.step - 1, 0)

    def log(self, points: Sequence[Point]) -> None:
        for point in points:
            if point.iteration > self.last:
                self._run.log(point.values, step=point.iteration, commit=True)
                self.last = point.iteration

    def close(self, state: str) -> None:
        self._run.finish(exit_code=int(state == "failed"))


class MLflow:
    def __init__(self, run: Tracked, experiment: str) -> None:
        from mlflow import MlflowClient
        from mlflow.entities import Param

        self._client = client = MlflowClient()
        known = client.get_experiment_by_name(experiment)
        number = known.experiment_id if known else client.create_experiment(experiment)
        if found := client.search_runs([number], f"tags.packtrain_id = '{run.id}'", max_results=1):
            self._id = found[0].info.run_id
            self.last = int(found[0].data.metrics.get("iteration", 0))
            client.update_run(self._id, status="RUNNING")
        else:  # MLflow's parameters cannot change, so they are those of the first start
            made = client.create_run(number, tags={"packtrain_id": run.id}, run_name=run.folder.name)
            self._id = made.info.run_id
            self.last = 0
            client.log_batch(self._id, params=[Param(key, str(value)[:500]) for key, value in run.settings.items()])

    def log(self, points: Sequence[Point]) -> None:
        from mlflow.entities import Metric

        metrics = [
            Metric(name, value, int(point.time * 1000), point.iteration)
            for point in points
            if point.iteration > self.last
            for name, value in point.values.items()
        ]
        self._client.log_batch(self._id, metrics)  # the client splits it to the server's limit
        self.last = max(self.last, points[-1].iteration)

    def close(self, state: str) -> None:
        self._client.set_terminated(self._id, {"finished": "FINISHED", "failed": "FAILED"}.get(state, "KILLED"))
