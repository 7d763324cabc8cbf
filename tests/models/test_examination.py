"""What is found out about a Transformers model before workers start: its way, its start from the seed, its refusals."""

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

from benchmarks import model_types
from packtrain import InputError
from packtrain.layout.ranks import check_layout
from packtrain.model.trained import trained_config
from packtrain_models.architecture import LogitRule
from packtrain_models.batch_builder import build_batch
from packtrain_models.boxes import Box
from packtrain_models.devices.cpu import part_attention
from packtrain_models.files.weights import initial_weights, load_weights
from packtrain_models.from_transformers.architecture import AttentionCall, ForwardStrategy
from packtrain_models.layers.execution import Execution
from packtrain_models.registry import build_model
from tests.support import reference
from tests.support.other_models import SMALL


@pytest.fixture
def config_of(make_recipe):
    def make(name, changes=(), **more):
        recipe = make_recipe(model={"config": SMALL[name] | dict(changes), "implementation": "transformers"}, **more)
        config = trained_config(recipe, (263,) if recipe.model.add_tokens else ())
        check_layout(recipe.parallel, config)
        return config

    return make


_HEADS_OF_16 = {AttentionCall(16, None, False)}


@pytest.mark.parametrize(
    ("name", "strategy"),
    [
        ("gpt_oss", ForwardStrategy(attention={AttentionCall(16, None, True)}, scores="logits")),
        ("granite", ForwardStrategy(attention=_HEADS_OF_16, logits=LogitRule(4.0))),
        (
            "gemma4_text",
            ForwardStrategy(
                attention={AttentionCall(size, None, False) for size in (6, 8)}, logits=LogitRule(1.0, 3.0)
            ),
        ),
        ("qwen3_5_text", ForwardStrategy(attention=_HEADS_OF_16, recurrent=("Qwen3_5GatedDeltaNet",))),
        ("nemotron_h", ForwardStrategy(attention=_HEADS_OF_16, recurrent=("NemotronHMamba2Mixer",), scores="logits")),
        ("bloom", ForwardStrategy(is_packed=False)),
        ("llama4_text", ForwardStrategy(is_packed=False)),
    ],
)
def test_the_fastest_way_that_is_right_is_taken_and_a_slower_one_is_said(config_of, name, strategy):
    model = config_of(name).architecture
    assert (model.strategy, bool(model.notes)) == (strategy, not strategy.is_packed)


@pytest.mark.parametrize(
    ("name", "changes", "more", "named"),
    [
        ("llama", {}, {"parallel__tensor": 2}, "tensor parallelism needs a native family.*parallel.zero=3"),
        ("llama", {}, {"parallel__pipeline": 2}, "pipeline parallelism needs a native family"),
        ("gpt2", {"attn_pdrop": 0.1}, {}, "model.config.attn_pdrop=0.0"),
        ("gpt2", {}, {"data__seq_len": 129}, "has 128 positions"),
        ("gpt2", {}, {"lora": {"targets": ["q_proj"]}}, "linear layers are c_attn, c_proj, c_fc"),
        ("gpt_oss", {"output_router_logits": True}, {}, "balancing loss"),
        ("gemma4_text", {}, {"model__add_tokens": ["<x>"]}, "embed_tokens_per_layer"),
        ("granite", {"logit_scaling": 2}, {}, "did you mean logits_scaling"),
        ("granite", {"architectures": ["GraniteForSequenceClassification"]}, {}, "SequenceClassification"),
        ("llama", {"model_type": "t5"}, {}, "no causal language model"),
        ("llama", {"quantization_config": {"quant_method": "gptq"}}, {}, "gptq"),
    ],
)
def test_what_does_not_work_is_refused_by_name(config_of, name, changes, more, named):
    with pytest.raises(InputError, match=named):
        config_of(name, changes, **more)


def _registered(name, change, logits=lambda x: x):
    """A Llama whose first layer's MLP, or whose logits, have been changed."""

    class Model(LlamaForCausalLM):
        config_class = type("Config", (LlamaConfig,), {"model_type": name})

        def __init__(self, config):
            super().__init__(config)
            self.model.layers[0].mlp.act_fn = change(config)

        def forward(self, **inputs):
            out = super().forward(**inputs)
            out.logits = logits(out.logits)
            return out

    AutoConfig.register(name, Model.config_class)
    AutoModelForCausalLM.register(Model.config_class, Model)
    return {"model_type": name}


class _Counting(nn.SiLU):
    def __init__(self, _):
        super().__init__()
        self.register_buffer("calls", torch.zeros(1))

    def forward(self, x):
        self.calls += self.training
        return super().forward(x)


class _SeesTheFuture(nn.SiLU):
    def forward(self, x):
        return x + x.mean(1, keepdim=True)


