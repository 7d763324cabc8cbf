"""Runs that meet an odd path, a divergence or a full object store, and the advice that they then give."""

import contextlib
import io
import re
import shlex

import numpy as np
import pytest
import ray

import packtrain
from packtrain import InputError, Run, RunError, Trainer
from packtrain.cluster.ray_internals import on_loopback
from tests.support import reference
from tests.support.cluster import Cluster
from tests.support.command_line import command
from tests.support.rollouts import assert_scores, plain_scores, rollouts

pytestmark = pytest.mark.cluster


def test_a_run_trains_and_exports_in_a_folder_with_any_name(connected, make_recipe, tmp_path):
    folder = tmp_path / "müller 東京\xa0🙂"
    named = make_recipe(run__dir=folder / "größe", data__cache=folder / "cache", train__iterations=2)
    run = packtrain.train(named, log=io.StringIO())
    assert (run.status()["state"], Run(folder / "größe").recipe.data.cache) == ("finished", str(folder / "cache"))
    assert reference.load(run.export(folder / "out")).config.hidden_size == 54


@pytest.mark.slow
def test_a_loop_that_diverges_before_any_checkpoint_keeps_its_good_steps(connected, recipe, tmp_path):
    recipe, probe = recipe.override({"run.dir": tmp_path / "a run"}), rollouts(99, 3)
    overflowing = [row | {"advantages": -3e38} for row in rollouts(7, 3)]
    with pytest.raises(RunError, match="Steps up to 2 are kept") as diverged, Trainer(recipe) as trainer:
        for seed in range(2):
            trainer.step(rollouts(seed, 3))
        scores = trainer.score(probe)
        for rows in (rollouts(2, 3), *[overflowing] * 25):
            trainer.step(rows)
    run = Run(recipe.run.dir)
    with pytest.raises(InputError, match="has no whole checkpoint") as refused:
        run.export(tmp_path / "out")
    (advice,) = {re.search("`packtrain (.*?)`", str(each.value))[1] for each in (diverged, refused)}
    command(*shlex.split(advice))
    assert_scores(scores, plain_scores(reference.load(run.export(tmp_path / "out")), probe))
    with Trainer(recipe.override({"optim.lr": 1e-4}), accept_changes=True) as trainer:
        record = trainer.step(rollouts(2, 3))
    assert (record["iteration"], record["lr"], record["skipped"]) == (3, 1e-4, False)
    with pytest.raises(InputError, match="steps that this Trainer has yet to be given"):
        Trainer(run.recipe.override({"data.skip": [[4, 5]]}), accept_changes=True)


@pytest.mark.slow
def test_a_full_object_store_fails_a_step_by_name(recipe, monkeypatch):
    no_room_to_spill = {"RAY_local_fs_capacity_threshold": "0.0001"}
    with (
        Cluster(object_store_memory=80 << 20, environment=no_room_to_spill) as cluster,
        contextlib.ExitStack() as stack,
    ):
        cluster.add(2)
        for name, value in cluster.environment.items():
            monkeypatch.setenv(name, value)
        with on_loopback():
            ray.init(cluster.address, log_to_driver=False)
        stack.callback(ray.shutdown)
        with pytest.raises(RunError, match="object store is full"), Trainer(recipe) as trainer:
            trainer.step(rollouts(0, 3))
            held = []
            for size in (1 << 23, 1 << 20, 1 << 17):
                with contextlib.suppress(ray.exceptions.RayError):
                    while True:
                        held.append(ray.get(ray.put(np.ones(size, np.uint8))))
            trainer.step(rollouts(1, 3) * 3000)
