"""The report of a live run. Its driver runs this module to get the page that it serves."""

from __future__ import annotations

import sys

from packtrain.metrics.compact import format_time_left
from packtrain.runs.folder import RunFolder, seconds_left
from packtrain.runs.records.journal import last_line
from packtrain.sdk.run import Run
from packtrain.storage.location import Location
from packtrain.tools.report.page import live_page


def live_report(run_dir: str) -> str:
    folder = RunFolder(Location.of(run_dir))
    status = Run(run_dir).status()
    state = "waiting for devices" if status["state"] == "waiting" else status["state"]
    headline = f"{state} at iteration {status['iteration']:,}"
    if total := status["iterations"]:
        headline += f" of {total:,} ({status['iteration'] / total:.1%})"
    if status["state"] == "running" and (left := seconds_left(folder.read_summary() or {})) is not None:
        headline += f", {format_time_left(round(left))} left"
    return live_page(folder, headline, has_iterations=last_line(folder.metrics) is not None)


if __name__ == "__main__":
    sys.stdout.buffer.write(live_report(sys.argv[1]).encode(errors="replace"))
