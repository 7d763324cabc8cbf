"""Four-bit frozen weights against bitsandbytes' values and PEFT, and LoRA as people configure it."""

import copy
import functools
import json
import os
import sys
from pathlib import Path

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit
from peft import PeftModel
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from packtrain import InputError
from packtrain.metrics.log import Log
from packtrain.model.trained import trained_config
from packtrain.preparation.prepared_run import PreparedRun
from packtrain_models.adapters import PROJECTIONS, adapted_projections
from packtrain_models.boxes import Box
from packtrain_models.files import quantizing
from packtrain_models.files.weights import initial_weights, load_weights
from packtrain_models.layers.collectives import TensorGroup
from packtrain_models.layers.execution import Execution, sharding_of
from packtrain_models.layers.weights import weight_in
from packtrain_models.nf4 import NF4
from packtrain_models.registry import build_model
from tests.support import reference
from tests.support.exact_runs import EXACT, bits
from tests.support.layout_changes import through
from tests.support.parity import assert_same_logits, curve, train_like
from tests.support.peft_models import peft_model
from tests.support.plain_dpo import dpo
from tests.support.prepared_data import batches
from tests.support.tiny_models import MODELS


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return functools.cache(lambda name: reference.make_model(tmp_path_factory.mktemp(name), MODELS[name]))


@pytest.fixture(scope="module")
def recipe(make_recipe, folder):
    def make(name, **more):
        usual = {"model": {"source": folder(name), "tokenizer": "bytes", "quantize": "nf4"}, "lora": {"rank": 3}}
        usual |= {"train__iterations": 2, "checkpoint__every": 2, "optim__schedule": "constant"}
        return make_recipe(**usual | more)

    return make


def with_bitsandbytes_values(base, config, out):
    """A folder of the model with the matrices that Packtrain quantises put through bitsandbytes and back."""
    model = reference.load(base)
    for name in (name for name, spec in config.parameters.items() if spec.quantization):
        values = model.get_parameter(name).data
        values.copy_(reference.through_four_bits(values))
    model.save_pretrained(out)
    return out


def in_transformers_four_bits(base, **settings):
    config = BitsAndBytesConfig(load_in_4bit=True, **{"bnb_4bit_quant_type": "nf4"} | settings)
    return AutoModelForCausalLM.from_pretrained(base, quantization_config=config, dtype=torch.float32, device_map="cpu")


def assert_ranks_hold(config, source, expected, ranks):
    for rank in range(ranks):
        model = build_model(config, execution := Execution(TensorGroup(rank, ranks)))
        load_weights(model, initial_weights(config, 0, source))
        held = [each for each in model.parameters() if each.dtype == torch.uint8]
        assert len(held) >= 4
        for parameter in held:
            slices = [(expected[name].flatten(0, -2), box) for name, box in sharding_of(parameter).slices]
            wanted = torch.cat([whole[box.within(Box.whole(whole.shape))] for whole, box in slices])
            assert weight_in(parameter, execution).matrix().flatten(0, -2).equal(wanted)


@pytest.mark.parametrize("name", ["llama", "aligned", "qwen3_moe", "aligned-experts"])
@pytest.mark.parametrize("ranks", [1, 3])
def test_every_rank_widens_to_bitsandbytes_values(recipe, folder, name, ranks, tmp_path, monkeypatch):
    monkeypatch.setattr(quantizing, "PIECE", 7)
    config = trained_config(recipe(name))
    expected = reference.load(with_bitsandbytes_values(folder(name), config, tmp_path)).state_dict()
    assert_ranks_hold(config, folder(name), expected, ranks)


