"""`train`, from a recipe to a finished run."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from packtrain.cluster.connection import Connection
from packtrain.cluster.ray_data import with_datasets_stored
from packtrain.cluster.tokenizing import ClusterTokenizing
from packtrain.data.prepare import plan_data
from packtrain.data.report import describe_data
from packtrain.data.step_source import StepSource, TrainerSource, step_source_of
from packtrain.driver.requests import Requests
from packtrain.driver.watchers import Watchers
from packtrain.errors import CacheError, Divergence, InputError, RunError
from packtrain.metrics.log import Log
from packtrain.metrics.records import Record
from packtrain.node.launch import TRAIN
from packtrain.preparation.prepared_run import PreparedRun, prepare_with_bar
from packtrain.recipe.layout import Parallel
from packtrain.recipe.recipe import Recipe
from packtrain.runs.commits.branching import with_parent_pinned
from packtrain.runs.commits.pinning import known_weights, with_models_pinned
from packtrain.runs.commits.rollback import finish_rollback, refuse_rollback, roll_back
from packtrain.runs.folder import RunFolder
from packtrain.runs.lock import RunLock
from packtrain.runs.recorder import Recorder
from packtrain.runs.records.steps import StoredStepLog
from packtrain.runs.rescue.adopting import adopt_rescue
from packtrain.runs.steering.controls import Controls
from packtrain.runs.stored_steps import advice_after_divergence, with_the_run_to_replay
from packtrain.runs.webhook import Webhook
from packtrain.storage.location import Location


def run_training(
    recipe: Recipe,
    log: Log,
    connection: Connection,
    callbacks: Sequence[Callable[[Record], object]] = (),
    accept_changes: bool = False,
    entry: str = TRAIN,
    requests: Requests | None = None,
    notifies: bool = False,
) -> None:
    """Train the recipe to its end. With `requests`, the ranks do what those ask for until no more can come.

    With `notifies`, PACKTRAIN_WEBHOOK is told of the run.
    """
    folder = RunFolder(Location.of(recipe.run.dir or ""))
    source = TrainerSource() if requests else step_source_of(recipe)
    requests = requests or Requests()
    prepare = functools.partial(_prepared, folder, log, connection, entry, source)
    webhook = Webhook(str(folder.location), log.line) if notifies else None
    with log, webhook or contextlib.nullcontext(), Watchers(webhook) as watchers:
        started = False
        try:
            asked = prepare(recipe)
            with RunLock(folder.location) as lock:
                controls = Controls(folder, lock, callbacks)
                finish_rollback(folder, log)
                adopt_rescue(folder, lock, log, asked.data.codec)
                while True:
                    if asked.recipe.rollouts:  # each pass has a loop of its own, which ends with its requests
                        requests = Requests()
                    listener = controls.run_callbacks
                    spared = controls.needed_checkpoints
                    recorder = Recorder(asked, folder, lock, log, listener, accept_changes, spared)
                    if recorder.complete:
                        return recorder.note_complete()
                    with watchers.following(recorder), _keeping_the_good_steps(recorder, log), recorder:
                        started = True
                        for line in (*describe_data(recorder.prepared.data.report), *asked.questions.notes()):
                            log.line(line)
                        with controls.listening():
                            connection.open(_most_ranks(recorder.prepared.recipe), recipe.train.device, trains=True)
                            watchers.connected(connection.embedded)
                            with _sampling(recorder, requests, connection):
                                _drive(recorder.prepared, recorder, controls, requests, watchers, connection)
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
def _sampling(recorder: Recorder, requests: Requests, connection: Connection) -> Iterator[None]:
    """Keep the samplers of a run that may sample, and the loop of a recipe with `rollouts`."""
    prepared = recorder.prepared
    steps = recorder.steps
    with contextlib.ExitStack() as stack:
        if isinstance(steps, StoredStepLog) and prepared.source.makes_new_steps:
            from packtrain.driver.rollouts import RolloutLoop  # these import Ray
            from packtrain.driver.samplers import SamplerFleet

            recipe = prepared.recipe
            if steps.to_replay > steps.counted:
                recorder.log.line(
                    f"rollouts: up to iteration {steps.to_replay}, those that {recipe.data.replay} stored"
                )
            has_rollouts_to_make = bool(recipe.rollouts) and max(steps.counted, steps.to_replay) < prepared.data.length
            is_replaying = steps.to_replay > steps.counted
            starts_at_once = has_rollouts_to_make and not is_replaying if recipe.rollouts else recipe.has_samplers
            samplers = stack.enter_context(SamplerFleet(recorder, requests, connection.embedded, starts_at_once))
            if has_rollouts_to_make:
                stack.enter_context(RolloutLoop(prepared, requests, samplers))
        yield


@contextlib.contextmanager
def _keeping_the_good_steps(recorder: Recorder, log: Log) -> Iterator[None]:
    """After a divergence, set the later steps aside if the step log asks for that."""
    try:
        yield
    except Divergence as error:
        if (good := recorder.steps.step_to_return_to(error.last_good)) is None:
            raise
        if recorder.prepared.recipe.rollouts:  # steps beyond the checkpoint would keep the user from changing the rate
            good = recorder.checkpoints.iteration
        folder = recorder.folder
        ended = folder.read_summary() or {}
        try:
            roll_back(folder, log, good, ())
        except InputError:  # data.keep_steps has removed the steps that lead there
            roll_back(folder, log, good := recorder.checkpoints.iteration, ())
        folder.write_summary((folder.read_summary() or {}) | {key: ended.get(key) for key in ("state", "error")})
        raise Divergence(f"{error} {advice_after_divergence(folder, good)}", good) from None


def _most_ranks(recipe: Recipe) -> int:
    return max(each.parallel.device_range[1] for each in recipe.by_phase().values())


def _prepared(
    folder: RunFolder, log: Log, connection: Connection, entry: str, source: StepSource, recipe: Recipe
) -> PreparedRun:
    recipe = with_the_run_to_replay(recipe, folder, source)
    recipe = with_parent_pinned(with_models_pinned(recipe, folder), folder)
    recipe = with_datasets_stored(recipe, connection, log)
    known = known_weights(recipe, folder)
    prepared = PreparedRun.prepare(recipe, log, ClusterTokenizing(connection), known=known, source=source)
    return replace(prepared, entry=entry)


def _rolled_back(folder: RunFolder, controls: Controls, requests: Requests, log: Log) -> bool:
    """Carry out the rollbacks that were asked for, and return whether there were any. An impossible one is refused."""
    rollbacks = controls.take_rollbacks()
    for rollback in rollbacks:
        # This is set before whoever asked hears of the rollback. The next driver may correct it.
        requests.iteration = rollback["iteration"]
        try:
            roll_back(folder, log, **rollback)
        except InputError as error:
            refuse_rollback(folder, log, str(error), rollback["request"])
    return bool(rollbacks)


def _drive(
    prepared: PreparedRun,
    recorder: Recorder,
    controls: Controls,
    requests: Requests,
    watchers: Watchers,
    connection: Connection,
) -> None:
    """Run one driver after another, with a new one wherever a phase needs other ranks.

    A token cache that is found damaged is built again, as long as the run advances in between.
    """
    from packtrain.driver.loop import Driver  # imports Ray, which bad input need not wait for

    rebuilt_at = None
    resized: dict[Parallel, tuple[int, int]] = {}
    while True:
        first = recorder.checkpoints.iteration + 1
        parallel = prepared.recipe.at(first).parallel
        try:
            driver = Driver(prepared, recorder, controls, requests, watchers, connection.embedded)
            driver.state.replicas = resized.get(parallel, driver.state.replicas)
            driver.run()
            if recorder.is_out_of_patience:
                recorder.events.add("early_stop", recorder.why_it_ended_early, iteration=recorder.checkpoints.iteration)
                requests.fail(RunError(recorder.why_it_ended_early))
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
            prepared = replace(prepared, data=replace(data, last_step=prepared.data.last_step))
