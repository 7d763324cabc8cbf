"""`train`, from a recipe to a finished run."""

from __future__ import annotations

import contextlib
import functools
import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from packtrain.cluster.connection import Connection
from packtrain.cluster.ray_data import with_datasets_stored
from packtrain.cluster.tokenizing import ClusterTokenizing
from packtrain.data.prepare import plan_data
from packtrain.data.report import describe_data
from packtrain.data.steps.store import StepStore
from packtrain.driver.requests import Requests
from packtrain.errors import CacheError, Divergence, InputError, RunError
from packtrain.layout.ranks import Layout
from packtrain.metrics.log import Log
from packtrain.metrics.records import Record
from packtrain.node.messages import TRAIN
from packtrain.preparation.prepared_run import PreparedRun, prepare_with_bar
from packtrain.recipe.recipe import Recipe
from packtrain.recipe.sections import Parallel
from packtrain.runs.commits.branching import branch_point, with_parent_pinned
from packtrain.runs.commits.pinning import known_weights, with_models_pinned
from packtrain.runs.commits.rollback import finish_rollback, refuse_rollback, roll_back
from packtrain.runs.folder import RunFolder
from packtrain.runs.lock import RunLock
from packtrain.runs.recorder import Recorder
from packtrain.runs.steering.controls import Controls
from packtrain.runs.stored_steps import no_steps, with_the_run_to_replay
from packtrain.storage.location import Location


def run_training(
    recipe: Recipe,
    log: Log,
    connection: Connection,
    callbacks: Sequence[Callable[[Record], object]] = (),
    accept_changes: bool = False,
    entry: str = TRAIN,
    loop: Requests | None = None,
) -> None:
    """With `loop`, the ranks do what that asks until it ends."""
    folder = RunFolder(Location.of(recipe.run.dir or ""))
    requests = loop or Requests()
    prepare = functools.partial(_prepared, folder, log, connection, entry, loop is not None)
    with log:
        started = False
        try:
            asked = prepare(recipe)
            with RunLock(folder.location) as lock:
                controls = Controls(folder, lock, callbacks)
                finish_rollback(folder, log)
                while True:
                    listener = controls.run_callbacks
                    spared = controls.needed_checkpoints
                    recorder = Recorder(asked, folder, lock, log, listener, accept_changes, spared)
                    if recorder.complete:
                        return recorder.note_complete()
                    with _keeping_the_good_steps(recorder, log), recorder:
                        started = True
                        for line in (*describe_data(recorder.prepared.data.report), *asked.questions.notes()):
                            log.line(line)
                        with controls.listening():
                            connection.open(_most_ranks(recorder.prepared.recipe), recipe.train.device)
                            _drive(recorder.prepared, recorder, controls, requests, connection)
                    unreplayable = folder.last_unreplayable_iteration()
                    if not _rolled_back(folder, controls, requests, log) or controls.stop:
                        break
                    asked = replace(recorder.prepared, recipe=recorder.prepared.recipe.untyped(folder.location))
                    if folder.last_unreplayable_iteration() != unreplayable:  # a change that was no phase is undone
                        asked = prepare(Recipe.load(str(folder.recipe)))
        except OSError as error:
            problem = f"run.dir {folder.location} cannot be written ({error.strerror or error})"
            if not started:
                raise InputError(f"{problem}; check the path, its access and its free space") from None
            raise RunError(f"{problem}; once that is fixed, the same command continues the run") from error
    if controls.callback_error:
        raise controls.callback_error


