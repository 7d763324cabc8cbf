"""Samplers and recipes with `rollouts` on a real cluster, through real kills."""

import json
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from peft import AutoPeftModelForCausalLM

import packtrain
from packtrain import InputError, Recipe, Run, RunError, Trainer
from packtrain.checkpoint.references import Reference
from packtrain.data.prompt_sets import prompts_of
from packtrain.data.steps.store import StepStore
from packtrain.driver.sampler_connection import SamplerConnection
from packtrain.metrics.log import Log
from packtrain.runs.folder import RunFolder
from packtrain.storage.location import Location
from packtrain.tools import data
from packtrain.tools.replay import replay
from packtrain.tools.report.page import page
from packtrain.tools.verify import verify
from tests.support import reference
from tests.support.cluster import eventually, kill
from tests.support.rollouts import PlainLoop, assert_agrees, plain_scores
from tests.support.sampling import answer_of, cut_short, largest_gap, plain_greedy, tcp_bytes

pytestmark = pytest.mark.cluster
PROMPTS = [[5], list(range(30, 47)), [7, 7, 200]]
REWARD = """
import os

def reward(record, text):
    if record["number"] == 3 and os.path.exists(record["broken"]):
        raise KeyError("no such tool")
    return record["number"] + sum(map(ord, text)) % 7
"""


@pytest.fixture
def recipe(recipe):
    """Which rollouts these tests train on depends on timing, so the reference must be accurate on any of them.

    With an eps of 1e-6, Adam amplifies rounding until its log-probabilities are 2e-6 from those in fp64, against 3e-7.
    """
    return recipe.override({"optim.eps": 1e-4})


def events(run, kind):
    return [each for each in run.events() if each["event"] == kind]


def latest(run, kind):
    return eventually(lambda: events(run, kind), f"{kind} event")[-1]


def with_advantages(groups):
    return [each | {"advantages": n - 1.0} for group in groups for n, each in enumerate(group)]


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({"parallel": {"tensor": 2}, "lora": {"rank": 3}, "sampler.shared": True}, marks=pytest.mark.slow),
        pytest.param({"parallel": {"data": 3, "zero": 3}, "lora": {"rank": 3}}, marks=pytest.mark.soak),
        pytest.param(
            {"parallel": {"tensor": 2, "pipeline": 2}}, marks=pytest.mark.soak
        ),  # no CPU is left for a sampler
        pytest.param({"parallel": {"data": 2, "zero": 3}, "sampler.replicas": 2}, marks=pytest.mark.soak),
    ],
)
def test_greedy_rollouts_are_those_of_the_export_and_the_run_replays(connected, recipe, tmp_path, settings):
    with Trainer(recipe.override(settings)) as trainer:
        for step in range(2):
            rows = with_advantages(trainer.sample(PROMPTS, 3, max_tokens=7))
            trainer.step(rows, lr=0.02 / (step + 1), metrics={"env/reward": step / 2})
        greedy = [each for (each,) in trainer.sample(PROMPTS, max_tokens=11, temperature=0)]
        print("the largest gap to `score` is", gap := largest_gap(greedy, trainer.score(greedy)))
        trainer.save()
        assert trainer.run.checkpoints() == [2]
        exported = reference.load(trainer.run.export(tmp_path / "export"))
    assert list(map(answer_of, greedy)) == [plain_greedy(exported, prompt, 11) for prompt in PROMPTS]
    assert largest_gap(greedy, plain_scores(exported, greedy)) < 1e-4 and gap < 1e-4
    run = trainer.run
    is_shared = "sampler.shared" in settings or "pipeline" in settings["parallel"]
    assert [each["shared"] for each in events(run, "sampler")] == [is_shared] * settings.get("sampler.replicas", 1)
    assert '"id": "metrics/env/reward"' in page({"run": RunFolder(Location.of(recipe.run.dir))})

    again = packtrain.train(Recipe.load(recipe.run.dir, {"run.dir": tmp_path / "again", "parallel": {}}))
    for ours, theirs in zip(again.metrics(), run.metrics(), strict=True):
        assert (ours["lr"], ours["metrics"]) == (theirs["lr"], theirs["metrics"])
        assert ours["grad_norm"] == pytest.approx(theirs["grad_norm"], rel=1e-4)


