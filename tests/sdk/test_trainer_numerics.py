"""`Trainer`'s scores, steps and weights against Transformers and plain torch, on real ranks without Ray."""

import copy
import json

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from safetensors.torch import load_file

import packtrain
from packtrain import InputError, RunError
from tests.support import reference
from tests.support.bare_trainer import BareTrainer
from tests.support.forests import forest_of_rollouts
from tests.support.plain_training import terms_of
from tests.support.rollouts import (
    PlainLoop,
    assert_agrees,
    assert_scores,
    distributions,
    plain_scores,
    rollouts,
    without_numbers,
)
from tests.support.tiny_models import MODELS

TARGETS = ["q_proj", "v_proj", "o_proj"]


@pytest.fixture
def loop_recipe(make_recipe, odd_llama):
    base = {"model": {"source": odd_llama, "tokenizer": "bytes"}, "data": {"seq_len": 37}, "train": {"device": "cpu"}}
    return lambda **more: make_recipe(**base | {"objective": "policy", "batch": {"micro_size": 1}} | more)


def check_against_plain_torch(bare, recipe, counts=(7, 1, 11), seed=0):
    model = reference.load(recipe.model.source)
    initial, temperature = copy.deepcopy(model), recipe.objective.temperature or 1
    with BareTrainer(bare, recipe) as trainer:
        if recipe.lora:
            model = get_peft_model(model, LoraConfig(r=3, lora_alpha=6, target_modules=TARGETS))
            assert not set_peft_model_state_dict(model, dict(trainer.weights(adapter=True))).unexpected_keys
        plain = PlainLoop(model, recipe, initial)
        for number, count in enumerate(counts):
            rows = (forest_of_rollouts if number == 2 else rollouts)(seed + number, count)
            rows = rows if recipe.objective.kind == "policy" else without_numbers(rows)
            record = trainer.step(rows)
            assert (record["global_batch_size"], record["tokens"]) == (count, sum(len(r["input_ids"]) for r in rows))
            assert (record["computed_tokens"] < record["tokens"]) == (number == 2)
            assert_agrees(record, plain.step(rows, record["lr"]))
            assert_scores(trainer.score(rows, initial=True), plain_scores(initial, rows, temperature))
            assert_scores(trainer.score(rows), plain_scores(model, rows, temperature))
        assert (trainer.iteration, record["consumed_samples"]) == (len(counts), sum(counts))
        weights = dict(trainer.weights())
    assert weights.keys() == load_file(f"{recipe.model.source}/model.safetensors").keys()
    served = type(initial).from_pretrained(
        None, config=initial.config, state_dict=weights, experts_implementation="eager"
    )
    assert_scores(plain_scores(served, rows), plain_scores(model, rows))


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param(
            {"parallel": {"data": 3, "zero": 3}, "objective": {"kind": "policy", "beta": 0.3, "clip": [0.1, 0.28]}},
            marks=pytest.mark.slow,
        ),
        {"parallel": {"tensor": 2, "data": 2, "sequence": True}, "lora": {"rank": 3, "targets": TARGETS}},
        {"parallel": {"pipeline": 2, "context": 2}, "objective": {"kind": "policy", "temperature": 0.7, "beta": 0.1}},
    ],
    ids=["zero3", "tensor-lora", "pipeline-context"],
)
def test_scores_steps_and_weights_are_those_of_plain_torch(bare, loop_recipe, settings):
    check_against_plain_torch(bare, loop_recipe(**settings))


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["dapo", "grpo", "dr_grpo", "gspo", "cispo"])
def test_each_loss_is_trls_on_the_same_rollouts_at_any_layout(bare, loop_recipe, tmp_path, loss):
    from benchmarks.grpo_baseline import trl_steps

    steps = [rollouts(seed, 5) for seed in range(3)]
    for row in (row for rows in steps for row in rows):  # TRL has one advantage a row, and an answer after its prompt
        first = row["loss_mask"].index(1)
        row |= {"loss_mask": [int(n >= first) for n in range(len(row["loss_mask"]))], "advantages": first % 5 - 1.7}
    objective = {"kind": "policy", "loss": loss, "beta": 0.04, "clip": [0.1, 0.13]}
    recipe = loop_recipe(objective=objective, optim={"lr": 3e-3, "weight_decay": 0})
    expected = trl_steps(recipe, steps, tmp_path)
    for settings in (
        {"parallel": {"data": 2, "zero": 3}},
        {"parallel": {"tensor": 2, "sequence": True}, "batch.micro_size": 3},
    ):
        with BareTrainer(bare, recipe.override(settings)) as trainer:
            records = [trainer.step(rows) for rows in steps]
        assert any(0 < each["clipped_share"] < 1 for each in records)
        for key, values in expected.items():
            print(loss, key, max(abs(each[key] / value - 1) for each, value in zip(records, values, strict=True)))
            assert [each[key] for each in records] == pytest.approx(values, rel=1e-4)


