"""Training from Python."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from typing import IO, Any

from packtrain.cluster.connection import Connection
from packtrain.cluster.training import run_training
from packtrain.metrics.log import Log
from packtrain.recipe.recipe import Recipe
from packtrain.sdk.run import Run


def train(
    recipe: Recipe | str | os.PathLike[str],
    callbacks: Iterable[Callable[[dict[str, Any]], object]] | None = None,
    *,
    accept_changes: bool = False,
    log: IO[str] | None = None,
) -> Run:
    """Train, or continue the run in `run.dir`, and return when it has finished or was stopped.

    Uses the cluster of an earlier `ray.init`, else the one that RAY_ADDRESS names, else an embedded one.
    Each callback gets each iteration's record once, and may raise `StopRun`. The log goes to `log`, by default
    standard output. Raises `InputError` for bad input and `RunError` when the run fails.
    """
    recipe = recipe.anchored() if isinstance(recipe, Recipe) else Recipe.load(recipe)
    with Connection() as connection:
        run_training(recipe, Log(log), connection, list(callbacks or ()), accept_changes)
    return Run(recipe.run.dir or "")
