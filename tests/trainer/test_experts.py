"""Mixtures of experts train as Transformers does in one process, wherever their experts lie."""

import functools
import json
import random

import pytest
from peft import PeftModel
from safetensors.torch import load_file

from packtrain import InputError
from packtrain.metrics.log import Log
from packtrain.model.trained import trained_config
from packtrain.preparation.prepared_run import PreparedRun
from packtrain.tools.eval import evaluate
from tests.support import reference
from tests.support.balancing import Balanced
from tests.support.bare import steered, weights_of
from tests.support.exact_runs import EXACT, bits
from tests.support.layout_changes import through
from tests.support.parity import assert_same_logits, curve, train_like
from tests.support.peft_models import every_target, peft_model
from tests.support.tiny_models import MODELS


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return functools.cache(lambda name: reference.make_model(tmp_path_factory.mktemp(name), MODELS[name]))


@pytest.fixture(scope="module")
def recipe(make_recipe, folder):
    def make(name, **more):
        model = {"source": folder(name), "tokenizer": "bytes"}
        usual = {"model": model, "train__iterations": 4, "checkpoint__every": 2, "optim__schedule": "constant"}
        return make_recipe(**usual | more)

    return make


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    """Their samples end in padding, and only some of their tokens are trained."""
    draw, path = random.Random(0), tmp_path_factory.mktemp("chats") / "chats.jsonl"
    records = ({"prompt": "ab" * draw.randint(1, 9), "completion": str(draw.randrange(10**9))} for _ in range(61))
    path.write_text("".join(json.dumps(each) + "\n" for each in records))
    return {"sources": [path], "seq_len": 97}


def assert_same_records(result, balanced):
    for record, expected in zip(result.records, balanced.train_like(result), strict=True):
        assert {key: record[key] for key in expected} == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("name", "layouts"),
    [
        pytest.param(
            "qwen3_moe",
            [
                {"tensor": 2, "pipeline": 2, "data": 2, "expert": 2, "sequence": True},
                {"data": 3, "expert": 3, "zero": 0},
                {"data": 4, "expert": 2, "zero": 3},
            ],
            marks=pytest.mark.slow,
        ),
        ("qwen2_moe", [{"tensor": 2, "data": 2, "expert": 2, "zero": 3}, {"pipeline": 2}]),
        ("mixtral", [{"data": 4, "expert": 2, "zero": 2}, {"tensor": 2}]),
    ],
    ids=["qwen3_moe", "qwen2_moe", "mixtral"],
)
def test_a_family_matches_transformers_through_changes_of_layout_and_so_does_its_export(
    bare, recipe, folder, name, layouts, tmp_path
):
    result, run = through(bare, recipe(name), [{"parallel": each} for each in layouts])
    expected = reference.load(folder(name))
    assert result.prepared.config.implementation == "native"
    assert curve(result) == pytest.approx(train_like(expected, result), rel=1e-4)
    assert_same_logits(reference.load(out := run.export(tmp_path / "out")), expected)
    assert load_file(out / "model.safetensors").keys() == load_file(folder(name) / "model.safetensors").keys()
    assert 0 < result["all_to_all_ms"][0] <= result["communication_ms"][0]


@pytest.mark.parametrize(
    "balance", [pytest.param("sample", marks=pytest.mark.slow), "global", pytest.param("bias", marks=pytest.mark.slow)]
)
def test_balancing_matches_plain_torch_at_other_layouts_and_micro_batch_sizes(bare, recipe, folder, chats, balance):
    moe = {"balance": balance, "balance_weight": 0.03, "accept_export_without_bias": True}
    balanced = recipe("qwen3_moe", moe=moe, data=chats)
    one = {"parallel": {"tensor": 2, "pipeline": 2, "sequence": True}, "batch.micro_size": 3}
    other = {"parallel": {"data": 2, "expert": 2}, "batch.micro_size": 1, "memory.recompute": "full"}
    result, _ = through(bare, balanced, [one, other])
    assert max(result["tokens"]) < 7 * 97 and result["trained_tokens"][0] < 0.7 * result["tokens"][0]
    assert_same_records(result, Balanced(reference.load(folder("qwen3_moe")), balance, 0.03))
    assert result["grad_norm"] != pytest.approx(train_like(reference.load(folder("qwen3_moe")), result)[1::2], rel=1e-3)