@pytest.mark.parametrize(
    "settings",
    [
        {"bnb_4bit_use_double_quant": True, "llm_int8_skip_modules": ["lm_head", "model.layers.1.mlp"]},
        {"bnb_4bit_quant_storage": "bfloat16"},
        {"bnb_4bit_quant_type": "fp4"},
    ],
    ids=["double quantisation", "stored as bf16", "fp4"],
)
def test_a_published_checkpoint_has_the_values_that_transformers_gives_it(
    recipe, folder, settings, tmp_path, monkeypatch
):
    in_transformers_four_bits(folder("aligned"), **settings).save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32, device_map="cpu")
    states = {name: getattr(each, "quant_state", None) for name, each in loaded.named_parameters()}
    expected = {
        name: dequantize_4bit(each.data, states[name]) if states[name] else each
        for name, each in loaded.named_parameters()
    }
    monkeypatch.setattr(type(NF4), "quantize", None)
    config = PreparedRun.prepare(
        recipe("aligned", model={"source": tmp_path, "tokenizer": "bytes"}), Log(quiet=True)
    ).config
    source = initial_weights(config, 0, tmp_path)
    for name, values in expected.items():
        source.read(name, box := Box.whole(values.shape), out := torch.empty(box.shape))
        assert out.view(values.shape).equal(values), name
        is_nf4 = states[name] and states[name].quant_type == "nf4"
        assert config.parameters[name].quantization == (NF4 if is_nf4 else None)
    if config.quantization:
        assert_ranks_hold(config, tmp_path, expected, 3)


def test_it_trains_as_peft_does_through_changes_of_layout_and_exports_what_was_trained(bare, recipe, folder, tmp_path):
    base = folder("aligned")
    expected = peft_model(with_bitsandbytes_values(base, trained_config(recipe("aligned")), tmp_path / "widened"))
    expected.save_pretrained(tmp_path / "initial")
    started = recipe("aligned", lora={"source": tmp_path / "initial"}, data__cache=tmp_path / "cache")
    layouts = [{"tensor": 3}, {"pipeline": 2}, {"data": 3, "zero": 3}]
    result, run = through(bare, started, [{"parallel": each} for each in layouts])
    assert curve(result) == pytest.approx(train_like(expected, result), rel=1e-4)
    assert_same_logits(reference.load(run.export(tmp_path / "merged")), expected)
    adapter = run.export(tmp_path / "adapter", adapter=True)
    assert_same_logits(
        PeftModel.from_pretrained(in_transformers_four_bits(base), adapter, is_trainable=True).train(), expected
    )
    original = reference.load(run.export(tmp_path / "original", original_base=True))
    assert_same_logits(original, PeftModel.from_pretrained(reference.load(base), adapter))


def test_a_later_start_quantises_only_a_piece_that_is_damaged(bare, recipe, tmp_path):
    started = recipe("llama", data__cache=tmp_path, train__iterations=1)
    first = bare.train(started)
    damaged, *others = Path(tmp_path).glob("weights/nf4-v1-*/*")
    damaged.write_bytes(content := damaged.read_bytes()[:-1] + b"x")
    times = [os.stat(each).st_mtime_ns for each in others]
    assert bare.train(started.override({"parallel.tensor": 2}))["loss"] == pytest.approx(first["loss"], rel=1e-5)
    assert ([os.stat(each).st_mtime_ns for each in others], len(others)) == (times, 13)
    assert damaged.read_bytes() != content


def test_dpo_matches_peft_with_lora_on_the_output_layer(bare, recipe, folder, preferences, tmp_path):
    widened = with_bitsandbytes_values(folder("llama"), trained_config(recipe("llama")), tmp_path / "widened")
    model = peft_model(widened, target_modules=["q_proj", "lm_head"])
    model.save_pretrained(tmp_path / "adapter")
    settings = {"objective": {"kind": "dpo", "beta": 0.3}, "data": {"sources": preferences, "seq_len": 90}}
    result = bare.train(recipe("llama", lora={"source": tmp_path / "adapter"}, batch__global_size=3, **settings))
    optim, initial = result.prepared.recipe.optim, copy.deepcopy(model)
    adam = reference.adamw([each for each in model.parameters() if each.requires_grad], optim)
    for record, rows in zip(result.records, batches(result), strict=True):
        loss = dpo(model, initial, rows)[0]
        loss.backward()
        expected = [loss.item(), reference.step(adam, optim, record["lr"])]
        assert [record["loss"], record["grad_norm"]] == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
