"""Training from Python."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from typing import IO, Any

from packtrain.cluster.connection import Connection
from packtrain.driver.training import run_training
from packtrain.errors import RunError
from packtrain.metrics.log import Log
from packtrain.recipe.recipe import Recipe
from packtrain.sdk.run import Run


def train(
    recipe: Recipe | str | os.PathLike[str],
    callbacks: Iterable[Callable[[dict[str, Any]], object]] | None = None,
    *,
    accept_changes: bool = False,
    log: IO[str] | None = None,
    log_style: str = "auto",
    log_every: int = 1,
) -> Run:
    """Train, or continue the run in `run.dir`, and return when it has finished or was stopped.

    Uses the cluster of an earlier `ray.init`, else the one that RAY_ADDRESS names, else an embedded one.
    Each callback gets each iteration's record once, and may raise `StopRun`. The log goes to `log`, by default
    standard output, with a line for every `log_every` iterations. Its style is `compact` on a terminal or in a
    notebook, and `full` elsewhere. Raises `InputError` for bad input and `RunError` when the run fails.
    """
    recipe = recipe.anchored() if isinstance(recipe, Recipe) else Recipe.load(recipe)
    output = Log(log, style=log_style, every=log_every)
    try:
        with Connection() as connection:
            run_training(recipe, output, connection, list(callbacks or ()), accept_changes, notifies=True)
    except RunError as error:  # its message says what went wrong on a rank, and the driver's frames would only hide it
        raise error.with_traceback(None) from error.__cause__
    return Run(recipe.run.dir or "")
