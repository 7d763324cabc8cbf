"""The run's figures for Prometheus, through `ray.util.metrics`. Ray puts `ray_` before each name."""

from __future__ import annotations

import math
import time
from urllib.parse import quote

from ray.util.metrics import Gauge

from packtrain.metrics.fields import expert_metrics
from packtrain.metrics.rank_figures import ranks_of
from packtrain.runs.recorder import Recorder

_PRINTABLE = "".join(map(chr, range(0x20, 0x7F)))
_PUBLISH_SECONDS = 1.0  # Ray exports every 10 seconds by default, and at most every second
# Under their names in metrics.jsonl.
FROM_RECORD = (
    "iteration", "loss", "grad_norm", "lr", "iteration_ms", "tokens_per_s", "tokens_per_s_per_device", "mfu",
    "peak_memory_bytes", "world_size", "skipped_iterations", "nan_iterations", "data_ms", "compute_ms",
    "communication_ms", "optimizer_ms", "saving_ms",
)  # fmt: skip
FROM_RANK = ("tokens_per_s", "matmul_tflops", "peak_memory_bytes")


class Gauges:
    """Ray drops a series that is not set for two export intervals. So all that still hold are set again and again,
    and those of a rank that a resize took away lapse."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._published = 0.0
        self._gauges: dict[str, Gauge] = {}

    def publish(self) -> None:
        if time.monotonic() - self._published < _PUBLISH_SECONDS:
            return
        self._published = time.monotonic()
        recorder = self._recorder
        for name, value in recorder.vitals().items():
            self._set(name, value)
        if not (record := recorder.iterations.latest):
            return
        for name in FROM_RECORD:
            if record[name] is not None or name != "mfu":
                self._set(name, record[name])
        for name in expert_metrics(record):
            self._set(name, record[name])
        stragglers = recorder.generations.stragglers.current
        for rank in ranks_of(record):
            labels = {"rank": str(rank["rank"]), "node": rank["node"][:8]}
            for name in FROM_RANK:
                self._set(f"rank_{name}", rank[name], **labels)
            self._set("rank_straggling", rank["rank"] in stragglers, **labels)

    def _set(self, name: str, value: float | None, **labels: str) -> None:
        labels["run"] = self._recorder.folder.location.path
        # Ray takes only printable ASCII in a label, so any other character is written as in a URL.
        labels = {key: quote(text, safe=_PRINTABLE, errors="replace") for key, text in labels.items()}
        if name not in self._gauges:
            self._gauges[name] = Gauge(f"packtrain_{name}", f"Packtrain: {name}", tuple(labels))
        self._gauges[name].set(math.nan if value is None else float(value), labels)
