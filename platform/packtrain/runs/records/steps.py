"""What a run's folder keeps of its steps. All writes are on the writer's thread, and so in order with the records."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import replace
from typing import Protocol

from packtrain.data.steps.rows import StepRows
from packtrain.data.steps.store import StepIndex, StepStore
from packtrain.errors import InputError
from packtrain.preparation.prepared_run import PreparedRun
from packtrain.recipe.length import run_lengths
from packtrain.recipe.recipe import Recipe
from packtrain.recipe.running import ENDLESS
from packtrain.recipe.schedule import learning_rate
from packtrain.runs.commits.branching import branch_point
from packtrain.runs.folder import RunFolder
from packtrain.runs.records.writer import Writer
from packtrain.runs.steering.changes import changes_between
from packtrain.runs.steering.settings import at, differing, key_name, timeline
from packtrain.runs.stored_steps import StoredSteps, no_steps
from packtrain.storage.location import Location

_LENGTHEN = "raise train.iterations to go on"


class StepLog(Protocol):
    """The run folder's end of the step source. Creating one checks the folder and writes nothing."""

    last_step: int  # the last iteration that there is a step for
    precision: str | None  # of the steps that are to be trained again, which `train.precision: auto` must keep

    def open(self) -> None:
        """Write whatever must be in the folder before the first step."""

    def is_complete(self, checkpoint: int, iterations: int) -> bool:
        """Return whether the checkpoint of this iteration ends a run of that many iterations."""

    def advice_to_train_further(self, checkpoint: int) -> str:
        """Return advice on how to train further, for a run that is complete at this iteration."""

    def check_branch(self, checkpoint: int) -> None:
        """Refuse a branch from this iteration if the source has no later step for it."""

    def step_to_return_to(self, last_good: int) -> int | None:
        """Return the step that a run must be rolled back to after it has diverged, or None if it need not be."""


def open_step_log(folder: RunFolder, prepared: PreparedRun, checkpoint: int, writer: Writer) -> StepLog:
    """Return the log for the run's step source. `checkpoint` is the iteration that the run goes on from."""
    return CorpusStepLog() if prepared.source.is_known_ahead else StoredStepLog(folder, prepared, checkpoint, writer)


class CorpusStepLog:
    """The corpus's log keeps nothing, since every step follows from the recipe."""

    last_step = ENDLESS
    precision: str | None = None

    def open(self) -> None:
        pass

    def is_complete(self, checkpoint: int, iterations: int) -> bool:
        return checkpoint >= iterations

    def advice_to_train_further(self, checkpoint: int) -> str:
        return _LENGTHEN

    def check_branch(self, checkpoint: int) -> None:
        pass

    def step_to_return_to(self, last_good: int) -> None:
        return None


