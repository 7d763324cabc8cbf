"""Adapters as PEFT writes them start a run with PEFT's loss, and their exports load as their configs say."""

import json

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file

from packtrain import InputError
from packtrain.model.trained import trained_config
from tests.support import reference
from tests.support.multimodal import load_multimodal, multimodal
from tests.support.other_models import WITH_EXPERTS
from tests.support.parity import assert_same_logits, curve, train_like
from tests.support.peft_models import load_adapter, peft_adapter
from tests.support.tiny_models import ODD_QWEN_MOE

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

STACKS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


@pytest.fixture(scope="module")
def with_experts(tmp_path_factory):
    return reference.make_model(tmp_path_factory.mktemp("experts"), ODD_QWEN_MOE)


@pytest.fixture
def going_on(bare, make_recipe):
    def train(base, adapter, **more):
        model = {"source": base, "tokenizer": "bytes"}
        return bare.run(make_recipe(model=model, lora={"source": adapter}, **{"train__iterations": 2} | more))

    return train


def assert_both_exports_are(run, expected, folder):
    assert_same_logits(load_adapter(run.export(folder / "out", adapter=True)), expected)
    assert_same_logits(reference.load(run.export(folder / "merged")), expected)


def test_modules_with_ranks_and_alphas_of_their_own_train_as_in_peft(going_on, odd_llama, tmp_path):
    patterns = {"rank_pattern": {"k_proj": 2, r"1\.mlp\.up_proj": 5}, "alpha_pattern": {"v_proj": 19, "down_proj": 2}}
    adapter = peft_adapter(odd_llama, tmp_path / "adapter", **patterns)
    result, run = going_on(odd_llama, adapter, parallel={"tensor": 2})
    expected = PeftModel.from_pretrained(reference.load(odd_llama), adapter, is_trainable=True)
    assert curve(result) == pytest.approx(train_like(expected, result), rel=1e-4)
    assert_both_exports_are(run, expected, tmp_path)


def test_the_rank_pattern_that_peft_makes_for_experts_trains_as_in_peft(going_on, with_experts, tmp_path):
    adapter = peft_adapter(with_experts, tmp_path / "adapter")
    assert json.loads((adapter / "adapter_config.json").read_text())["rank_pattern"]
    result, run = going_on(with_experts, adapter)
    expected = PeftModel.from_pretrained(reference.load(with_experts), adapter, is_trainable=True)
    assert curve(result) == pytest.approx(train_like(expected, result), rel=1e-4)
    assert_both_exports_are(run, expected, tmp_path)


def test_a_pair_on_the_router_is_merged_into_it(going_on, with_experts, tmp_path):
    adapter = peft_adapter(with_experts, tmp_path / "adapter", target_modules=["q_proj", "gate"])
    assert any("gate.lora_B" in name for name in load_file(adapter / "adapter_model.safetensors"))
    run = going_on(with_experts, adapter, optim__lr=0, train__iterations=1)[1]
    assert_both_exports_are(run, PeftModel.from_pretrained(reference.load(with_experts), adapter), tmp_path)


def _write_adapter(folder, tensors, **settings):
    folder.mkdir()
    tensors = {f"base_model.model.{name}": each.contiguous() for name, each in tensors.items()}
    save_file(tensors, folder / "adapter_model.safetensors")
    stated = {"peft_type": "LORA", "r": 3, "lora_alpha": 6, "init_lora_weights": True} | settings
    (folder / "adapter_config.json").write_text(json.dumps(stated))
    return folder


def test_a_pair_for_each_expert_as_under_transformers_4_is_added_to_that_expert(going_on, with_experts, tmp_path):
    torch.manual_seed(0)
    expected, pairs = reference.load(with_experts), {}
    for layer, expert in ((layer, expert) for layer in range(2) for expert in range(5)):
        stacks = expected.model.layers[layer].mlp.experts
        gate, up = stacks.gate_up_proj.data[expert].chunk(2)
        for kind, weight in {"gate_proj": gate, "up_proj": up, "down_proj": stacks.down_proj.data[expert]}.items():
            a, b = 0.1 * torch.randn(3, weight.shape[1]), 0.1 * torch.randn(weight.shape[0], 3)
            module = f"model.layers.{layer}.mlp.experts.{expert}.{kind}"
            pairs |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
            weight += 2 * b @ a
    adapter = _write_adapter(tmp_path / "adapter", pairs, target_modules=["gate_proj", "up_proj", "down_proj"])
    result, run = going_on(with_experts, adapter, optim__lr=0, train__iterations=1)
    assert_both_exports_are(run, expected, tmp_path)
    assert result["loss"] == pytest.approx(train_like(expected, result)[:1], rel=1e-5)

    del pairs["model.layers.1.mlp.experts.3.up_proj.lora_B.weight"]
    partial = _write_adapter(tmp_path / "partial", pairs, target_modules=["gate_proj", "up_proj", "down_proj"])
    with pytest.raises(InputError, match=r"none of that shape and scale for model\.layers\.1\.mlp\.experts\.3\.up"):
        trained_config(result.prepared.recipe.override({"lora.source": partial}))


