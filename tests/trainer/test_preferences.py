"""ORPO, IPO, KTO and reward models against TRL's trainers, and what becomes of a reward model afterwards."""

import json
import pkgutil
from pathlib import Path

import peft
import pytest
import torch
from transformers import AutoTokenizer

from packtrain import InputError
from packtrain.metrics.log import Log
from packtrain.preparation.prepared_run import PreparedRun
from packtrain.tools.eval import evaluate
from tests.support import reference

_ROLES = {"prompt": "user", "chosen": "assistant", "rejected": "assistant", "completion": "assistant"}
_OPTIM = {"lr": 1e-4, "schedule": "constant", "warmup": 0, "weight_decay": 0, "betas": [0.9, 0.999], "eps": 1e-6}


def as_turns(record):
    return {key: [{"role": _ROLES[key], "content": each}] if key in _ROLES else each for key, each in record.items()}


@pytest.fixture(scope="module")
def pairs(preferences):
    return [json.loads(line) for line in preferences.read_text().splitlines()[:7]]


@pytest.fixture
def recipe(make_recipe, odd_llama, tmp_path):
    """Return a recipe whose every iteration trains on all of the records."""

    def recipe(objective, records, **more):
        (path := tmp_path / "records.json").write_text(json.dumps(records))
        model, data = {"source": odd_llama, "tokenizer": "bytes"}, {"sources": path, "seq_len": 499}
        sections = {"model": model, "objective": objective, "data": data, "optim": _OPTIM, "train__iterations": 3}
        return make_recipe(**sections | {"batch": {"global_size": 1}} | more)

    return recipe


def trls_curve(name, models, records, tokenizer, folder, **settings):
    import datasets

    config = pkgutil.resolve_name(f"{name}Config")(
        folder, learning_rate=1e-4, lr_scheduler_type="constant", adam_epsilon=1e-6, max_steps=3, logging_steps=1,
        per_device_train_batch_size=len(records), bf16=False, use_cpu=True, save_strategy="no", report_to=[], **settings
    )  # fmt: skip
    rows = datasets.Dataset.from_list(list(map(as_turns, records)))
    trainer = pkgutil.resolve_name(f"{name}Trainer")(
        *models, args=config, train_dataset=rows, processing_class=tokenizer
    )
    trainer.train()
    return [each[key] for each in trainer.state.log_history if "loss" in each for key in ("loss", "grad_norm")]


def curve(result):
    return [record[key] for record in result.records for key in ("loss", "grad_norm")]


def tokenizer_of(run):
    return AutoTokenizer.from_pretrained(Path(run.dir, "tokenizer"), pad_token="<|endoftext|>")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("objective", "name", "settings"),
    [
        ({"kind": "dpo", "loss": "ipo"}, "trl:DPO", {"loss_type": "ipo"}),
        ({"kind": "orpo"}, "trl.experimental.orpo:ORPO", {}),
        ({"kind": "simpo", "gamma": 0.4}, "trl.experimental.cpo:CPO", {"loss_type": "simpo", "simpo_gamma": 0.4}),
    ],
    ids=["ipo", "orpo", "simpo"],
)
def test_an_objective_on_pairs_has_trls_losses(bare, recipe, pairs, odd_llama, tmp_path, objective, name, settings):
    result, run = bare.run(recipe(objective | {"beta": 0.3}, pairs, parallel={"tensor": 2}))
    models = [reference.load(odd_llama) for _ in range(1 + (objective["kind"] == "dpo"))]
    settings = settings | ({"cpo_alpha": 0.0} if objective["kind"] == "simpo" else {})
    theirs = trls_curve(name, models, pairs, tokenizer_of(run), tmp_path / "trl", beta=0.3, **settings)
    assert curve(result) == pytest.approx(theirs, rel=1e-4)