@pytest.mark.slow
def test_no_kill_loses_a_prompt_or_a_step_or_leaves_a_sampler_half_updated(cluster, connected, recipe, monkeypatch):
    recipe = recipe.override({"parallel.data": [1, 2], "sampler.engine": "transformers"})
    plain, real_call, planned = PlainLoop(reference.load(recipe.model.source), recipe), SamplerConnection.call, {}

    def call(sampler, method, *arguments):
        if not (victim := planned.pop(method, None)):
            return real_call(sampler, method, *arguments)
        pid = real_call(sampler, "ping")
        if method == "generate":  # it is stopped first, so that it has been sent the call and cannot finish it
            kill(pid, signal.SIGSTOP)
            threading.Timer(0.3, kill, (pid,)).start()
            return real_call(sampler, method, *arguments)
        (first, *others), iteration = arguments
        end = (lambda: kill(pid)) if victim == "sampler" else (lambda: cluster.kill(first.node))
        with cut_short(first.address, 90_000, end) as address:  # of some 150,000 bytes or more
            return real_call(sampler, method, [first._replace(address=address), *others], iteration)

    monkeypatch.setattr(SamplerConnection, "call", call)
    with Trainer(recipe) as trainer, ThreadPoolExecutor(3) as threads:
        for fault in ({}, {"generate": "sampler"}, {"load": "sampler"}, {"load": "a rank's node"}, {}):
            planned |= fault
            groups = [
                each for (each,) in threads.map(lambda prompt: trainer.sample([prompt], 3, max_tokens=7), PROMPTS)
            ]
            rows = with_advantages(groups)
            assert not planned and {row["iteration"] for row in rows} == {trainer.iteration}
            assert [row["input_ids"][: row["loss_mask"].index(1)] for row in rows[::3]] == PROMPTS
            assert largest_gap(rows, plain_scores(plain.model, rows)) < 1e-4
            assert_agrees(trainer.step(rows, lr=0.003), plain.step(rows, 0.003))
    assert [each["iteration"] for each in trainer.run.metrics()] == [1, 2, 3, 4, 5]
    cluster.add(2)  # in place of the lost one
    assert len(events(trainer.run, "sampler_lost")) >= 2 and events(trainer.run, "fault")


@pytest.mark.soak
def test_the_weights_do_not_pass_through_the_caller(connected, recipe):
    model = {"preset": "tiny", "config": {"hidden_size": 512, "intermediate_size": 1536, "num_attention_heads": 8}}
    with Trainer(recipe.override({"model": model, "objective": "lm"})) as trainer:
        trainer.step(trainer.sample([[1]], max_tokens=3)[0])
        before = tcp_bytes()
        trainer.sample([[1]], max_tokens=1)
        traffic = tcp_bytes() - before
    assert 0 < traffic < latest(trainer.run, "weights_sent")["bytes"] / 20


@pytest.mark.soak
def test_an_engine_that_cannot_start_fails_the_call_and_leaves_the_trainer_usable(connected, recipe):
    with Trainer(recipe.override({"sampler": {"engine": "vllm", "python": "/no/such/python"}})) as trainer:
        with pytest.raises(InputError, match=r"sampler\.python /no/such/python cannot be started"):
            trainer.sample(["a"])
        assert trainer.step([{"input_ids": [1, 2], "advantages": 1, "logprobs": -5}])["iteration"] == 1


