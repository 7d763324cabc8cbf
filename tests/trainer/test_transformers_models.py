"""Models with Transformers' own layers train as Transformers does in one process, a document at a time."""

import copy
import functools
import json
import sys

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file

from packtrain import InputError, Recipe, Run
from packtrain.data.order.samples import Samples
from packtrain.jobs.shipping import pack
from packtrain.model.trained import trained_config
from packtrain.node.messages import Notice
from packtrain.recipe.paths import shipped_folder
from packtrain.tools.eval import evaluate
from tests.support import reference
from tests.support.other_models import SMALL, THIS_YEARS
from tests.support.parity import assert_same_logits, curve, train_like
from tests.support.peft_models import every_target, peft_adapter
from tests.support.plain_dpo import dpo, scores, slic
from tests.support.prepared_data import batches


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return functools.cache(lambda name: reference.make_model(tmp_path_factory.mktemp(name), SMALL[name]))


@pytest.fixture(scope="module")
def recipe(make_recipe, folder):
    def make(name, **more):
        model = {"source": folder(name), "tokenizer": "bytes", "implementation": "transformers"}
        return make_recipe(**{"model": model, "train__iterations": 4, "checkpoint__every": 2} | more)

    return make


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (name not in ("qwen3_5_text", "gpt_oss", "deepseek_v3")))
        for name in (*THIS_YEARS, "llama4_text")
    ],
)
def test_it_trains_at_zero_3_goes_on_at_another_layout_and_exports(bare, recipe, folder, name, tmp_path):
    whole, run = bare.run(recipe(name, parallel={"data": 2, "zero": 3}))
    expected = reference.load(folder(name))
    assert curve(whole) == pytest.approx(train_like(expected, whole), rel=1e-4)
    resumed = bare.train(recipe(name, memory__recompute="full"), whole.checkpoints[2])
    assert curve(resumed) == pytest.approx(curve(whole)[4:], rel=1e-4)
    assert_same_logits(reference.load(out := run.export(tmp_path / "out")), expected)
    assert load_file(out / "model.safetensors").keys() == load_file(folder(name) / "model.safetensors").keys()


@pytest.mark.parametrize("name", ["gpt2", pytest.param("gpt_oss", marks=pytest.mark.slow)])
def test_lora_on_every_target_goes_in_and_out_of_pefts_format(bare, recipe, folder, name, tmp_path):
    adapter = peft_adapter(folder(name), tmp_path / "adapter", **every_target(trained_config(recipe(name))))
    expected = PeftModel.from_pretrained(reference.load(folder(name)), adapter, is_trainable=True)
    result, run = bare.run(recipe(name, lora={"source": adapter}, train__iterations=2))
    assert curve(result) == pytest.approx(train_like(expected, result), rel=1e-4)
    trained = run.export(tmp_path / "trained", adapter=True)
    assert_same_logits(PeftModel.from_pretrained(reference.load(folder(name)), trained), expected)


def test_dpo_through_a_recurrent_layer_matches_plain_torch(bare, recipe, folder, preferences):
    data = {"sources": preferences, "seq_len": 90}
    settings = {"objective": {"kind": "dpo", "beta": 0.3}, "data": data, "train__iterations": 2}
    result = bare.train(recipe("qwen3_5_text", parallel={"data": 2, "zero": 2}, **settings))
    model, optim = reference.load(folder("qwen3_5_text")), result.prepared.recipe.optim
    initial, adam = copy.deepcopy(model), reference.adamw(list(model.parameters()), optim)
    for record, rows in zip(result.records, batches(result), strict=True):
        loss = dpo(model, initial, rows)[0]
        loss.backward()
        expected = [loss.item(), reference.step(adam, optim, record["lr"])]
        assert [record["loss"], record["grad_norm"]] == pytest.approx(expected, rel=1e-4)


def test_an_objective_of_ones_own_gets_capped_logits(bare, recipe, folder, preferences):
    objective = {"kind": "slic:SLiC", "beta": 1.5, "options": {"margin": 0.2}, "path": shipped_folder()}
    data = {"sources": preferences, "seq_len": 90}
    result = bare.train(recipe("gemma4_text", objective=objective, data=data, train__iterations=1))
    model = reference.load(folder("gemma4_text"))
    loss = slic(*scores(model, batches(result)[0]), beta=1.5, margin=0.2).mean()
    loss.backward()
    norm = torch.nn.utils.get_total_norm([each.grad for each in model.parameters()])
    assert curve(result) == pytest.approx([loss.item(), norm.item()], rel=1e-4)


def test_new_tokens_train_with_lora_and_are_exported(bare, make_recipe, tmp_path):
    base = reference.make_model(tmp_path / "base", SMALL["gpt2"] | {"vocab_size": 257})
    (data := tmp_path / "ids.jsonl").write_text("".join(json.dumps({"text": f"{n} <x> b"}) + "\n" for n in range(99)))
    model = {"source": base, "tokenizer": "bytes", "add_tokens": ["<x>"]}
    recipe = make_recipe(model=model, lora={}, data__sources=data, parallel={"data": 2, "zero": 3})
    result, run = bare.run(recipe.override({"optim.schedule": "constant", "checkpoint.every": 7}))
    exported = reference.load(Run(f"{run.dir}@7").export(tmp_path / "out"))
    rows = Samples(result.prepared.data.plan, result.prepared.data.root).train(range(49, 56))
    total, count = reference.summed_loss(exported, rows.input_ids, rows.labels, rows.position_ids)
    assert (exported.config.vocab_size, result["loss"][7]) == (258, pytest.approx(total.item() / count, rel=1e-4))
    assert result["loss"][7] < result["loss"][0]


