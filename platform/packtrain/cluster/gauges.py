"""A live run's figures for Prometheus."""

from __future__ import annotations

import threading
import time

from packtrain.cluster.run_gauges import PUBLISH_SECONDS, RunGauges
from packtrain.metrics.fields import expert_metrics
from packtrain.metrics.rank_figures import ranks_of
from packtrain.metrics.records import Record
from packtrain.runs.recorder import Recorder

# Under their names in metrics.jsonl.
FROM_RECORD = (
    "iteration", "loss", "grad_norm", "lr", "iteration_ms", "tokens_per_s", "tokens_per_s_per_device", "mfu",
    "peak_memory_bytes", "world_size", "skipped_iterations", "nan_iterations", "data_ms", "compute_ms",
    "communication_ms", "optimizer_ms", "saving_ms",
)  # fmt: skip
FROM_RANK = ("tokens_per_s", "matmul_tflops", "peak_memory_bytes")
_WHILE_WAITING = {"tokens_per_s": 0, "tokens_per_s_per_device": 0, "world_size": 0}


class Gauges:
    """Publishes a run's gauges while a `with` block runs. Those of a rank that has gone lapse.

    It has a thread of its own, so that a driver that is busy with the storage does not look like one that has vanished.
    """

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._gauges = RunGauges(recorder.folder.location.path)
        self._ended = threading.Event()
        self._publisher = threading.Thread(target=self._publish_until_the_end, daemon=True)

    def __enter__(self) -> Gauges:
        self._publisher.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._publisher.join()

    def _publish_until_the_end(self) -> None:
        self._publish()
        while not self._ended.wait(PUBLISH_SECONDS):
            self._publish()

    def _publish(self) -> None:
        recorder = self._recorder
        state = recorder.state
        self._gauges.set_state(state, time.time())
        for name, value in recorder.vitals().items():
            self._gauges.set(name, value)
        for task, scores in recorder.task_scores.items():
            for name, value in scores.items():
                if name != "items":
                    self._gauges.set(f"task_{name}", value, task=task)
        if record := recorder.iterations.latest:
            self._publish_record(record | _WHILE_WAITING if state == "waiting" else record)
            if state != "waiting":
                self._publish_ranks(record)

    def _publish_record(self, record: Record) -> None:
        for name in (*FROM_RECORD, *expert_metrics(record)):
            if record[name] is not None or name != "mfu":
                self._gauges.set(name, record[name])

    def _publish_ranks(self, record: Record) -> None:
        stragglers = self._recorder.straggling
        for rank in ranks_of(record):
            labels = {"rank": str(rank["rank"]), "node": rank["node"][:8]}
            for name in FROM_RANK:
                self._gauges.set(f"rank_{name}", rank[name], **labels)
            self._gauges.set("rank_straggling", rank["rank"] in stragglers, **labels)
