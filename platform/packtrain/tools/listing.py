"""The runs in a folder or a bucket, each from its summary alone."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from packtrain.errors import InputError
from packtrain.runs.folder import seconds_left
from packtrain.runs.liveness import unfinished_state
from packtrain.runs.lock import live_driver
from packtrain.storage.location import Location, map_in_threads

FIELDS = (
    "state", "iteration", "iterations", "loss", "best_loss", "best_checkpoint", "tokens_per_s", "seconds_left",
    "parent", "started", "device_hours", "lost_device_hours",
)  # fmt: skip
_DEPTH = 3


def list_runs(folder: str) -> list[dict[str, Any]]:
    """Describe the runs in a folder, the newest first. A folder that is no run is searched a few levels deep."""
    root = Location.of(folder)
    try:
        if not root.is_dir():
            raise InputError(f"{root} is not a folder; name the one that holds your runs")
        runs = [run] if (run := _describe(root)) else list(_runs_below(root, _DEPTH))
    except OSError as error:
        raise InputError(f"{root} cannot be read ({error}); check the path and its access") from None
    for run in runs:
        run["name"] = run["dir"].partition("?")[0][len(root.path) + 1 :] or root.name
    return sorted(runs, key=lambda run: -(run["started"] or 0))


def _runs_below(folder: Location, depth: int) -> Iterator[dict[str, Any]]:
    inside = [folder / name for name in folder.names() if not name.startswith(".")]
    for location, run in zip(inside, (map if folder.is_local else map_in_threads)(_describe, inside), strict=True):
        if run:
            yield run
        elif depth > 1:
            with contextlib.suppress(PermissionError):
                yield from _runs_below(location, depth - 1) if location.is_dir() else ()


def _describe(folder: Location) -> dict[str, Any] | None:
    try:
        file = folder / "run.json"
        summary = json.loads(Path(file.path).read_bytes()) if file.is_local else file.read_json()  # Arrow is slower
        if summary is None:
            return None
        run = {key: summary.get(key) for key in FIELDS} | {"dir": str(folder)}
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return None
    except (ValueError, AttributeError):
        return dict.fromkeys(FIELDS) | {"dir": str(folder), "state": "unreadable"}
    if run["state"] == "running":
        run["state"] = unfinished_state(folder, summary, live_driver(folder) is not None)
    return run | {"seconds_left": seconds_left(summary) if run["state"] == "running" else None}
