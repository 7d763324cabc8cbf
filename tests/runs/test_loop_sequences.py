"""Seeded sequences of loops, kills, rollbacks, branches and replays on real run folders, against a plain model.

Everything but the ranks is real. In their place, the steps that they would be given are noted.
"""

import contextlib
import itertools
import random
from dataclasses import dataclass
from pathlib import Path

import pytest

from packtrain import Recipe, Run
from packtrain.cluster.connection import Connection
from packtrain.data.step_source import ReplaySource, TrainerSource
from packtrain.data.steps.reading import read_rows
from packtrain.driver.training import _prepared
from packtrain.metrics.log import Log
from packtrain.runs.folder import RunFolder
from packtrain.runs.lock import RunLock
from packtrain.runs.recorder import Recorder
from packtrain.storage.location import Location
from tests.support.sequences import commit


@dataclass
class Meant:
    path: Path
    steps: list  # each one's token, from the run's first iteration on
    checkpoints: list


@contextlib.contextmanager
def started(recipe, source):
    folder, log = RunFolder(Location.of(recipe.run.dir)), Log(quiet=True)
    asked = _prepared(folder, log, Connection(), "", source, recipe)
    with RunLock(folder.location) as lock, Recorder(asked, folder, lock, log, print, False) as recorder:
        yield recorder


class User:
    def __init__(self, seed, recipe, folder):
        self.draw, self.tokens = random.Random(seed), itertools.count(1)
        self.paths = (folder / str(number) for number in itertools.count())
        self.runs = [Meant(next(self.paths), [], [])]
        self.loop(self.runs[0], recipe.override({"run.dir": self.runs[0].path}))

    def train(self, run, recorder, last):
        """The steps after the checkpoint come from the folder. A kill may come before the last checkpoint."""
        first = recorder.checkpoints.iteration + 1
        if recorder.checkpoints.is_inherited:
            self.save(run, recorder, first - 1)
        for step in range(first, last + 1):
            if step > len(run.steps):
                run.steps.append(self.add(recorder, step))
            assert recorder.steps.rows(step).ids[1] == run.steps[step - 1]
            if step > recorder.steps.counted:
                recorder.steps.count(step, 0, lambda: None)
            if self.draw.random() < 0.4:
                self.save(run, recorder, step)

    def add(self, recorder, step):
        row = {"input_ids": [0, token := next(self.tokens)]}
        recorder.steps.add(step, read_rows([row], recorder.prepared.data.codec, recorder.prepared.objective).rows)
        return token

    def save(self, run, recorder, step):
        commit(recorder, step, [(run.steps[:step], range(step))])
        run.checkpoints.append(step)

    def loop(self, run, recipe=None):
        with started(recipe or Recipe.load(run.path), TrainerSource()) as recorder:
            assert recorder.steps.counted == len(run.steps)
            self.train(run, recorder, len(run.steps) + self.draw.randint(1, 4))
            if self.draw.random() < 0.5:  # a step that never returns
                self.add(recorder, len(run.steps) + 1)

    def roll_back(self, run):
        if run.checkpoints:
            Run(run.path).rollback(iteration := self.draw.choice(run.checkpoints))
            run.steps, run.checkpoints = run.steps[:iteration], [each for each in run.checkpoints if each <= iteration]

    def branch(self, parent):
        if parent.checkpoints:
            iteration = self.draw.choice(parent.checkpoints)
            self.runs.append(run := Meant(next(self.paths), parent.steps[:iteration], []))
            self.loop(run, Recipe.load(parent.path, {"run.dir": run.path, "run.from": f"{parent.path}@{iteration}"}))

    def replay(self, other):
        """From a checkpoint before its last step, or from the start if it is no branch."""
        earlier = [each for each in other.checkpoints if each < len(other.steps)]
        parent = f"{other.path}@{self.draw.choice(earlier)}" if earlier else None
        if parent or not Run(other.path).recipe.run.parent:
            self.runs.append(run := Meant(next(self.paths), list(other.steps), []))
            with started(
                Recipe.load(other.path, {"run.dir": run.path, "run.from": parent}), ReplaySource()
            ) as recorder:
                assert recorder.prepared.data.iterations == len(other.steps)
                self.train(run, recorder, len(run.steps))


@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(n, marks=pytest.mark.soak) for n in range(4, 60))])
def test_each_run_has_the_steps_that_its_user_meant(make_recipe, seed, tmp_path):
    recipe = make_recipe(data={"seq_len": 37}, train={}, checkpoint__keep=99, track__tensorboard=False)
    user = User(seed, recipe, tmp_path)
    for command in user.draw.choices([user.loop, user.roll_back, user.branch, user.replay], k=8):
        command(user.draw.choice(user.runs))
    for run in user.runs:
        user.loop(run)
