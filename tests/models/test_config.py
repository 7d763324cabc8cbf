import pytest
from transformers import AutoConfig

from packtrain_models.config import ModelConfig, ModelError
from packtrain_models.hf_folder import locate_tensors
from packtrain_models.presets import PRESETS
from tests.conftest import ODD_LLAMA
from tests.trainer.test_parity import MODELS


@pytest.mark.parametrize("family", MODELS)
def test_a_config_means_the_same_as_transformers_4_and_5_write_it(family):
    four = ODD_LLAMA | MODELS[family]
    config = ModelConfig.from_hf(four)
    for written in (four, config.to_hf()):
        five = AutoConfig.for_model(**written).to_diff_dict()
        assert "rope_parameters" in five
        assert ModelConfig.from_hf(five) == config


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "gemma2"}, "gemma2"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"attention_dropout": 0.1}, "attention_dropout"),
        ({"rope_scaling": {"type": "yarn", "factor": 4}}, "yarn"),
        ({"rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"num_local_experts": 8}, "num_local_experts"),
        ({"sliding_window": 8}, "sliding_window"),
        ({"hiden_size": 8}, "did you mean hidden_size"),
        ({"num_key_value_heads": 4}, "multiple of num_key_value_heads"),
        ({"vocab_size": "many"}, "vocab_size is 'many'"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(change, named):
    with pytest.raises(ModelError, match=named):
        ModelConfig.from_hf(ODD_LLAMA | change)


def test_weights_that_do_not_fit_the_config_are_refused(odd_llama):
    with pytest.raises(ModelError, match=r"embed_tokens.weight is \(263, 54\)"):
        locate_tensors(ModelConfig.from_hf(ODD_LLAMA | {"vocab_size": 300}), odd_llama)


def test_the_benchmark_model_costs_231_mflop_a_token():
    assert round(ModelConfig.from_hf(PRESETS["benchmark"]).flops([1024], 1024) / 1024 / 1e6) == 231
