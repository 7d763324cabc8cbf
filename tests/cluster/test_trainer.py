"""`Trainer` on a real cluster, through real kills."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
import time

import pytest
import torch
from safetensors.torch import load_file

import packtrain
from packtrain import InputError, Recipe, Run, RunError, Trainer
from packtrain.checkpoint.references import Reference
from packtrain.cluster.channel import Channel
from tests.support import reference
from tests.support.cluster import eventually, kill
from tests.support.command_line import command
from tests.support.rollouts import PlainLoop, assert_agrees, assert_scores, plain_scores, rollouts

pytestmark = pytest.mark.cluster


def events(run, kind):
    return [each for each in run.events() if each["event"] == kind]


def ranks(run):
    return events(run, "layout")[-1]["ranks"]


@contextlib.contextmanager
def a_rank_killed_within(trainer, monkeypatch):
    """It is stopped first, so that the next call has reached the other ranks and cannot finish."""
    pid, order, faults = ranks(trainer.run)[-1]["pid"], Channel.order, len(events(trainer.run, "fault"))

    def order_and_kill(channel, **changes):
        order(channel, **changes)
        if changes.get("calls"):
            threading.Timer(0.3, kill, (pid,)).start()

    kill(pid, signal.SIGSTOP)
    with monkeypatch.context() as patched:
        patched.setattr(Channel, "order", order_and_kill)
        yield
    assert len(events(trainer.run, "fault")) == faults + 1


@pytest.mark.slow
def test_every_step_is_applied_once_through_kills_and_resizes(cluster, connected, recipe, monkeypatch, tmp_path):
    # Without snapshots at each step, the ranks must catch up from the stored rows.
    recipe = recipe.override(
        {"parallel": {"tensor": 2, "data": [1, 2]}, "checkpoint": {"every": 2, "snapshot_budget": 0}}
    )
    plain, probe = PlainLoop(reference.load(recipe.model.source), recipe), rollouts(99, 5)
    with Trainer(recipe.override({"train.hang_timeout": 5})) as trainer:

        def step():
            rows = rollouts(trainer.iteration, 1 + trainer.iteration * 3 % 7)
            record = trainer.step(rows)
            assert_agrees(record, plain.step(rows, record["lr"]))
            return record

        run, returned = trainer.run, [step() for _ in range(3)]
        assert run.status() == {"state": "running", "iteration": 3, "iterations": None}
        with a_rank_killed_within(trainer, monkeypatch):
            returned += [step(), step()]
        with a_rank_killed_within(trainer, monkeypatch):
            assert_scores(trainer.score(probe), plain_scores(plain.model, probe))
        monkeypatch.setattr("packtrain.sdk.live_weights.BLOCK_ELEMENTS", 9973)
        weights = dict([next(streamed := trainer.weights())])
        with a_rank_killed_within(trainer, monkeypatch):
            weights |= streamed
        torch.testing.assert_close(weights, plain.model.state_dict(), rtol=1e-4, atol=1e-5)

        cluster.kill(ranks(run)[-1]["node"])
        eventually(lambda: len(ranks(run)) == 2, "smaller layout while idle")
        returned.append(step())
        cluster.add(2)
        eventually(lambda: len(ranks(run)) == 4, "larger layout while idle")
        kill(cluster.processes("ray::Aggregator")[0].pid)
        returned.append(step())
        weights = dict(trainer.weights())
    assert [each["dp"] for each in returned[-3:]] == [2, 1, 2]
    assert [each["iteration"] for each in run.metrics()] == [each["iteration"] for each in returned] == [*range(1, 8)]
    assert [each["loss"] for each in run.metrics()] == pytest.approx([each["loss"] for each in returned], rel=1e-4)
    assert [each["kind"] for each in events(run, "fault")] == ["crash"] * 3 + ["node"]
    assert (run.status()["state"], run.status()["iterations"], run.checkpoints()[-1]) == ("finished", 7, 7)
    torch.testing.assert_close(weights, load_file(run.export(tmp_path / "out") / "model.safetensors"), rtol=0, atol=0)
    assert "finished at iteration 7" in command("status", run.dir)
    with pytest.raises(RunError, match="is closed"):
        trainer.score(probe)


LOOP = """
import os, sys, threading, packtrain
from packtrain.runs.records.steps import StoredStepLog
from tests.support.rollouts import rollouts
with packtrain.Trainer(sys.argv[1]) as trainer:
    for seed in range(3):
        trainer.step(rollouts(seed, 5))
    StoredStepLog.count = lambda *_: threading.Timer(0.5, os.kill, (os.getpid(), 9)).start()
    trainer.step(rollouts(77, 2))