@pytest.mark.parametrize("width", [23, 54], ids=["told by the shapes", "square, so told by the version"])
def test_stacks_as_peft_0_18_saved_them_have_their_inputs_and_outputs_exchanged(going_on, tmp_path, width):
    base = reference.make_model(tmp_path / "base", ODD_QWEN_MOE | {"moe_intermediate_size": width})
    expected, pairs = reference.load(base), {}
    for number, layer in enumerate(expected.model.layers):
        stack = layer.mlp.experts.down_proj.data
        a, b = 0.1 * torch.randn(5, 3, stack.shape[1]), 0.1 * torch.randn(stack.shape[2], 3, 5)
        stack += 2 * torch.einsum("ore,eri->eio", b, a)
        module = f"model.layers.{number}.mlp.experts"
        pairs |= {f"{module}.lora_A.weight": a.flatten(0, 1), f"{module}.lora_B.weight": b.flatten(1)}
    adapter = _write_adapter(tmp_path / "adapter", pairs, target_parameters=STACKS[1:], peft_version="0.18.1")
    assert_both_exports_are(going_on(base, adapter, optim__lr=0, train__iterations=1)[1], expected, tmp_path)


def test_an_export_with_deepseeks_router_and_its_bias_loads_in_peft_and_here(bare, make_recipe, going_on, tmp_path):
    base = reference.make_model(tmp_path / "base", WITH_EXPERTS["deepseek_v3"])
    lora, moe = {"rank": 2, "modules_to_save": ["gate"]}, {"balance": "bias", "balance_weight": 0.1}
    run = bare.run(make_recipe(model={"source": base, "tokenizer": "bytes"}, lora=lora, moe=moe, train__iterations=2))[
        1
    ]
    adapter, merged = run.export(tmp_path / "adapter", adapter=True), reference.load(run.export(tmp_path / "merged"))
    assert_same_logits(load_adapter(adapter), merged)
    result = going_on(base, adapter, train__iterations=1)[0]
    assert result["loss"] == pytest.approx(train_like(merged, result)[:1], rel=1e-5)


@pytest.mark.parametrize("name", ["gemma3", "qwen3_5"])
def test_pairs_on_a_vision_tower_reach_both_exports_which_load_as_their_configs_say(going_on, tmp_path, name):
    base = multimodal(tmp_path / "base", name)
    expected = get_peft_model(load_multimodal(base), LoraConfig(r=3, lora_alpha=5, target_modules="all-linear"))
    for parameter in (each for key, each in expected.named_parameters() if "lora_B" in key):
        torch.nn.init.normal_(parameter, std=0.05)
    expected.save_pretrained(tmp_path / "adapter")
    result, run = going_on(base, tmp_path / "adapter")
    assert curve(result) == pytest.approx(train_like(expected, result), rel=1e-4)
    trained = expected.merge_and_unload().state_dict()
    adapted = load_adapter(run.export(tmp_path / "out", adapter=True))
    for exported in (adapted.merge_and_unload(), load_multimodal(run.export(tmp_path / "merged"))):
        torch.testing.assert_close(exported.state_dict(), trained, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("origin", ["a config", "a changed folder"])
def test_an_adapter_whose_base_has_no_name_brings_it_along(bare, make_recipe, odd_llama, tmp_path, origin):
    changed = {"model": {"source": odd_llama, "tokenizer": "bytes", "config": {"rope_theta": 70.0}}}
    run = bare.run(make_recipe(lora={"rank": 2}, train__iterations=2, **changed if "folder" in origin else {}))[1]
    adapted = load_adapter(run.export(tmp_path / "adapter", adapter=True))
    assert_same_logits(adapted, reference.load(run.export(tmp_path / "merged")))