@pytest.mark.slow
def test_an_exact_run_from_the_seed_has_the_same_bits_on_more_replicas_through_a_phase(bare, make_recipe):
    phases = [{"start": 2, "set": {"data.seq_len": 23, "batch.global_size": 5}}]
    settings = {"model__config": SMALL["nemotron_h"], "train__iterations": 3, "train__exact": True, "phases": phases}
    one, three = (
        bare.train(
            make_recipe(parallel={"data": count, "zero": 2}, train__precision="bf16", **settings), snapshots=True
        )
        for count in (1, 3)
    )
    assert one["loss"] == three["loss"]
    torch.testing.assert_close(one.weights, three.weights, rtol=0, atol=0)


@pytest.mark.slow
def test_a_buffer_keeps_its_values_in_bf16_and_needs_no_source_afterwards(bare, make_recipe, tmp_path, corpus):
    base = reference.make_model(tmp_path / "base", SMALL["deepseek_v3"])
    name = "model.layers.1.mlp.gate.e_score_correction_bias"
    stored = load_file(base / "model.safetensors")[name].clone()
    assert not stored.equal(stored.bfloat16().float())
    model = {"source": base, "tokenizer": "bytes"}
    run = bare.run(make_recipe(model=model, train__iterations=1, train__precision="bf16"))[1]
    (base / "model.safetensors").unlink()
    out = run.export(tmp_path / "out")
    assert load_file(out / "model.safetensors")[name].equal(stored)
    scores = evaluate(run.dir, str(corpus)), evaluate(str(out), str(corpus), ["data.seq_len=37"])
    assert scores[0] == pytest.approx(scores[1], rel=1e-2)


def test_the_shipped_model_of_ones_own_travels_to_the_ranks_and_trains(bare, make_recipe, tmp_path, monkeypatch):
    source = (shipped_folder() / "squared_relu.py").read_text()
    assert len(source.splitlines()) < 60
    (tmp_path / "squared_relu.py").write_text(source)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    model = {"config": SMALL["llama"] | {"model_type": "squared_relu_llama"}, "tokenizer": "bytes"}
    with pytest.raises(InputError, match=r"Name a module that registers it in model\.code"):
        trained_config(make_recipe(model=model))
    fresh = make_recipe(model=model | {"code": "squared_relu"}, optim__lr=0, train__iterations=1).anchored()
    (job := tmp_path / "job").mkdir()
    pack(fresh, job)
    assert (job / Recipe.load(job / "recipe.yaml").model.code_path / "squared_relu.py").read_text() == source
    assert Recipe.load(job / "recipe.yaml").model.code_path.startswith(str(job))
    base = bare.run(fresh)[1].export(tmp_path / "base")
    expected = reference.load(base)
    assert (type(expected).__name__, expected.model.layers[1].mlp.act_fn.gain.item()) == ("SquaredReluForCausalLM", 1)
    recipe = make_recipe(model={"source": base, "code": "squared_relu"}, train__iterations=3, parallel__data=2)
    result = bare.train(recipe.anchored())
    assert curve(result) == pytest.approx(train_like(expected, result), rel=1e-4)


def test_code_in_a_models_folder_is_not_run(make_recipe, tmp_path):
    (tmp_path / "theirs.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    described = {"model_type": "theirs", "auto_map": {"AutoConfig": "theirs.A", "AutoModelForCausalLM": "theirs.B"}}
    (tmp_path / "config.json").write_text(json.dumps(described))
    with pytest.raises(InputError, match="never run unasked"):
        trained_config(make_recipe(model={"source": tmp_path}))
    (tmp_path / "config.json").write_text(json.dumps(described | SMALL["granite"]))
    assert trained_config(make_recipe(model={"source": tmp_path})).model_type == "granite"
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
def test_its_own_norms_and_expert_activations_are_compiled_once_for_all_layers_and_train_alike(bare, recipe, folder):
    settings = {"train__compile": True, "parallel": {"data": 2, "zero": 3}, "train__iterations": 2}
    compiled = bare.train(recipe("gpt_oss", **settings), entry="tests.support.entries:overlapping_as_on_cuda")
    assert [each for each in compiled.others if isinstance(each, Notice)] == []
    assert curve(compiled) == pytest.approx(train_like(reference.load(folder("gpt_oss")), compiled), rel=1e-4)
    counted = bare.train(recipe("gpt_oss", train__compile=True), entry="tests.support.entries:counts_its_compiles")
    # The norm, the experts' activation and the loss each have a forward and a backward kernel.
    assert [each for each in counted.others if isinstance(each, tuple | Notice)] == [("compiled in", 1)] * 6