"""


@pytest.mark.slow
def test_a_killed_loop_goes_on_and_its_run_replays_branches_and_rolls_back(cluster, connected, recipe, tmp_path):
    settings = {"parallel.data": 2, "train.exact": True, "objective.beta": 0.1, "checkpoint": {"every": 0, "keep": 9}}
    recipe = recipe.override(settings | {"checkpoint.snapshot_budget": 1})
    (path := tmp_path / "recipe.yaml").write_text(recipe.to_yaml())
    assert subprocess.run([sys.executable, "-c", LOOP, path], check=False).returncode == -9
    run = Run(recipe.run.dir)
    assert (run.status()["state"], run.status()["iteration"], run.checkpoints()) == ("interrupted", 4, [])
    before = [each["loss"] for each in run.metrics()]
    with pytest.raises(InputError, match=r"optim\.lr"):
        Trainer(recipe.override({"optim.lr": 0.1}))
    with Trainer(recipe.override({"checkpoint.every": 2, "parallel.data": 1})) as trainer:
        assert trainer.iteration == 3  # the fourth was trained, but never returned
        assert [0 < each["iteration"] <= 3 for each in events(run, "rescued")] == [True]
        for seed in range(3, 6):
            trainer.step(rollouts(seed, 5))
    losses = [each["loss"] for each in run.metrics()]
    assert (losses[:3], losses[3] != before[3]) == (before[:3], True)

    other = packtrain.train(Recipe.load(run.dir, [f"run.dir={tmp_path / 'other'}", "parallel.data=3"]))
    assert ([each["loss"] for each in other.metrics()], other.metrics()[-1]["dp"]) == (losses, 3)
    assert Reference.of(other.dir).open().state_digest == Reference.of(run.dir).open().state_digest is not None
    assert json.loads(command("verify", f"{run.dir}@6", "--json")).items() >= {"ok": True, "tolerance": 0}.items()
    shown = json.loads(command("data", "show", other.dir, "--iteration", 4, "--json"))
    assert shown["input_ids"] == [row["input_ids"] for row in rollouts(3, 5)]
    assert "-- row 4 (" in command("data", "show", run.dir, "--iteration", 6)

    branching = {
        "run.dir": tmp_path / "branch",
        "run.from": f"{run.dir}@4",
        "data.keep_steps": 1,
        "checkpoint.every": 1,
    }
    with Trainer(recipe.override(branching)) as trainer:
        assert [trainer.iteration, trainer.step(rollouts(4, 5))["loss"]] == [4, losses[4]]
        trainer.step(rollouts(50, 2))
        trainer.step(rollouts(51, 2))
        eventually(lambda: 7 in trainer.run.checkpoints(), "checkpoint")
        trainer.run.rollback(6)
        assert [trainer.iteration, trainer.step(rollouts(52, 3))["consumed_samples"]] == [6, 30]
    assert [each.name for each in (tmp_path / "branch/rolled-back/1/steps-v1/0").iterdir()] == ["7.npz"]
    with pytest.raises(InputError, match=r"data\.keep_steps has removed it"):
        packtrain.train(Recipe.load(trainer.run.dir, [f"run.dir={tmp_path / 'again'}"]))


@pytest.mark.soak
def test_a_long_wait_a_drain_a_phase_and_a_stop(cluster, connected, recipe, corpus, tmp_path):
    phases = [{"start": 3, "set": {"data.seq_len": 61, "parallel": {"tensor": 2, "data": 1}}}]
    (held_out := tmp_path / "held-out.jsonl").write_text("\n".join(map(json.dumps, rollouts(5, 9))))
    settings = {"parallel.data": [1, 4], "train.hang_timeout": 3, "train.validate_every": 2, "train.iterations": 9}
    recipe = recipe.override(settings | {"phases": phases, "data.validation": [held_out]})
    plain = PlainLoop(reference.load(recipe.model.source), recipe)
    with Trainer(recipe) as trainer:
        run = trainer.run
        for number, longest in enumerate((37, 37, 61, 61)):
            record = trainer.step(rows := rollouts(number, 9, longest))
            assert_agrees(record, plain.step(rows, record["lr"]))
            assert ("validation_loss" in record, record["tp"]) == (number % 2 == 1, 1 + number // 2)
            if number == 0:
                time.sleep(8)
                cluster.drain(drained := ranks(run)[-1]["node"], 60)
                eventually(lambda: len(ranks(run)) == 2, "layout without the draining node")
                cluster.kill(drained)
                cluster.add(2)
        run.stop()
        assert (
            run.wait(60).items() >= {"state": "stopped", "iteration": 4, "faults": 0, "repeated_iterations": 0}.items()
        )
        with pytest.raises(RunError, match="was stopped"):
            trainer.step(rows)
    assert run.status()["loop_s"] > 8
    verified = command("verify", f"{run.dir}/recipe.yaml", "phases=[]", "parallel.data=2", "--iterations", 2)
    assert "matches one process" in verified
    branch = packtrain.train(Recipe.load(run.dir, {"run.dir": tmp_path / "branch", "run.from": f"{run.dir}@2"}))
    assert [each["loss"] for each in branch.metrics()] == pytest.approx([each["loss"] for each in run.metrics()[2:]])
    assert "4" in command("report", run.dir, "--out", tmp_path / "report.html") + (tmp_path / "report.html").read_text()


@pytest.mark.soak
def test_a_loop_runs_as_a_ray_job(cluster, recipe, tmp_path):
    (work := tmp_path / "work").mkdir()
    (work / "recipe.yaml").write_text(recipe.override({"parallel.data": 2}).to_yaml())
    (work / "loop.py").write_text(
        "import packtrain\n"
        "with packtrain.Trainer('recipe.yaml') as trainer:\n"
        "    (scores,) = trainer.score([row := {'input_ids': [1, 2, 3]}])\n"
        "    print('loss', round(trainer.step([row | {'advantages': 2, 'logprobs': scores}])['loss'], 4))\n"
    )
    submit = [
        sys.executable,
        "-m",
        "ray.scripts.scripts",
        "job",
        "submit",
        "--working-dir",
        work,
        "--",
        "python",
        "loop.py",
    ]
    variables = os.environ | cluster.environment | {"RAY_API_SERVER_ADDRESS": cluster.dashboard()}
    done = subprocess.run(submit, env=variables, capture_output=True, text=True, check=False)
    assert (done.returncode, "loss -2.0" in done.stdout) == (0, True), done.stdout + done.stderr
    assert Run(recipe.run.dir).status()["state"] == "finished"


FORKING_LOOP = """
import multiprocessing, sys
from packtrain import Trainer

with Trainer(sys.argv[1]) as trainer:
    pool = multiprocessing.get_context("fork").Pool(1)
    trainer.step([{"input_ids": [1, 2, 3], "advantages": 1.0, "logprobs": [-5.0] * 3}])
with pool, Trainer(sys.argv[1]) as trainer:
    print("continues after", trainer.iteration, "beside", pool.apply(len, ["worker"]))
"""


@pytest.mark.slow
def test_a_process_that_the_loop_forked_keeps_neither_the_cluster_nor_the_run_folder(recipe, tmp_path):
    (path := tmp_path / "recipe.yaml").write_text(recipe.override({"parallel": {"data": 1}}).to_yaml())
    embedded = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
    command_line = [sys.executable, "-c", FORKING_LOOP, path]
    done = subprocess.run(command_line, env=embedded, capture_output=True, text=True, timeout=300, check=False)
    assert (done.returncode, "continues after 1 beside 6" in done.stdout) == (0, True), done.stdout + done.stderr
