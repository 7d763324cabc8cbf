"""`packtrain resume`: submitting the runs that lost their driver, as a head does that replaces a lost one."""

from __future__ import annotations

from typing import Any

from packtrain.errors import InputError
from packtrain.sdk.run import Run
from packtrain.sdk.submitting import submit
from packtrain.storage.location import Location
from packtrain.tools.listing import list_runs


def resume(folder: str, address: str | None, restarts: int) -> list[dict[str, Any]]:
    """Submit each interrupted run in the folder with its stored recipe, and return its `job_id` or its `error`.

    A run that failed because its head went counts as interrupted. A folder that does not exist yet holds no runs.
    """
    location = Location.of(folder)
    try:
        runs = list_runs(folder) if location.is_dir() else []
    except OSError as error:
        raise InputError(f"{location} cannot be read ({error}); check the path and its access") from None
    return [_resumed(run["dir"], address, restarts) for run in runs if _was_cut_off(run["dir"], run["state"])]


def _was_cut_off(run_dir: str, state: str) -> bool:
    return state == "interrupted" or (state == "failed" and "lost_its_head" in Run(run_dir).status())


def _resumed(run_dir: str, address: str | None, restarts: int) -> dict[str, Any]:
    try:
        recipe = Run(run_dir).recipe
        if not recipe.data.sources:
            raise InputError("its steps come from a Trainer, so start that program again")
        return {"dir": run_dir, "job_id": submit(recipe, address, restarts=restarts).job_id}
    except InputError as error:  # one run's trouble must not hold up the others
        return {"dir": run_dir, "error": str(error)}