@pytest.mark.parametrize(
    ("name", "balance"),
    [
        pytest.param("gpt_oss", "global", marks=pytest.mark.slow),
        ("deepseek_v3", "bias"),
        pytest.param("glm4_moe", "sample", marks=pytest.mark.slow),
        pytest.param("qwen3_5_moe_text", "sample", marks=pytest.mark.slow),
        pytest.param("nemotron_h", "bias", marks=pytest.mark.slow),
    ],
)
def test_a_model_of_transformers_has_its_experts_spread_and_balanced(bare, recipe, folder, name, balance, tmp_path):
    balanced = recipe(name, moe={"balance": balance, "balance_weight": 0.03})
    layouts = [{"parallel": {"data": 2, "expert": 2, "zero": 3}, "memory.recompute": "full"}, {"batch.micro_size": 3}]
    result, run = through(bare, balanced, layouts)
    expected = reference.load(folder(name))
    assert_same_records(result, Balanced(expected, balance, 0.03))
    assert_same_logits(reference.load(run.export(tmp_path / "out")), expected)  # with any bias


def test_a_bias_that_no_export_can_hold_must_be_accepted_and_is_kept_in_checkpoints(bare, recipe, corpus, tmp_path):
    (held_out := tmp_path / "held.jsonl").write_text("".join(corpus.read_text().splitlines(True)[:40]))
    biased = recipe("mixtral", moe={"balance": "bias", "balance_weight": 0.1}, data__validation=[held_out])
    with pytest.raises(InputError, match="mixtral has no place for a router's bias") as refusal:
        bare.run(biased)
    result, run = bare.run(biased.override([str(refusal.value).split()[-1], "train.validate_samples=7"]))
    with pytest.warns(UserWarning, match="chooses its experts without it"):
        out = run.export(tmp_path / "out")
    assert not any("bias" in name for name in load_file(out / "model.safetensors"))
    of_the_run, of_the_export = (
        evaluate(str(each), str(held_out), ["train.validate_samples=7"]) for each in (run.dir, out)
    )
    assert of_the_run["loss"] == pytest.approx(result.records[-1]["validation_loss"], rel=1e-5)
    assert of_the_export["loss"] != pytest.approx(of_the_run["loss"], rel=1e-4)


def test_lora_on_the_experts_goes_in_and_out_of_pefts_format(bare, recipe, folder, tmp_path):
    expected = peft_model(folder("qwen2_moe"), **every_target(trained_config(recipe("qwen2_moe"))))
    expected.save_pretrained(tmp_path / "adapter")
    settings = {"lora": {"source": tmp_path / "adapter"}, "parallel": {"data": 2, "expert": 2}, "train__iterations": 2}
    result, run = bare.run(recipe("qwen2_moe", **settings))
    assert curve(result) == pytest.approx(train_like(expected, result), rel=1e-4)
    adapter = run.export(tmp_path / "trained", adapter=True)
    assert_same_logits(PeftModel.from_pretrained(reference.load(folder("qwen2_moe")), adapter), expected)


@pytest.mark.slow
def test_an_exact_run_keeps_its_bits_at_another_replica_count(bare, recipe):
    exact = recipe("qwen3_moe", **EXACT, moe={"balance": "global", "balance_weight": 0.03}, data__validation=0.1)
    two = bare.train(exact.override({"parallel": {"data": 2, "expert": 2}}))
    four = bare.train(exact.override({"parallel": {"data": 4, "expert": 2, "zero": 2}}), two.checkpoints[2])
    assert bits(four) == bits(two, 2)
    assert four["balance_loss"] == two["balance_loss"][2:]


def test_a_phase_stops_the_bias_and_a_change_of_the_way_needs_to_be_accepted(bare, recipe):
    moe = {"balance": "bias", "balance_weight": 0.1}
    phases = [{"start": 3, "set": {"moe.balance_weight": 0}}]
    result = bare.train(biased := recipe("deepseek_v3", moe=moe, phases=phases, checkpoint__every=1))
    first, second, last = (weights_of(result.checkpoints[n])[result.prepared.config.routers[0].bias] for n in (1, 2, 4))
    assert (first.equal(second), second.equal(last)) == (False, True)
    changed = PreparedRun.prepare(biased.override({"moe.balance": "sample"}), Log(quiet=True))
    with pytest.raises(InputError, match=r"moe\.balance"):
        steered(changed, result.checkpoints[2])


@pytest.mark.parametrize(("before", "after"), [("none", "global"), ("bias", "none")])
def test_a_run_goes_on_with_another_way_of_balancing(bare, recipe, before, after):
    first = bare.train(
        recipe("mixtral", moe={"balance": before, "accept_export_without_bias": True}, train__iterations=2)
    )
    prepared = PreparedRun.prepare(recipe("mixtral", moe__balance=after), Log(quiet=True))
    steered(prepared, first.checkpoints[2], accepted=True)
    assert bare.train(prepared.recipe, first.checkpoints[2])["iteration"] == [3, 4]