@pytest.mark.slow
def test_kto_has_trls_losses(bare, recipe, pairs, odd_llama, tmp_path):
    """Which answer meets which prompt depends on the order, so TRL gets two records: each has the other's answer."""
    records = [{"prompt": each["prompt"], "completion": each["chosen"], "label": n < 1} for n, each in enumerate(pairs)]
    records[1]["completion"] = records[0]["completion"] + "1"
    weights = {"beta": 0.3, "desirable_weight": 1.5, "undesirable_weight": 0.5}
    result, run = bare.run(recipe({"kind": "kto", **weights}, records[:2], parallel={"tensor": 2}))
    models = reference.load(odd_llama), reference.load(odd_llama)
    theirs = trls_curve("trl:KTO", models, records[:2], tokenizer_of(run), tmp_path / "trl", **weights)
    assert (curve(result), max(result["kl"]) > 0) == (pytest.approx(theirs, rel=1e-4), True)


@pytest.mark.slow
def test_a_reward_model_has_trls_losses(bare, recipe, pairs, tmp_path):
    objective = {"kind": "reward", "center": 0.05}
    initial = bare.run(recipe(objective, pairs, optim={"lr": 0}, train__iterations=1))[1].export(tmp_path / "initial")
    result = bare.train(recipe(objective, pairs, parallel={"tensor": 2}))
    models, tokenizer = [reference.load_classifier(initial)], AutoTokenizer.from_pretrained(initial)
    tokenizer.add_special_tokens({"pad_token": "<pad>"})  # the only special token ends each conversation
    theirs = trls_curve("trl:Reward", models, pairs, tokenizer, tmp_path / "trl", center_rewards_coefficient=0.05)
    assert curve(result) == pytest.approx(theirs, rel=1e-4)


def test_a_reward_model_scores_alike_as_a_run_an_export_and_an_adapter(bare, recipe, pairs, odd_llama, tmp_path):
    run = bare.run(recipe("reward", pairs, lora={"rank": 3}, optim__lr=3e-3))[1]
    whole, adapter = run.export(tmp_path / "whole"), run.export(tmp_path / "adapter", adapter=True)
    tokenizer = AutoTokenizer.from_pretrained(whole)
    turns = [each["prompt"] + each[side] for each in map(as_turns, pairs) for side in ("chosen", "rejected")]
    ids = [torch.tensor([tokenizer.apply_chat_template(each, return_dict=False)]) for each in turns]
    adapted = peft.PeftModel.from_pretrained(reference.load_classifier(odd_llama, num_labels=1), adapter)
    for model, target in ((reference.load_classifier(whole), whole), (adapted, run.dir)):
        margins = -torch.cat([model(each).logits[0] for each in ids]).view(-1, 2).diff()
        found = evaluate(str(target), str(tmp_path / "records.json"))
        expected = [(margins > 0).float().mean().item(), margins.mean().item(), 7]
        assert [found["accuracy"], found["margin"], found["pairs"]] == pytest.approx(expected, rel=1e-4)


def test_kto_reads_the_records_of_trl_and_of_llama_factory_alike(bare, recipe, pairs):
    plain = [
        {"prompt": each["prompt"], "completion": each["chosen"], "label": n % 3 > 0} for n, each in enumerate(pairs)
    ]
    spellings = (
        list(map(as_turns, plain)),
        [{"messages": each["prompt"] + each["completion"], "label": each["label"]} for each in map(as_turns, plain)],
        [{"instruction": each["prompt"], "output": each["completion"], "kto_tag": each["label"]} for each in plain],
    )
    expected = curve(bare.train(recipe("kto", plain, train__iterations=1)))
    assert [curve(bare.train(recipe("kto", each, train__iterations=1))) for each in spellings] == [expected] * 3


@pytest.mark.parametrize(("label", "message"), [({}, "add `label`"), ({"label": "so-so"}, "holds so-so")])
def test_kto_refuses_a_record_without_a_clear_label(recipe, label, message):
    with pytest.raises(InputError, match=message):
        PreparedRun.prepare(recipe("kto", [{"prompt": "a", "completion": "b", **label}]), Log(quiet=True))