class StoredStepLog:
    """This log keeps the rows of each step, and an index that says which steps count."""

    def __init__(self, folder: RunFolder, prepared: PreparedRun, checkpoint: int, writer: Writer) -> None:
        self._recipe = recipe = prepared.recipe
        self._is_open_ended = prepared.source.is_open_ended
        self._makes_new_steps = prepared.source.makes_new_steps
        self._length = prepared.data.length
        self._store = StepStore(folder.location)
        self._writer = writer
        self._keep = recipe.data.keep_steps
        self._unwritten: dict[int, StepRows] = {}
        self._stored = StoredSteps(folder.location)
        self.counted = max(self._stored.last, checkpoint)
        self.has_ended = False  # whether an open-ended source has said that no further step will come
        self.precision: str | None = None
        if self.counted > checkpoint:
            self._stored.require_from(checkpoint + 1)
            self.precision = _precision_of(folder)
            steps = range(checkpoint + 1, self.counted + 1)
            _refuse_a_change_to(steps, folder, prepared, self._stored.index, self.precision)
        self._replayed = StoredSteps(Location.of(recipe.data.replay)) if recipe.data.replay else None
        self.to_replay = min(self._replayed.last, prepared.data.length) if self._replayed else 0
        if self._replayed and self._replayed.index and self.to_replay > self.counted:
            self._replayed.require_from(self.counted + 1)
            if self._replayed.index.identity["model.tokenizer"] != prepared.identity["model.tokenizer"]:
                raise InputError(f"data.replay: {self._replayed.run} had another tokenizer; use a model with that one")
        elif not (self._makes_new_steps or self.counted):
            raise no_steps(recipe)
        index = self._stored.index
        first = index.first if index and index.last == self.counted else self.counted + 1
        self._index = StepIndex(first, self.counted, prepared.identity)  # as the writer's thread has stored it
        self.last_step = ENDLESS if self._makes_new_steps else max(self.counted, self.to_replay)

    def open(self) -> None:
        self._store.write_index(self._index)

    def is_complete(self, checkpoint: int, iterations: int) -> bool:
        return self.has_ended and checkpoint >= self.counted if self._is_open_ended else checkpoint >= iterations

    def advice_to_train_further(self, checkpoint: int) -> str:
        return _LENGTHEN if checkpoint >= self._length else "a packtrain.Trainer can go on with it"

    def check_branch(self, checkpoint: int) -> None:
        if self.last_step <= checkpoint < self._length:
            raise InputError(
                f"run.from is at iteration {checkpoint}, and no later step is stored; name an earlier checkpoint, or "
                "give the branch its rows with a packtrain.Trainer"
            )

    def step_to_return_to(self, last_good: int) -> int | None:
        """Return the last step to keep after a divergence, or None for a replay.

        A run's own later steps would only diverge again. A replay's belong to another run, and stay.
        """
        is_replayed = last_good < self.to_replay if self._makes_new_steps else self._recipe.data.replay
        return None if is_replayed else min(max(last_good, branch_point(self._recipe)), self.counted)

    def rows(self, step: int) -> StepRows:
        """Return a step's rows, perhaps after waiting for the storage. A replayed step is copied into this run."""
        if rows := self._unwritten.get(step):
            return rows
        if step <= self.counted or self._replayed is None:
            return StoredSteps(self._store.run).read(step) if step < self._index.first else self._store.read(step)
        self.add(step, rows := self._replayed.read(step))
        return rows

    def add(self, step: int, rows: StepRows) -> None:
        """Store a step's rows. Call it before any rank has them, so that they precede its record and checkpoint."""

        def write() -> None:
            self._store.write(step, rows)
            self._unwritten.pop(step, None)

        self._unwritten[step] = rows
        self._writer.submit(write)

    def count(self, step: int, checkpoint: int, then: Callable[[], None]) -> None:
        """Count the step, and call `then` once that is stored. The steps after `checkpoint` always stay."""

        def write() -> None:
            before = self._index
            first = before.first if self._keep is None else max(before.first, min(step - self._keep, checkpoint) + 1)
            self._store.write_index(index := replace(before, first=first, last=step))
            self._store.remove(range(before.first, first))
            self._index = index
            then()

        self.counted = step
        self._writer.submit(write)


def _refuse_a_change_to(
    steps: range, folder: RunFolder, prepared: PreparedRun, index: StepIndex | None, precision: str | None
) -> None:
    """Refuse a change to steps that count and are in no checkpoint, since they must be trained as before."""
    changed = [change.key for change in changes_between(index.identity, prepared.identity)] if index else []
    if stored := folder.stored_recipe():
        before = timeline(stored)
        now = timeline(prepared.recipe)
        for step in {steps[0], steps[-1], *(start for start in (*before, *now) if start in steps)}:
            changed += map(key_name, differing(at(before, step), at(now, step)))
            changed += ["the learning rate"] * (_rate(stored, step) != _rate(prepared.recipe, step))
        changed += ["data.skip"] * any(stored.data.skips(step) != prepared.recipe.data.skips(step) for step in steps)
    if precision and prepared.recipe.train.precision not in ("auto", precision):
        changed.append(f"train.precision, which was {precision}")
    if prepared.data.length < steps[-1]:
        changed.append("train.iterations")
    if changed:
        raise InputError(
            f"{folder.location} trained its steps {steps[0]} to {steps[-1]} with another recipe "
            f"({', '.join(sorted(set(changed)))}), and has no checkpoint of them yet. Undo the change, first have "
            f"`packtrain train {folder.location}` write one, or go back with `packtrain rollback`"
        )


def _precision_of(folder: RunFolder) -> str | None:
    """Return the precision of the run's latest ranks, as environment.json has it."""
    with contextlib.suppress(ValueError, TypeError, KeyError):
        return folder.environment.read_json()["precision"]
    return None


def _rate(recipe: Recipe, iteration: int) -> float:
    lengths = run_lengths(recipe.by_phase(), lambda _: 0)
    return learning_rate(recipe.at(iteration).optim, iteration, at(lengths, iteration))
