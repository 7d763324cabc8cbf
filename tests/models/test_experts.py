"""Sparse layers in one process: their configs, their files, their routing, and what is refused."""

import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from packtrain import InputError, Recipe
from packtrain.layout.ranks import check_layout
from packtrain.model.trained import trained_config
from packtrain_models.batch import PADDING
from packtrain_models.batch_builder import build_batch
from packtrain_models.errors import ModelError
from packtrain_models.families.presets import PRESETS
from packtrain_models.files.weights import RandomWeights, initial_weights, load_weights
from packtrain_models.layers.dispatch import ExpertGroup
from packtrain_models.layers.execution import Execution
from packtrain_models.layers.linear import ColumnLinear
from packtrain_models.layers.routers import RouterSums
from packtrain_models.placement import even_split
from packtrain_models.registry import build_model, read_config
from packtrain_models.routing import Router
from tests.support import reference
from tests.support.other_models import SMALL
from tests.support.tiny_models import MODELS

POSITIONS = torch.arange(37)[None]
ROWS = 7 * POSITIONS, POSITIONS, POSITIONS


def loss_of(folder):
    config = read_config(json.loads((folder / "config.json").read_text()))
    model = build_model(config, Execution())
    load_weights(model, initial_weights(config, 0, folder))
    return model(build_batch(*ROWS)).item()


@pytest.mark.parametrize(
    ("name", "more"),
    [
        (
            "qwen3_moe",
            {"decoder_sparse_step": 2, "mlp_only_layers": [], "use_sliding_window": True, "sliding_window": 5},
        ),
        ("qwen2_moe", {"qkv_bias": False, "use_sliding_window": True, "sliding_window": 5, "max_window_layers": 2}),
        ("mixtral", {"sliding_window": 5}),
    ],
)
def test_a_familys_options_and_both_forms_of_its_files_give_the_loss_of_transformers(tmp_path, name, more):
    model = reference.load(reference.make_model(tmp_path / "singles", MODELS[name] | more))
    model.save_pretrained(tmp_path / "stacked", save_original_format=False)
    assert any(key.endswith("gate_up_proj") for key in load_file(tmp_path / "stacked/model.safetensors"))
    expected = reference.summed_loss(model, *ROWS)[0].item()
    assert [loss_of(tmp_path / form) for form in ("singles", "stacked")] == pytest.approx([expected] * 2, rel=1e-6)


def test_a_missing_expert_is_named(tmp_path):
    weights = load_file(path := reference.make_model(tmp_path, MODELS["qwen3_moe"]) / "model.safetensors")
    del weights["model.layers.2.mlp.experts.4.up_proj.weight"]
    save_file(weights, path)
    with pytest.raises(ModelError, match=r"no matrix model\.layers\.2\.mlp\.experts\.4\.up_proj\.weight"):
        loss_of(tmp_path)


def test_qwen3_30b_a3b_has_its_published_sizes_and_its_flops_count_the_active_weights():
    config = read_config(PRESETS["qwen3-30b-a3b"])
    assert round(config.parameter_count / 1e9, 1) == 30.5
    assert round((config.token_flops / 6 + 2 * config.vocab_size * config.hidden_size) / 1e9, 2) == 3.35


def test_a_tie_goes_to_the_first_experts_and_the_idle_ones_get_a_gradient_of_zero():
    config = read_config(MODELS["mixtral"])
    model = build_model(config, Execution())
    load_weights(model, RandomWeights(config, 0))
    for block in model.blocks:
        block.mlp.router.data.zero_()
    model.routers.sums = sums = RouterSums(None)
    model(
        build_batch(*ROWS, multiple=8, samples=torch.where(torch.arange(ROWS[0].shape[1]) < 30, 0, PADDING))
    ).backward()
    assert [each.tolist() for each in sums.counts.values()] == [[30, 30, 0, 0, 0]] * 2
    for parameter in model.blocks[0].mlp.experts.parameters():
        assert [bool(each.any()) for each in parameter.grad] == [True, True, False, False, False]


def test_a_ranks_own_speed_is_timed_on_products_whose_size_no_routing_changes():
    timed = build_model(read_config(MODELS["qwen2_moe"]), Execution()).timed_layers()
    assert timed and all(type(module) is ColumnLinear for module in timed)


@given(st.integers(1, 40), st.integers(1, 9))
def test_each_expert_is_found_on_the_rank_that_holds_it(experts, ranks):
    ranks = min(ranks, experts)
    found = ExpertGroup(0, ranks).assignments_by_rank(Router("", 0, experts, 1), torch.arange(experts)[:, None])
    assert found.argmax(1).tolist() == [rank for rank in range(ranks) for _ in even_split(experts, ranks, rank)]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"parallel.data": 3}, "multiples of that, but data is 3; use parallel.data=4"),
        ({"parallel": {"data": 9, "expert": 9}}, "a layer has 8 experts"),
        ({"model.preset": "tiny"}, "moe.balance is global, but this model has no experts"),
        ({"model.preset": "tiny", "moe": {}}, "parallel.expert is 2 but the model has no experts"),
        ({"moe.balance": "none"}, "has balance_weight, but balance is none"),
        ({"model.config.num_experts_per_tok": 9}, "num_experts_per_tok is 9 but num_experts is 8"),
        ({"model.config.output_router_logits": True}, "moe.balance=sample or global"),
        ({"model": {"config": MODELS["mixtral"] | {"router_jitter_noise": 0.1}}}, "router_jitter_noise = 0.1"),
        ({"model": {"config": SMALL["gpt_oss"]}, "moe.balance": "bias"}, "no buffer for a bias"),
        (
            {"model": {"config": SMALL["llama4_text"]}, "moe": {}},
            "parallel.expert needs experts that Packtrain computes",
        ),
        ({"lora.targets": ["gate_proj"]}, "linear layers are q_proj, k_proj, v_proj, o_proj, gate_up_proj, down_proj"),
    ],
)
def test_what_cannot_work_is_refused_by_name(overrides, message):
    with pytest.raises(InputError, match=message):
        recipe = Recipe.load("tiny-moe", overrides)
        check_layout(recipe.parallel, trained_config(recipe))


def test_the_two_halves_of_a_fused_projection_name_it_as_a_target():
    config = trained_config(Recipe.load("tiny-moe", {"lora.targets": ["gate_proj", "up_proj"]}))
    assert {name.split(".")[-3] for name, spec in config.parameters.items() if spec.trains} == {"gate_up_proj"}
