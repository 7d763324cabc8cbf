"""Writing the steps of the user's own loop, on the writer's thread and so in order with the records."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import replace

from packtrain.data.steps.rows import StepRows
from packtrain.data.steps.store import StepIndex, StepStore
from packtrain.errors import InputError
from packtrain.preparation.prepared_run import PreparedRun
from packtrain.recipe.length import run_lengths
from packtrain.recipe.recipe import Recipe
from packtrain.recipe.schedule import learning_rate
from packtrain.runs.folder import RunFolder
from packtrain.runs.records.writer import Writer
from packtrain.runs.steering.changes import changes_between
from packtrain.runs.steering.settings import at, differing, key_name, timeline
from packtrain.runs.stored_steps import StoredSteps, no_steps
from packtrain.storage.location import Location


class StepLog:
    """Making one checks the folder and writes nothing. `checkpoint` is the iteration that the run goes on from."""

    def __init__(self, folder: RunFolder, prepared: PreparedRun, checkpoint: int, writer: Writer) -> None:
        recipe = prepared.recipe
        self._store = StepStore(folder.location)
        self._writer = writer
        self._keep = recipe.data.keep_steps
        self._unwritten: dict[int, StepRows] = {}
        self._own = StoredSteps(folder.location)
        self.counted = max(self._own.last, checkpoint)
        self.has_ended = False  # whether the loop has said that it will ask for no more
        self.precision: str | None = None  # of the steps that are to be trained again, which `auto` must keep
        if self.counted > checkpoint:
            self._own.require_from(checkpoint + 1)
            self.precision = _precision_of(folder)
            steps = range(checkpoint + 1, self.counted + 1)
            _refuse_a_change_to(steps, folder, prepared, self._own.index, self.precision)
        self._replayed = StoredSteps(Location.of(recipe.data.replay)) if recipe.data.replay else None
        self.to_replay = min(self._replayed.last, prepared.data.length) if self._replayed else 0
        if self._replayed and self._replayed.index and self.to_replay > self.counted:
            self._replayed.require_from(self.counted + 1)
            if self._replayed.index.identity["model.tokenizer"] != prepared.identity["model.tokenizer"]:
                raise InputError(f"data.replay: {self._replayed.run} had another tokenizer; use a model with that one")
        elif not (prepared.serves_a_loop or self.counted):
            raise no_steps(recipe)
        first = self._own.index.first if self._own.index and self._own.last == self.counted else self.counted + 1
        self._index = StepIndex(first, self.counted, prepared.identity)  # as the writer's thread has stored it

    def open(self) -> None:
        self._store.write_index(self._index)

    def rows(self, step: int) -> StepRows:
        """It may wait for the storage. A step of the run that is replayed becomes this run's own."""
        if rows := self._unwritten.get(step):
            return rows
        if step <= self.counted or self._replayed is None:
            return StoredSteps(self._store.run).read(step) if step < self._index.first else self._store.read(step)
        self.add(step, rows := self._replayed.read(step))
        return rows

    def add(self, step: int, rows: StepRows) -> None:
        """Before any rank has them, so that they are stored before their record and before any checkpoint of it."""

        def write() -> None:
            self._store.write(step, rows)
            self._unwritten.pop(step, None)

        self._unwritten[step] = rows
        self._writer.submit(write)

    def count(self, step: int, checkpoint: int, then: Callable[[], None]) -> None:
        """Calls `then` once the step would outlast this process. The steps after `checkpoint` always stay."""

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
    """These count and are in no checkpoint, so they must be trained again as they were."""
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