class _WithAnIdleTensor(nn.SiLU):
    def __init__(self, _):
        super().__init__()
        self.idle = nn.Parameter(torch.full((2, 3), 0.5))


@pytest.mark.parametrize(
    ("name", "change", "logits", "named"),
    [
        ("drops", lambda _: nn.Dropout(0.5), lambda x: x, "its forward pass is random"),
        ("counts", _Counting, lambda x: x, "changes model.layers.0.mlp.act_fn.calls"),
        ("peeks", lambda _: _SeesTheFuture(), lambda x: x, "not causal"),
        ("bends", lambda _: nn.SiLU(), torch.asinh, "in another way than by a scale or a cap"),
    ],
)
def test_a_model_that_could_not_keep_the_promise_is_refused(config_of, name, change, logits, named):
    with pytest.raises(InputError, match=named):
        config_of("llama", _registered(name, change, logits))


def test_a_tensor_that_takes_no_gradient_is_frozen_and_starts_as_its_constructor_says(config_of):
    config = config_of("llama", _registered("idles", _WithAnIdleTensor))
    name = "model.layers.0.mlp.act_fn.idle"
    initial_weights(config, 0, None).read(name, Box(1, 2, 0, 3), row := torch.empty(1, 3))
    assert (config.parameters[name].is_frozen, row.tolist()) == (True, [[0.5] * 3])
    assert name in config.architecture.notes[0]


@pytest.mark.parametrize("name", ["gpt2", "nemotron_h", "gemma4_text"])
def test_the_start_from_the_seed_is_distributed_as_in_transformers(config_of, name):
    config = config_of(name)
    source, other_seed = (initial_weights(config, seed, None) for seed in (0, 1))
    torch.manual_seed(0)
    theirs = AutoModelForCausalLM.from_config(AutoConfig.for_model(**SMALL[name])).state_dict()
    for key, spec in config.parameters.items():
        whole = Box.whole(spec.shape)
        source.read(key, whole, ours := torch.empty(whole.shape))
        other_seed.read(key, whole, other := torch.empty(whole.shape))
        if ours.equal(other):
            assert ours.view(spec.shape).equal(theirs[key]), key
        elif spec.size > 500:
            assert ours.std().item() == pytest.approx(theirs[key].std().item(), rel=0.1), key


@pytest.mark.parametrize("name", ["gpt_oss", "phi"])
def test_bands_of_attention_and_long_rope_keep_to_each_document(config_of, tmp_path, monkeypatch, name):
    monkeypatch.setattr(part_attention, "_BAND", 7)
    factors = {"short_factor": [1.0] * 4, "long_factor": [3.0] * 4, "original_max_position_embeddings": 20}
    changes = {"rope_parameters": {"rope_type": "longrope", "rope_theta": 9.0, **factors}} if name == "phi" else {}
    config = config_of(name, changes)
    shard = build_model(config, Execution())
    base = reference.make_model(tmp_path, SMALL[name] | changes | {"initializer_range": 0.2})
    load_weights(shard, initial_weights(config, 0, base))
    positions = torch.cat([torch.arange(length) for length in (31, 13, 13, 1)])[None]
    rows = 5 * positions + 3, positions, positions
    expected, _ = reference.summed_loss(reference.load(base), *rows)
    assert shard(build_batch(*rows)).item() == pytest.approx(expected.item(), rel=1e-6)


def test_only_the_chosen_experts_count_in_the_flops(config_of):
    five, ten = (config_of("gpt_oss", {"num_local_experts": count}) for count in (5, 10))
    routers = 2 * 5 * 64
    assert ten.token_flops - five.token_flops == 6 * routers


def test_the_benchmark_of_model_types_tells_right_from_wrong(monkeypatch):
    assert model_types.outcome("cohere")[0] == "packed"
    monkeypatch.setattr("packtrain_models.from_transformers.examination.examined", lambda config, _: config)
    assert model_types.outcome("cohere")[0] == "WRONG"


@pytest.mark.parametrize("name", SMALL)
def test_bf16_tracks_fp32_and_the_blocks_stay_in_it(config_of, name):
    config = config_of(name)
    positions = torch.cat([torch.arange(length) for length in (31, 13)])[None]
    losses, types = [], set()
    for dtype in (torch.float32, torch.bfloat16):
        shard = build_model(config, Execution(dtype=dtype))
        load_weights(shard, initial_weights(config, 0, None))
        for block in shard.blocks_used_whole():
            block.register_forward_hook(lambda _, __, out: types.add(tree_leaves(out)[0].dtype))
        types.clear()
        losses.append(shard(build_batch(5 * positions + 3, positions, positions)))
        losses[-1].backward()
    assert (losses[1].item(), types) == (pytest.approx(losses[0].item(), rel=5e-3), {torch.bfloat16})