def test_an_exact_run_keeps_its_bits_at_another_replica_count(bare, recipe):
    exact = recipe("llama", **EXACT | {"train__iterations": 4}, lora__targets=["all", "lm_head", "embed_tokens"])
    one = bare.train(exact)
    assert bits(bare.train(exact.override({"parallel": {"data": 2, "zero": 2}}), one.checkpoints[2])) == bits(one, 2)


@pytest.mark.parametrize(
    ("name", "peft", "parallel"),
    [
        (
            "smollm2",
            {"target_modules": ["v_proj", "embed_tokens", "lm_head"]},
            {"tensor": 2, "pipeline": 2, "sequence": True},
        ),
        ("llama", {"modules_to_save": ["lm_head", "norm", "layers.0.mlp.up_proj"]}, {"tensor": 2}),
        pytest.param(
            "smollm2",
            {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
            {"pipeline": 2},
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "granite", {"target_modules": ["embed_tokens", "lm_head"]}, {"data": 2, "zero": 3}, marks=pytest.mark.slow
        ),
    ],
)
def test_the_vocabulary_as_a_target_and_modules_to_save_go_in_and_out_of_pefts_format(
    bare, recipe, folder, name, peft, parallel, tmp_path
):
    expected = peft_model(folder(name), **peft)
    with torch.no_grad():
        for key, each in expected.named_parameters():
            each += 0.01 * torch.randn_like(each) * ("lora_embedding_A" in key or "modules_to_save" in key)
    expected.save_pretrained(tmp_path / "initial")
    result, run = bare.run(recipe(name, model__quantize=None, lora={"source": tmp_path / "initial"}, parallel=parallel))
    assert curve(result) == pytest.approx(train_like(expected, result), rel=1e-4)
    assert_same_logits(reference.load(run.export(tmp_path / "merged")), expected)
    adapter = run.export(tmp_path / "adapter", adapter=True)
    assert_same_logits(PeftModel.from_pretrained(reference.load(folder(name)), adapter), expected)
    again = trained_config(result.prepared.recipe.override({"lora": {"source": adapter}}))
    assert again.parameters == result.prepared.config.parameters
    assert json.loads((adapter / "adapter_config.json").read_text())["r"] == 3


def test_targets_are_pefts_endings_or_patterns_and_what_trains_in_full_is_not_quantised(recipe):
    lora = {"targets": ["1.mlp.up_proj", r".*\.0\.self_attn\.[qk]_proj", "lm_head"], "modules_to_save": "k_proj"}
    config = trained_config(recipe("llama", lora=lora))
    assert adapted_projections(config) == ["model.layers.0.self_attn.q_proj", "model.layers.1.mlp.up_proj", "lm_head"]
    quantized = {name.split(".")[-2] for name, spec in config.parameters.items() if spec.quantization}
    assert quantized == set(PROJECTIONS) - {"k_proj"}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lora": None}, "model.quantize .* none of them is frozen"),
        ({"lora__targets": "q_proj("}, r"targets has q_proj\(, but .*lm_head"),
        ({"lora__modules_to_save": "lmhead"}, "modules_to_save has lmhead, .* nearest are lm_head"),
    ],
)
def test_what_cannot_be_meant_is_refused(recipe, settings, message):
    with pytest.raises(InputError, match=message):
        trained_config(recipe("llama", **settings))


def test_the_extra_is_named_where_it_is_missing(recipe, monkeypatch):
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    with pytest.raises(InputError, match="pip install 'bitsandbytes"):
        PreparedRun.prepare(recipe("llama"), Log(quiet=True))
