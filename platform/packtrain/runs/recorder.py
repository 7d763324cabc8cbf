"""The one writer of a run folder. It opens the run's records, keeps them in step, and closes them with a summary."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

from packtrain.checkpoint.about import About
from packtrain.checkpoint.state import Progress, Shard
from packtrain.errors import ClusterLost, HeadDraining, InputError, RunError, StorageAway
from packtrain.metrics.log import Log
from packtrain.metrics.records import Record
from packtrain.model.kept_inputs import keep_inputs
from packtrain.model.untrained import keep_untrained
from packtrain.node.launch import Launch
from packtrain.node.messages import Saved
from packtrain.preparation.prepared_run import PreparedRun
from packtrain.preparation.questions import with_completions_as_text
from packtrain.recipe.running import ENDLESS
from packtrain.runs.commits import exactness
from packtrain.runs.commits.branching import branch_point, parent_checkpoint, parent_folder
from packtrain.runs.commits.committing import Committer
from packtrain.runs.commits.keeping import list_as_kept
from packtrain.runs.folder import RunFolder
from packtrain.runs.lock import RunLock
from packtrain.runs.records.device_time import DeviceTime, describe_device_hours
from packtrain.runs.records.events import EventLog
from packtrain.runs.records.generations import GenerationLog
from packtrain.runs.records.headline import Headline
from packtrain.runs.records.iterations import IterationLog
from packtrain.runs.records.journal import Journal
from packtrain.runs.records.steps import open_step_log
from packtrain.runs.records.tally import Tally
from packtrain.runs.records.writer import Writer
from packtrain.runs.steering.notes import note_iteration, note_start
from packtrain.runs.steering.steer import steer, steer_a_new_run
from packtrain.storage.local_cache import cache_home
from packtrain.text.credentials import redact
from packtrain.tracking.relay import Relay

_SUMMARY_SECONDS = 15.0
_PATIENCE_AFTER_AN_ERROR = 30.0  # seconds, for the storage


class Recorder:
    """Writes a run's metrics records, events, checkpoints and summary, and keeps them in step.

    A state is only ever restored or committed once its iteration is in metrics.jsonl, so that file has no gaps.

    Making one checks the folder and writes nothing. A run that is not `complete` is then entered with `with`.
    """

    def __init__(
        self,
        asked: PreparedRun,
        folder: RunFolder,
        lock: RunLock,
        log: Log,
        on_record: Callable[[Record], None],
        accept_changes: bool,
        spared: Callable[[], Collection[int]] = tuple,
    ) -> None:
        """Read the folder, and work out how the run goes on. `spared` returns checkpoints that are not to be pruned."""
        self.folder = folder
        self.log = log
        self._lock = lock
        self._on_record = on_record
        self._spared = spared
        self._previous = folder.read_summary()
        self.writer = Writer()
        self._device_time = DeviceTime(self._previous)
        self._tally = Tally(self._device_time)
        self._ended_as: str | None = None
        self.waiting_since: float | None = None  # the Unix time at which the present wait for nodes began
        self.straggling: Collection[int] = ()  # ranks
        self.checkpoints = Committer(
            folder, asked.config.parameters, asked.recipe.checkpoint, self.writer, bool(asked.recipe.data.validation)
        )
        if self._previous is None and self.checkpoints.newest is None and folder.metrics.size():
            raise InputError(f"{folder.metrics} was not written by Packtrain; set run.dir to a new folder")
        self._parent = None
        if self.checkpoints.newest is None and (inherited := parent_checkpoint(asked.recipe)):
            self.checkpoints.inherit(inherited)
            self._parent = parent_folder(asked.recipe)
        checkpoint = self.checkpoints.newest
        if checkpoint:
            self._steered = steer(asked, checkpoint, folder, accept_changes, self._parent)
        else:
            self._steered = steer_a_new_run(asked, folder)
        prepared = self._steered.prepared
        self.steps = open_step_log(folder, prepared, self.checkpoints.iteration, self.writer)
        self.prepared = replace(prepared, data=replace(prepared.data, last_step=self.steps.last_step))
        self.checkpoints.cadence = self.prepared.data.cadence
        self._headline = Headline(self._previous, self.prepared.data, self.prepared.recipe.run.parent)
        self._summarised_at = -math.inf
        self.exactness: exactness.ExactnessConditions | None = checkpoint.about.get("exact") if checkpoint else None
        if self._parent:
            self.steps.check_branch(self.checkpoints.iteration)
        if self._parent and self.is_out_of_patience:
            raise InputError("run.from is a checkpoint at which train.patience has ended the run; raise or remove that")
        if self._parent and self.complete:
            raise InputError(
                f"run.from is at iteration {self.checkpoints.iteration}, where this recipe has ended; a branch's "
                "length counts from its parent's start, so raise train.iterations"
            )

    @property
    def complete(self) -> bool:
        """Whether the run has nothing left to train."""
        return self.is_out_of_patience or self.steps.is_complete(
            self.checkpoints.iteration, self.prepared.data.iterations
        )

    @property
    def is_out_of_patience(self) -> bool:
        """Whether the newest checkpoint is one at which `train.patience` ends the run."""
        state = self.checkpoints.state
        return state is not None and state.progress.is_out_of_patience(self.prepared.recipe.train.patience)

    @property
    def why_it_ended_early(self) -> str:
        assert self.checkpoints.state is not None
        progress = self.checkpoints.state.progress
        return (
            f"train.patience has ended the run at iteration {progress.iteration:,}, after "
            f"{progress.validations_since_best} validations without a new best; the best is of iteration "
            f"{progress.best_iteration:,} ({self.folder.location}@best)"
        )

    @property
    def state(self) -> str:
        """`running` or `waiting`, and once the recorder is closed, `finished`, `stopped` or `failed`."""
        return self._ended_as or ("waiting" if self.waiting_since else "running")

    @property
    def task_scores(self) -> dict[str, dict[str, Any]]:
        """The latest scores of each task."""
        return self._headline.fields["tasks"] or {}

    @property
    def length(self) -> int | None:
        """The run's length in iterations. An open-ended run that states none has None until it has ended."""
        if self.prepared.data.iterations < ENDLESS and not self.is_out_of_patience:
            return self.prepared.data.iterations
        return self.checkpoints.iteration if self.complete else None

    def note_complete(self) -> None:
        """Tell the user that the run has nothing left to do. Call this in place of entering the recorder."""
        iteration = self.checkpoints.iteration
        advice = self.steps.advice_to_train_further(iteration)
        advice = "raise or remove train.patience to go on" if self.is_out_of_patience else advice
        self.log.line(f"{self.folder.location} is at iteration {iteration} already; {advice}")
        if self._previous and self._previous["state"] != "finished":  # its driver died at the very end
            self.folder.write_summary(self._previous | {"state": "finished", "iteration": iteration})
            self._open_relay().close("finished")
        if not self.folder.tokenizer.names():  # an export needs it
            self._write_tokenizer()
        self.writer.close()

    def __enter__(self) -> Recorder:
        prepared = self.prepared
        folder = self.folder
        config = self.prepared.config
        folder.remove_temporary_files()
        self.events = EventLog(Journal(folder.events, self.writer), self.log)
        self.iterations = IterationLog(
            Journal(folder.metrics, self.writer, ahead=self.events.journal),
            self.log,
            self._tally,
            self._headline,
            checkpoint=self.checkpoints.iteration,
            data=prepared.data,
            listeners=[lambda record: self._relay.add(record), self._note_steering, self._on_record],
        )
        self._device_time.inherit(folder.records, self.checkpoints.iteration)
        self.generations = GenerationLog(self.events, self.iterations, self._tally)
        if self._previous is None and folder.recipe.size() is not None:  # the user's own, comments and all
            folder.recipe.copy_to(folder.location / "recipe.original.yaml")
        list_as_kept(folder.checkpoints, self.checkpoints.kept)
        keep_inputs(prepared.recipe, folder.location, prepared.needs_its_initial_weights)
        if prepared.fetched_weights and not any(spec.is_frozen for spec in config.parameters.values()):
            keep_untrained(config, prepared.fetched_weights, prepared.weights_digest, folder.location)
        self._steered.store(folder)
        self.steps.open()
        self._write_tokenizer()
        first = self.checkpoints.iteration + 1
        self.events.add("start", f"run: {folder.location}", iteration=first, driver_pid=self._lock.holder["pid"])
        trained = sum(spec.size for spec in config.parameters.values() if spec.trains)
        self.log.line(
            f"model: {config.model_type}, {config.parameter_count:,} parameters, {config.num_hidden_layers} layers, "
            f"hidden {config.hidden_size}, vocabulary {config.vocab_size}"
            + (f"; {trained:,} of the parameters train" if trained < config.parameter_count else "")
        )
        if config.kept_tokens:
            tokens = (prepared.data.codec.tokenizer.id_to_token(each) or str(each) for each in config.kept_tokens)
            self.log.line(f"model: the rows of {', '.join(tokens)} train too (model.trainable_token_ids)")
        for note in config.notes:
            self.log.line(f"model: {note}")
        if prepared.data.length == ENDLESS and prepared.recipe.optim.schedule != "constant":
            self.log.line("the run has no train.iterations, so its learning rate does not decay")
        for line in prepared.scorer.describe(prepared.data) if prepared.scorer else ():
            self.log.line(line)
        self.checkpoints.open(self.events)
        recorded = self.iterations.inherited["iteration"] if self.iterations.inherited else 0
        if (recorded := max(recorded, branch_point(prepared.recipe))) < self.checkpoints.iteration:
            text = f"warning: {folder.metrics} lacks iterations {recorded + 1} to {first - 1}; they stay missing"
            self.events.add("records_missing", text, first=recorded + 1, last=first - 1)
        note_start(self.events, self._steered, first, self._parent)
        for line in self._steered.announcement():
            self.log.line(line)
        if self._previous and self._previous["state"] == "running":
            last = self.iterations.inherited
            cause = "the last driver was lost"
            self._tally.interrupt(cause, since=last["time"] if last else None)
            self.events.add("fault", f"fault: {cause}", kind="driver", cause=cause)
        folder.write_summary(self._summary("running"))
        self._relay = self._open_relay()
        _ = prepared.identity  # worked out now, since it reads the initial adapter
        return self

    def _write_tokenizer(self) -> None:
        for name, content in self.prepared.tokenizer_files().items():
            (self.folder.tokenizer / name).write(content)

    def _open_relay(self) -> Relay:
        folder = self.folder
        return Relay(self.prepared.recipe, folder.location, cache_home(), self.checkpoints.iteration, folder.records)

    def _note_steering(self, record: Record) -> None:
        note_iteration(self.events, record, self.prepared.recipe, self.folder)

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        patience = self.prepared.recipe.checkpoint.storage_timeout
        if error:
            patience = min(patience, _PATIENCE_AFTER_AN_ERROR)
        state = "failed"
        try:
            with contextlib.suppress(*(OSError, RunError) if error else ()):  # the first error is the one to show
                state = self._close(error, patience)
        finally:
            self._ended_as = state
            self._relay.close("failed")
            self.writer.close()
            if self.writer.is_idle:  # else its thread is stuck in one of them
                self.iterations.journal.close()
                self.events.journal.close()

    def _close(self, error: BaseException | None, patience: float) -> str:
        """Write the last records and the summary, and return the state in which the run ends."""
        if error:
            self.writer.recover()
        self.wait_for_storage(patience)  # the last commit decides the state
        state = "finished" if self.complete and self.checkpoints.iteration >= (self.length or 0) else "stopped"
        if isinstance(error, Exception):
            state = "failed"
        elif self.checkpoints.state and not self.checkpoints.state.progress.skipped_in_a_row:
            self.checkpoints.prune(last_update=self.checkpoints.iteration + 1, spared=self._spared)
        self._device_time.hold(0)
        self.waiting_since = None
        summary = self._summary(state, redact(str(error)) if state == "failed" else None)
        if isinstance(error, ClusterLost | HeadDraining):  # `packtrain resume` continues such a run
            summary["lost_its_head"] = True
        self.iterations.journal.publish(durable=True)
        self.writer.submit(lambda: self.folder.write_summary(summary))
        self._relay.close(state)
        self.publish()
        text = (
            f"{state} at iteration {self.iterations.last} (last checkpoint: {self.checkpoints.iteration or 'none'}): "
            f"{summary['tokens']:,} tokens in {summary['wall_s']:.1f} s, goodput {summary['goodput']:.1%}, "
            f"{summary['faults']} faults, {summary['repeated_iterations']} iterations repeated; "
            f"the run has used {describe_device_hours(summary)}"
        )
        if best := summary["best_checkpoint"]:
            text += f"; the best checkpoint in validation is {self.folder.location}@{best}"
        self.events.add("end", None, **summary)
        self.events.journal.publish(durable=True)
        self.wait_for_storage(patience)
        if state != "failed":
            self.log.line(text)
        return state

    def wait_for_storage(self, patience: float) -> None:
        if not self.writer.drain(patience):
            raise self.storage_error()

    def storage_error(self) -> RunError:
        cause = f" ({self.writer.last_transient})" if self.writer.last_transient else ""
        return StorageAway(
            f"run.dir {self.folder.location} has not answered for {self.writer.stalled_for:.0f} s{cause}; once it is "
            f"back, the same command continues from iteration {self.checkpoints.iteration}. "
            "checkpoint.storage_timeout sets how long a run waits"
        )

    def note_storage(self, away: bool) -> None:
        if away:
            limit = self.prepared.recipe.checkpoint.storage_timeout
            text = f"warning: run.dir {self.folder.location} does not answer; the run waits for it up to {limit:.0f} s"
            self.events.add("storage_away", text)
        else:
            self.events.add("storage_back", "run.dir answers again; the records and checkpoints catch up")

    def note_waiting(self, is_waiting: bool) -> None:
        """Note whether the run waits for nodes. The summary tells `list` and `status` at once."""
        if is_waiting != bool(self.waiting_since):
            self.waiting_since = time.time() if is_waiting else None
            self._device_time.hold(0)
            self._store_summary()

    @property
    def backlog_bytes(self) -> int:
        return self.iterations.journal.backlog_bytes + self.events.journal.backlog_bytes

    def summary(self) -> dict[str, Any]:
        return self._summary(self.state)

    def _store_summary(self) -> None:
        self._summarised_at = time.monotonic()
        summary = self._summary("running")
        self.writer.submit(lambda: self.folder.write_summary(summary))

    def _summary(self, state: str, error: str | None = None) -> dict[str, Any]:
        summary: dict[str, Any] = {"state": state, "iteration": self.iterations.last}
        summary["iterations"] = self.length
        phases = self.prepared.data.plan.phases
        if len(phases) > 1:  # for the time left
            summary["phases"] = [{"start": each.start, "positions": each.global_size * each.seq_len} for each in phases]
        if self.waiting_since:
            summary["waiting_since"] = self.waiting_since
        summary["best_checkpoint"] = self.checkpoints.best
        return summary | {"error": error, **self._tally.summary(), **self._headline.fields, "updated": time.time()}

    def publish(self) -> None:
        """Let readers of an object store catch up, and raise any error of the writer's. Call this often."""
        self._lock.check()
        if self.writer.error:
            raise self.writer.error
        for tracker, cause in self._relay.problems():
            text = f"warning: track.{tracker} is failing, and training goes on without it ({cause})"
            self.events.add("tracker_failed", text, tracker=tracker, cause=cause)
        self.checkpoints.prune(self.iterations.last_update, self._spared)
        self.iterations.journal.publish()
        self.events.journal.publish()

    def vitals(self) -> dict[str, float]:
        """Return the figures that the last record lacks, such as goodput and restarts. Any thread may call this."""
        summary = self._tally.summary() | self._headline.fields
        names = ["goodput", "faults", "repeated_iterations", "device_hours", "lost_device_hours", "validation_loss"]
        names += [] if self.waiting_since else ["seconds_left"]
        return {key: summary[key] for key in names if summary[key] is not None} | {
            "iterations": self.length or math.nan,
            "restarts": max(0, self.generations.count - 1),
            "seconds_since_iteration": self._tally.quiet_for(),
        }

    def waited_for_a_step(self, seconds: float) -> None:
        """Count time in which the ranks were ready, and the step source had no step for them."""
        self._tally.waited(seconds)

    def begin_generation(self, launch: Launch, nodes: dict[str, Any]) -> None:
        first = launch.generation.first_iteration
        run = launch.plan.run
        self.iterations.roll_back(first - 1)
        self.checkpoints.forget_shards()
        self.generations.begin(launch, nodes)
        self.note_waiting(False)
        self._device_time.hold(launch.plan.layout.world_size)
        self.straggling = ()
        before = self.exactness
        self.exactness = exactness.with_earlier_micro_sizes(exactness.conditions(launch.plan, nodes.values()), before)
        changes = exactness.changes(before, self.exactness, first, first in self.prepared.recipe.restarts)
        if launch.generation.restore and changes:
            text = f"warning: from here on the bits differ from those of an undisturbed run ({'; '.join(changes)})"
            self.events.add("bits_changed", text, iteration=first, changes=changes)
        described = {"device": run.device, "precision": run.precision, "nodes": dict(self.generations.nodes)}
        self.writer.submit(lambda: self.folder.environment.write_json(described))

    def add_record(self, record: Record, then: Callable[[], None] = lambda: None) -> None:
        """Write an iteration's record. `then` is called before any checkpoint of that iteration is committed."""
        record = with_completions_as_text(record, self.prepared.recipe, self.prepared.data.codec)
        for written in self.iterations.add(record):
            self.generations.look_for_stragglers(written)
        self.straggling = self.generations.stragglers.current
        if time.monotonic() - self._summarised_at > _SUMMARY_SECONDS and not self.writer.stalled_for > _SUMMARY_SECONDS:
            self._store_summary()
        then()
        self._commit_complete()

    def add_shard(self, saved: Saved) -> None:
        self.checkpoints.add_shard(saved)
        self._commit_complete()

    def _commit_complete(self) -> None:
        world_size = self.generations.launch.plan.layout.world_size
        while complete := self.checkpoints.take_complete(world_size, self.iterations.last):
            self.commit(complete[0], complete[1].copy)

    def commit(self, progress: Progress, shards: Callable[[], Sequence[Shard] | None]) -> None:
        def after_the_records() -> Sequence[Shard] | None:
            self.iterations.journal.store()
            return shards()

        self.checkpoints.commit(progress, after_the_records, self.about(progress.iteration))

    def about(self, iteration: int) -> About:
        """Return what a checkpoint of this iteration, from the present ranks, records about its run."""
        return self.prepared.about(self.generations.launch.plan.run.precision, iteration) | {"exact": self.exactness}
