import copy

import pytest
import torch
from transformers import AutoConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from packtrain_models.batch_builder import build_batch
from packtrain_models.errors import ModelError
from packtrain_models.families.presets import PRESETS
from packtrain_models.files.hf_folder import locate_tensors
from packtrain_models.layers.rope import rope_angles
from packtrain_models.registry import read_config
from tests.support.tiny_models import DENSE, ODD_LLAMA


@pytest.mark.parametrize("family", DENSE)
def test_a_config_means_the_same_as_transformers_4_and_5_write_it(family):
    four = DENSE[family]
    config = read_config(four)
    for written in (four, config.to_hf()):
        five = AutoConfig.for_model(**copy.deepcopy(written)).to_diff_dict()
        assert "rope_parameters" in five
        assert read_config(five) == config


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "gemma9"}, "gemma9"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"attention_dropout": 0.1}, "attention_dropout"),
        ({"rope_scaling": {"type": "dynamic", "factor": 4}}, "dynamic"),
        ({"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ({"no_rope_layers": [1, 0]}, "no_rope_layers"),
        ({"rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"num_local_experts": 8}, "num_local_experts"),
        ({"sliding_window": 8}, "sliding_window"),
        ({"model_type": "gemma3_text", "final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"model_type": "gemma3_text", "rope_parameters": {"sliding_attention": {"factor": 2}}}, "sliding_attention"),
        ({"model_type": "gemma3_text", "rope_parameters": {"rope_theta": 5.0}}, "a mapping for each"),
        ({"hiden_size": 8}, "did you mean hidden_size"),
        ({"num_key_value_heads": 4}, "multiple of num_key_value_heads"),
        ({"vocab_size": "many"}, "vocab_size is 'many'"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(change, named):
    with pytest.raises(ModelError, match=named):
        read_config(ODD_LLAMA | change)


def test_weights_that_do_not_fit_the_config_are_refused(odd_llama):
    with pytest.raises(ModelError, match=r"embed_tokens.weight is \(263, 54\)"):
        locate_tensors(read_config(ODD_LLAMA | {"vocab_size": 300}), odd_llama)


def test_the_benchmark_model_costs_231_mflop_a_token():
    assert round(read_config(PRESETS["benchmark"]).flops([1024], 1024) / 1024 / 1e6) == 231


@pytest.mark.parametrize(("preset", "count"), [("gpt-oss-20b", 20_914_757_184), ("qwen3.5-35b-a3b", 34_660_610_688)])
def test_a_preset_of_transformers_layers_has_the_size_of_the_published_text_model(preset, count):
    assert read_config(PRESETS[preset]).parameter_count == count


def test_keys_without_a_bearing_on_the_maths_stop_nothing():
    more = {"architectures": ["LLaMAForCausalLM"], "selective_checkpoint_enabled": True, "trained_by": "us"}
    assert read_config(ODD_LLAMA | more | {"resid_pdrop": 0.0}) == read_config(ODD_LLAMA)


@pytest.mark.parametrize(
    "more", [{}, {"beta_fast": 4, "truncate": False}, {"mscale": 2.0, "mscale_all_dim": 0.5}, {"attention_factor": 1.3}]
)
def test_yarns_options_give_transformers_angles(more):
    raw = ODD_LLAMA | {"head_dim": 64, "rope_scaling": {"rope_type": "yarn", "factor": 4.0} | more}
    positions = torch.arange(99)
    expected = LlamaRotaryEmbedding(AutoConfig.for_model(**copy.deepcopy(raw)))(torch.zeros(1), positions[None])
    (rope,) = read_config(raw).architecture.ropes
    for ours, theirs in zip(rope_angles(rope, build_batch(*[positions[None]] * 3)), expected, strict=True):
        torch.testing.assert_close(ours[:, 0], theirs[0, :, :32], atol=1e-4, rtol=0)
