"""Whether a run goes on: through its driver, or through the supervisor that starts a lost driver again."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from packtrain.runs.folder import RunFolder
from packtrain.runs.lock import live_driver
from packtrain.storage.location import Location

LIVE_STATES = ("running", "waiting", "restarting")


def supervisor_folder(run: Location) -> RunFolder:
    """Return the folder in which a run's supervisor holds a lock and takes requests, as a driver does in the run's."""
    return RunFolder(run / "supervisor")


def live_supervisor(run: Location) -> dict[str, Any] | None:
    return live_driver(supervisor_folder(run).location)


def unfinished_state(run: Location, summary: Mapping[str, Any], has_driver: bool) -> str:
    """Return the state of a run whose stored summary says `running`, which only means that no driver has closed it."""
    if has_driver:
        return "waiting" if summary.get("waiting_since") else "running"
    return "restarting" if live_supervisor(run) else "interrupted"