@contextlib.contextmanager
def _keeping_the_good_steps(recorder: Recorder, log: Log) -> Iterator[None]:
    """After a divergence, set a loop's later steps aside. Training them again would only diverge again."""
    try:
        yield
    except Divergence as error:
        if not recorder.steps or recorder.prepared.recipe.data.replay:
            raise
        folder = recorder.folder
        good = min(max(error.last_good, branch_point(recorder.prepared.recipe)), recorder.steps.counted)
        ended = folder.read_summary() or {}
        try:
            roll_back(folder, log, good, ())
        except InputError:  # data.keep_steps has removed the steps that lead there
            roll_back(folder, log, good := recorder.checkpoints.iteration, ())
        folder.write_summary((folder.read_summary() or {}) | {key: ended.get(key) for key in ("state", "error")})
        run = shlex.quote(str(folder.location))
        advice = "No step is known to be good; a new Trainer starts again, and may have a lower optim.lr."
        if good:
            advice = (
                f"Steps up to {good} are kept, and a new Trainer goes on from there. To export them or to lower "
                f"optim.lr, first write their checkpoint with `packtrain train {run}`."
            )
        raise Divergence(f"{error} {advice}", good) from None


def _most_ranks(recipe: Recipe) -> int:
    return max(Layout.of(each.parallel, each.parallel.replicas[1]).world_size for each in recipe.by_phase().values())


def _prepared(
    folder: RunFolder, log: Log, connection: Connection, entry: str, serves_a_loop: bool, recipe: Recipe
) -> PreparedRun:
    recipe = with_the_run_to_replay(recipe, folder, serves_a_loop)
    if recipe.is_a_loop and not (serves_a_loop or recipe.data.replay or StepStore(folder.location).read_index()):
        raise no_steps(recipe)
    recipe = with_parent_pinned(with_models_pinned(recipe, folder), folder)
    recipe = with_datasets_stored(recipe, connection, log)
    known = known_weights(recipe, folder)
    prepared = PreparedRun.prepare(recipe, log, ClusterTokenizing(connection), known=known)
    return replace(prepared, entry=entry, serves_a_loop=serves_a_loop)


def _rolled_back(folder: RunFolder, controls: Controls, loop: Requests, log: Log) -> bool:
    """False if no rollback was asked for. If one has become impossible, the run goes on without it."""
    requests = controls.take_rollbacks()
    for request in requests:
        loop.iteration = request["iteration"]  # before whoever asked hears of it; the next driver has the last word
        try:
            roll_back(folder, log, **request)
        except InputError as error:
            refuse_rollback(folder, log, str(error), request["request"])
    return bool(requests)


def _drive(
    prepared: PreparedRun, recorder: Recorder, controls: Controls, requests: Requests, connection: Connection
) -> None:
    """One driver after another, where phases need other ranks.

    A token cache that is found damaged is built again, as long as the run advances in between.
    """
    from packtrain.driver.loop import Driver  # imports Ray, which bad input need not wait for

    rebuilt_at = None
    resized: dict[Parallel, tuple[int, int]] = {}
    while True:
        first = recorder.checkpoints.iteration + 1
        parallel = prepared.recipe.at(first).parallel
        try:
            driver = Driver(prepared, recorder, controls, requests, connection.embedded)
            driver.state.replicas = resized.get(parallel, parallel.replicas)
            driver.run()
            resized = {parallel: driver.state.replicas}
            if (
                controls.stop
                or controls.rollbacks
                or recorder.complete
                or recorder.checkpoints.iteration + 1 != prepared.next_restart(first)
            ):
                return
            recorder.generations.restart_for_a_phase(recorder.checkpoints.iteration + 1)
        except CacheError as error:
            if rebuilt_at == recorder.iterations.furthest:
                raise
            rebuilt_at = recorder.iterations.furthest
            tokenizing = ClusterTokenizing(connection)
            recorder.events.add("cache_rebuilt", "building the token cache again", cause=str(error))
            prepared.data.withdraw()
            data = prepare_with_bar(prepared.recipe, prepared.config, recorder.log, tokenizing, prepared.objective)
            data = plan_data(prepared.recipe, data.root, data.codec, data.planner, prepared.data.anchor)
            before, after = ([each.description["digest"] for each in it.all_corpora] for it in (prepared.data, data))
            if before != after:
                raise RunError(f"{error} It cannot be built again, since the sources have changed.") from None
            prepared = replace(prepared, data=replace(data, stored_steps=prepared.data.stored_steps))
