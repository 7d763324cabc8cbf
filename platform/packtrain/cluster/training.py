"""`train`, from a recipe to a finished run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from packtrain.cluster.connection import ClusterTokenizing, Connection
from packtrain.data.report import describe_data
from packtrain.engine.messages import TRAIN
from packtrain.errors import InputError, RunError
from packtrain.metrics.log import Log
from packtrain.metrics.records import Record
from packtrain.recipe.recipe import Recipe
from packtrain.runs.claim import Claim
from packtrain.runs.controls import Controls
from packtrain.runs.folder import RunFolder
from packtrain.runs.job import Job
from packtrain.runs.recorder import Recorder
from packtrain.storage import Place


def run_training(
    recipe: Recipe, log: Log, connection: Connection, callbacks: Sequence[Callable[[Record], object]] = (),
    accept_changes: bool = False, entry: str = TRAIN,
) -> None:  # fmt: skip
    folder, parallel = RunFolder(Place.of(recipe.run.dir or "")), recipe.parallel
    with log:
        job = replace(Job.prepare(recipe, log, ClusterTokenizing(connection)), entry=entry)
        started = False
        try:
            with Claim(folder.place) as claim:
                controls = Controls(folder, claim, parallel.replicas, callbacks)
                with Recorder(job, folder, claim, log, controls.offer, accept_changes) as recorder:
                    started = True
                    if recorder.complete:
                        return
                    for line in describe_data(job.data.report):
                        log.line(line)
                    with controls.catching_signals():
                        connection.open(parallel.tensor * parallel.pipeline * parallel.replicas[1], recipe.train.device)
                        from packtrain.cluster.driver import Driver  # imports Ray, which bad input need not wait for

                        Driver(job, recorder, controls, connection.embedded).run()
        except OSError as error:
            problem = f"run.dir {folder.place} cannot be written ({error.strerror or error})"
            if not started:
                raise InputError(f"{problem}; check the path, its access and its free space") from None
            raise RunError(f"{problem}; once that is mended, the same command continues the run") from error
    if controls.callback_error:
        raise controls.callback_error
