"""`train`, from a recipe to a finished run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from packtrain.cluster.connection import ClusterTokenizing, Connection
from packtrain.data.report import describe_data
from packtrain.errors import CacheError, InputError, RunError
from packtrain.metrics.log import Log
from packtrain.metrics.records import Record
from packtrain.node.messages import TRAIN
from packtrain.preparation import PreparedRun, prepare_with_bar
from packtrain.recipe.model_files import pinned_revisions
from packtrain.recipe.recipe import Recipe
from packtrain.runs.controls import Controls
from packtrain.runs.folder import RunFolder
from packtrain.runs.lock import RunLock
from packtrain.runs.recorder import Recorder
from packtrain.storage import Location


def run_training(
    recipe: Recipe,
    log: Log,
    connection: Connection,
    callbacks: Sequence[Callable[[Record], object]] = (),
    accept_changes: bool = False,
    entry: str = TRAIN,
) -> None:
    folder, parallel = RunFolder(Location.of(recipe.run.dir or "")), recipe.parallel
    with log:
        recipe = recipe.override(pinned_revisions(recipe.model, folder.stored_model))
        prepared = replace(PreparedRun.prepare(recipe, log, ClusterTokenizing(connection)), entry=entry)
        started = False
        try:
            with RunLock(folder.location) as lock:
                controls = Controls(folder, lock, callbacks)
                recorder = Recorder(prepared, folder, lock, log, controls.run_callbacks, accept_changes)
                if recorder.complete:
                    return recorder.note_complete()
                with recorder:
                    started = True
                    for line in describe_data(prepared.data.report):
                        log.line(line)
                    with controls.listening():
                        connection.open(parallel.tensor * parallel.pipeline * parallel.replicas[1], recipe.train.device)
                        _drive(prepared, recorder, controls, connection)
        except OSError as error:
            problem = f"run.dir {folder.location} cannot be written ({error.strerror or error})"
            if not started:
                raise InputError(f"{problem}; check the path, its access and its free space") from None
            raise RunError(f"{problem}; once that is fixed, the same command continues the run") from error
    if controls.callback_error:
        raise controls.callback_error


def _drive(prepared: PreparedRun, recorder: Recorder, controls: Controls, connection: Connection) -> None:
    """A token cache that is found damaged is built again, as long as the run advances in between."""
    from packtrain.cluster.driver import Driver  # imports Ray, which bad input need not wait for

    rebuilt_at = None
    while True:
        try:
            return Driver(prepared, recorder, controls, connection.embedded).run()
        except CacheError as error:
            if rebuilt_at == recorder.iterations.furthest:
                raise
            rebuilt_at = recorder.iterations.furthest
            recorder.events.add("cache_rebuilt", "building the token cache again", cause=str(error))
            data = prepare_with_bar(prepared.recipe, prepared.config, recorder.log, ClusterTokenizing(connection))
            if data.plan != prepared.data.plan:
                raise RunError(f"{error} It cannot be built again, since the sources have changed.") from None