@pytest.mark.soak
def test_samplers_leave_a_draining_node_and_give_way_to_the_ranks(cluster, connected, recipe):
    with Trainer(recipe.override({"parallel.tensor": 2, "sampler.engine": "transformers"})) as trainer:

        def sampler_after_a_step():
            trainer.step(with_advantages(trainer.sample(PROMPTS, 2, max_tokens=3)))
            return latest(trainer.run, "sampler")

        first = sampler_after_a_step()
        (spare,) = cluster.add(2)
        cluster.drain(first["node"], 600)
        eventually(lambda: sampler_after_a_step()["node"] == spare, "sampler on the new node")
        cluster.kill(first["node"], latest(trainer.run, "layout")["ranks"][0]["node"])
        eventually(lambda: sampler_after_a_step()["shared"], "sampler beside the ranks")
        cluster.add(2)
        eventually(lambda: not sampler_after_a_step()["shared"], "sampler with a device of its own")
    assert [each["iteration"] for each in trainer.run.metrics()] == list(range(1, trainer.iteration + 1))


@pytest.fixture
def grpo(recipe, tmp_path):
    (tmp_path / "sums_reward.py").write_text(REWARD)
    records = ({"prompt": f"{n}+{7**n % 1000}", "number": n, "broken": str(tmp_path / "broken")} for n in range(11))
    (source := tmp_path / "prompts.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))
    rollouts = {"reward": "sums_reward:reward", "code_path": str(tmp_path), "group": 3, "max_tokens": 5, "workers": 2}
    settings = {"data.sources": [source], "batch.global_size": 2, "train.iterations": 7, "optim.schedule": "constant"}
    return recipe.override(settings | {"rollouts": rollouts}).anchored()


def check_every_step(recipe):
    """Check a run's stored steps: their prompts, rewards and weights, and that each was applied once."""
    prepared, store = data.prepare(recipe, on_cluster=False), StepStore(Location.of(recipe.run.dir))
    plain, records = PlainLoop(reference.load(recipe.model.source), recipe), list(Run(recipe.run.dir).metrics())
    assert [each["iteration"] for each in records] == list(range(1, len(records) + 1))
    steps = []
    for record in records:
        stored = store.read(record["iteration"])
        columns = {"input_ids": stored.ids, "loss_mask": stored.is_trained.astype(int), **stored.numbers}
        documents = zip(*map(stored.by_document, columns.values()), strict=True)
        steps.append([dict(zip(columns, (each.tolist() for each in row), strict=True)) for row in documents])
    gaps = [[] for _ in records]
    for number, (record, rows) in enumerate(zip(records, steps, strict=True)):
        for later in range(number, min(number + 1 + recipe.sampler.max_staleness, len(steps))):
            gaps[later].append([largest_gap([row], plain_scores(plain.model, [row])) for row in steps[later]])
        prompts = [each for each in prompts_of(number + 1, prepared.plan, prepared.corpora) for _ in range(3)]
        assert [row["input_ids"][: row["loss_mask"].index(1)] for row in rows] == [
            each.ids.tolist() for each in prompts
        ]
        texts = [prepared.codec.tokenizer.decode(answer_of(row)) for row in rows]
        rewards = np.reshape(
            [each.record["number"] + sum(map(ord, text)) % 7 for each, text in zip(prompts, texts, strict=True)], (2, 3)
        )
        advantages = (rewards - rewards.mean(1, keepdims=True)) / (rewards.std(1, ddof=1, keepdims=True) + 1e-4)
        assert [row["advantages"][-1] for row in rows] == pytest.approx(advantages.ravel().tolist(), abs=1e-5)
        assert record["reward"] == pytest.approx(rewards.mean())
        assert record["no_signal_share"] == (rewards.std(1) == 0).mean()
        assert record["cut_off_share"] == np.mean([row["input_ids"][-1] != 256 for row in rows])
        assert_agrees(record, plain.step(rows, record["lr"]))
    # Each rollout has the log-probabilities of one whole set of weights, within the staleness.
    assert max(np.min(each, axis=0).max() for each in gaps) < 1e-4
    return records


@pytest.mark.slow
def test_a_recipe_goes_on_through_a_failing_reward_and_then_replays_and_branches(connected, grpo, tmp_path):
    (broken := tmp_path / "broken").touch()
    with pytest.raises(RunError, match=r"(?s)sums_reward:reward failed on .*prompts.jsonl, line 4, .*KeyError"):
        packtrain.train(grpo)
    assert Run(grpo.run.dir).status()["state"] == "failed"
    broken.unlink()
    run = packtrain.train(grpo.override({"checkpoint": {"every": 3, "keep": 5}}))
    records = check_every_step(grpo)
    assert len(records) == 7 and {each["staleness"] for each in records} == {0, 1}
    assert latest(run, "rollouts")["iteration"] == 7
    report = page({"run": RunFolder(Location.of(grpo.run.dir))})
    assert all(title in report for title in ("Mean reward", "Some rollouts", "were cut off", "rewards are all equal"))

    again = packtrain.train(Recipe.load(grpo.run.dir, {"run.dir": tmp_path / "again", "parallel.data": 2}))
    assert events(again, "sampler") == []
    for key in ("reward", "grad_norm"):
        assert [each[key] for each in again.metrics()] == pytest.approx([each[key] for each in records], rel=1e-4)
    changes = {"run.dir": tmp_path / "branch", "run.from": f"{grpo.run.dir}@6", "optim.lr": 0, "train.iterations": 8}
    branch = packtrain.train(Recipe.load(grpo.run.dir, changes))
    assert [(each["iteration"], each["lr"]) for each in branch.metrics()] == [(7, 0), (8, 0)]
    assert max(each["logprob_gap"] for each in branch.metrics()) < 1e-4


@pytest.mark.slow
def test_lora_that_trained_on_rollouts_exports_merged_and_as_an_adapter(connected, grpo, tmp_path):
    run = packtrain.train(grpo.override({"lora.rank": 3, "train.iterations": 2, "optim.warmup": 0}))
    merged = reference.load(run.export(tmp_path / "merged"))
    adapted = AutoPeftModelForCausalLM.from_pretrained(run.export(tmp_path / "adapter", adapter=True))
    models = merged, adapted, reference.load(grpo.model.source)
    ours, pefts, initial = (model(torch.tensor(PROMPTS[1:2])).logits for model in models)
    assert (ours - pefts).abs().max() < 1e-5 < 1e-3 < (ours - initial).abs().max()


@pytest.mark.slow
def test_a_recipe_applies_every_step_once_through_the_loss_of_nodes_and_of_its_driver(cluster, start, grpo):
    recipe = grpo.override({"train.iterations": 100_000, "optim.lr": 1e-4, "optim.warmup": 0, "parallel.tensor": 2})
    cluster.add(2)
    driver = start(recipe, cluster)
    driver.advance(2)
    cluster.kill(driver.ranks()[0]["node"])
    driver.event("fault")
    driver.advance(2)
    kill(driver.events("sampler")[-1]["pid"])
    driver.printed("was lost")
    driver.advance(3)
    driver.process.kill()
    driver = start(recipe, cluster)
    driver.event("sampler", since=driver.started)
    driver.advance(2)
    driver.stop()
    check_every_step(recipe)


@pytest.mark.soak
def test_verify_a_skip_a_phase_and_a_rollback_work_with_rollouts(connected, grpo, tmp_path):
    verified = verify(grpo.override({"parallel.tensor": 2}), Log(quiet=True), iterations=2, shrink=True)
    assert verified["differences"] == [] and verified["largest"]["gradient"] > 0
    (tmp_path / "broken").touch()
    phases = [{"start": 4, "set": {"batch.global_size": 3, "parallel.data": 2}}]
    settings = {"rollouts.failed_reward": -1, "data.skip": [[2]], "phases": phases, "checkpoint.every": 1}
    run = packtrain.train(grpo.override(settings | {"sampler.max_staleness": 2, "checkpoint.keep": 9}))
    assert [(each["global_batch_size"], each["dp"]) for each in run.metrics() if not each["skipped"]] == [
        (6, 1)
    ] * 2 + [(9, 2)] * 4
    assert max(each.get("staleness", 0) for each in run.metrics()) <= 2
    assert "KeyError" in latest(run, "reward_failed")["cause"]
    assert replay(Reference(Location.of(grpo.run.dir), 7), [], Log(quiet=True))["ok"]
    run.rollback(5)
    assert [each["iteration"] for each in packtrain.train(Recipe.load(grpo.run.dir)).metrics()] == list(range(1, 8))
