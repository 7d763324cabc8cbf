"""Setting gauges for Prometheus through `ray.util.metrics`, each with the run as a label.

Ray puts `ray_` before each name. It drops a series that is not set for two export intervals, so a value that still
holds must be set again and again.
"""

from __future__ import annotations

import math
from urllib.parse import quote

from ray.util.metrics import Gauge

PUBLISH_SECONDS = 1.0  # Ray exports every 10 seconds by default, and at most every second
STATES = ("running", "waiting", "finished", "stopped", "failed")
_PRINTABLE = "".join(map(chr, range(0x20, 0x7F)))


class RunGauges:
    def __init__(self, run: str) -> None:
        self._run = run
        self._gauges: dict[str, Gauge] = {}

    def set(self, name: str, value: float | None, **labels: str) -> None:
        labels["run"] = self._run
        # Ray takes only printable ASCII in a label, so any other character is written as in a URL.
        labels = {key: quote(text, safe=_PRINTABLE, errors="replace") for key, text in labels.items()}
        if name not in self._gauges:
            self._gauges[name] = Gauge(f"packtrain_{name}", f"Packtrain: {name}", tuple(labels))
        self._gauges[name].set(math.nan if value is None else float(value), labels)

    def set_state(self, state: str, moment: float) -> None:
        """Show that the run was in this state at this Unix time, by which the alerts tell which state came last."""
        for each in STATES:
            self.set("state", each == state, state=each)
        self.set("state_timestamp_seconds", moment, state=state)