def test_a_steps_own_rate_and_a_loss_by_sequence_are_those_of_plain_torch(bare, loop_recipe):
    recipe = loop_recipe(objective={"kind": "policy", "loss": "gspo", "clip": 0.05}, parallel={"context": 2})
    plain = PlainLoop(reference.load(recipe.model.source), recipe)
    with BareTrainer(bare, recipe) as trainer:
        for seed, rate in enumerate((0.01, 0.0, 0.002)):
            rows = rollouts(seed, 7)
            assert_agrees(trainer.step(rows, lr=rate), plain.step(rows, rate) | {"lr": rate})


def test_preference_pairs_train_as_they_do_from_a_file(bare, loop_recipe, preferences, tmp_path):
    pairs = [json.loads(line) for line in preferences.read_text().splitlines()[:5]]
    (file := tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    recipe = loop_recipe(
        objective="dpo", data={"seq_len": 1024}, optim={"lr": 3e-3, "schedule": "constant", "warmup": 0}
    )
    whole = bare.train(recipe.override({"train.iterations": 3, "data.sources": [file], "batch.global_size": 1}))
    assert whole["pairs"] == [5] * 3
    with BareTrainer(bare, recipe.override({"parallel.data": 2})) as trainer:
        records = [trainer.step(pairs) for _ in range(3)]
    for key in ("loss", "grad_norm", "pairs"):
        assert [each[key] for each in records] == pytest.approx(whole[key], rel=1e-4)


def test_a_teacher_scores_each_steps_rows(bare, loop_recipe, odd_llama, tmp_path):
    folder = reference.make_model(tmp_path / "teacher", MODELS["qwen2"] | {"vocab_size": 263}, seed=1)
    recipe = loop_recipe(
        objective={"kind": "distill", "teacher": folder, "top_k": 7}, parallel={"pipeline": 2, "data": 2}
    )
    teacher = reference.load(folder)

    class Distilling(PlainLoop):
        def terms(self, row):
            student, taught = (distributions(each, row)[0] for each in (self.model, teacher))
            each = zip(student, torch.tensor(row["input_ids"][1:]), taught.detach(), strict=True)
            return {
                "loss": torch.stack([terms_of(a[None], b[None], recipe.objective, c[None])["loss"] for a, b, c in each])
            }

    plain = Distilling(reference.load(odd_llama), recipe)
    with pytest.warns(UserWarning, match="holds no tokenizer"), BareTrainer(bare, recipe) as trainer:
        for rows in (without_numbers(rollouts(seed, count)) for seed, count in enumerate((5, 1))):
            record = trainer.step(rows)
            assert_agrees(record, plain.step(rows, record["lr"]))


class RewardWeighted:
    fields = ("reward",)

    def __call__(self, outputs):
        losses = outputs.token_losses()
        return packtrain.Loss(losses * outputs.field("reward"), len(losses))


def test_a_files_numbers_reach_the_objective_as_a_rows_do(bare, loop_recipe, odd_llama, tmp_path):
    rows = rollouts(0, 9)
    (file := tmp_path / "rollouts.jsonl").write_text("\n".join(map(json.dumps, rows)))
    recipe = loop_recipe(data={"seq_len": 400}, train__iterations=2, parallel={"context": 2})
    result = bare.train(recipe.override({"data.sources": [file], "batch.global_size": 1}))
    plain = PlainLoop(reference.load(odd_llama), recipe)
    for record in result.records:
        assert_agrees(record, plain.step(rows, record["lr"]))

    chats = [{"prompt": f"{n}?", "completion": "ab" * n, "reward": n - 2.5} for n in range(1, 5)]
    file.write_text("\n".join(map(json.dumps, chats)))
    recipe = recipe.override({"objective": {"kind": RewardWeighted}, "parallel": {}})
    result = bare.train(recipe.override({"data.sources": [file], "batch.global_size": 1}))
    with BareTrainer(bare, recipe) as trainer:
        assert [trainer.step(chats)["loss"] for _ in range(2)] == pytest.approx(result["loss"], rel=1e-5)


def test_bad_rows_are_named_and_change_nothing_and_any_container_will_do(bare, loop_recipe, odd_llama, monkeypatch):
    recipe, rows = loop_recipe(train__iterations=2), rollouts(3, 3)
    good = {"input_ids": [1, 2, 3], "loss_mask": [0, 1, 1], "advantages": 1, "logprobs": [None, -5.0, -6.0]}
    bad = {
        "row 3 has 38 tokens but data.seq_len is 37": {"input_ids": [1] * 38, "advantages": 1, "logprobs": -1},
        "row 3: token id 263 is beyond": good | {"input_ids": [1, 263, 3]},
        "row 3: the field logprobs has 2 values for 3 token ids": good | {"logprobs": [-1, -2]},
        "row 3: the field logprobs is -inf at token 2": good | {"logprobs": [0, -1, -np.inf]},
        "row 3: the field advantages, which the objective reads, is missing": good | {"advantages": float("nan")},
        "row 3: the field advantages holds high": good | {"advantages": "high"},
        "row 3: the field logprobs is a list, which needs input_ids": {"text": "ab", "advantages": 1, "logprobs": [0]},
        "row 3: .* neither messages nor token ids": good | {"input_ids": torch.ones(1, 3).long()},
        "row 3 holds nothing": {},
    }
    plain = PlainLoop(reference.load(odd_llama), recipe)
    with BareTrainer(bare, recipe) as trainer:
        for message, row in bad.items():
            with pytest.raises(InputError, match=message):
                trainer.step([*rows, row])
        for message, given in {"no rows": [], "a list of": good, "none of": [good | {"loss_mask": [0] * 3}]}.items():
            with pytest.raises(InputError, match=message):
                trainer.step(given)
        with pytest.raises(InputError, match="no adapter"):
            trainer.weights(adapter=True)

        def padded(row):
            lists = {key: torch.tensor([0, *each, 0, 0]) for key, each in row.items() if isinstance(each, list)}
            mask = np.array([False, *[True] * len(row["input_ids"]), False, False])
            return row | lists | {"attention_mask": mask, "prompt": "p", "completion": "c", "reward": np.float32(1)}

        assert trainer.score(map(padded, rows)) == [[0, *each, 0, 0] for each in trainer.score(rows)]
        monkeypatch.setattr("packtrain.sdk.live_weights.BLOCK_ELEMENTS", 1009)
        torch.testing.assert_close(dict(trainer.weights()), plain.model.state_dict(), rtol=0, atol=0)
        assert {each.dtype for _, each in trainer.weights(precision="bf16")} == {torch.bfloat16}
        next(stale := trainer.weights())
        record = trainer.step(tuple(map(padded, rows)))
        assert_agrees(record, plain.step(rows, record["lr"]))
        with pytest.raises(RunError, match="before the next step"):
            dict(stale)
        trainer.step([good])
        with pytest.raises(InputError, match="has its 2 iterations"):
            trainer.step([good])


def test_in_16_bits_scoring_the_initial_weights_changes_no_bit_and_the_adapter_is_pefts(bare, loop_recipe, odd_llama):
    recipe = loop_recipe(train__precision="bf16", parallel={"data": 2}, lora={"rank": 3, "targets": TARGETS})
    adapters = []
    for scores in (False, True):
        with BareTrainer(bare, recipe) as trainer:
            for seed in range(2):
                trainer.step(rollouts(seed, 3))
                trainer.score(rollouts(9, 2), initial=True) if scores else None
            adapters.append(dict(trainer.weights(adapter=True, precision="fp32")))
    torch.testing.assert_close(*adapters, rtol=0, atol=0)
    model = get_peft_model(reference.load(odd_llama), LoraConfig(r=3, target_modules=TARGETS))
    assert adapters[0].keys() == get_peft_model_state_dict(model).keys()
