"""Small configs of the model types that run with Transformers' own layers."""

import json

from packtrain_models.errors import ModelError
from packtrain_models.from_transformers.examination import sources_of_randomness
from packtrain_models.from_transformers.shrinking import shrunk_config
from packtrain_models.from_transformers.skeleton import transformers_config
from packtrain_models.published import text_config


def _first_layers(settings, count):
    config = transformers_config(settings)
    key = config.attribute_map.get("num_hidden_layers", "num_hidden_layers")
    layers = config.num_hidden_layers
    lists = {name: each[:count] for name, each in settings.items() if isinstance(each, list) and len(each) == layers}
    return settings | lists | ({key: min(count, layers)} if key in settings else {})


_FOUR_LAYERS = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
_ROUTED = {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2}
# Where Transformers' defaults do not make a model, or one that cutting its lists shortens.
_CHANGES = {
    **{name: {"head_dim": 128} for name in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
    **dict.fromkeys(("gemma4_text", "gemma4_unified_text"), _FOUR_LAYERS),
    "gemma3n_text": _FOUR_LAYERS | {"num_kv_shared_layers": 2, "intermediate_size": 512},
    "deepseek_v2": _ROUTED,
    "dots1": _ROUTED,
    "nemotron": {"num_key_value_heads": 24},
    "lfm2_moe": {"num_hidden_layers": 4, "layer_types": ["conv", "full_attention"] * 2},
    "dbrx": {"attn_config": {"rope_theta": 10000.0, "clip_qkv": 8.0}, "d_model": 128, "n_heads": 4},
}


def shrunk(model_type, layers=6):
    """From Transformers' defaults, without dropout, and with its first layers alone where it runs so."""
    settings = text_config(transformers_config({"model_type": model_type, **_CHANGES.get(model_type, {})}).to_dict())
    if settings["model_type"] != model_type:
        return shrunk(settings["model_type"], layers)
    settings |= {key: value for key, value in (("is_decoder", True), ("is_encoder_decoder", False)) if key in settings}
    try:
        settings = shrunk_config(_first_layers(settings, layers))
    except (ModelError, AttributeError):
        settings = shrunk_config(settings)
    for key in sources_of_randomness(json.dumps(settings)):
        *path, last = key.split(".")
        (settings[path[0]] if path else settings)[last] = 0.0
    return settings


_WIDTHS = {"vocab_size": 263, "hidden_size": 48, "intermediate_size": 101, "num_attention_heads": 3}
_HEADS = {"num_key_value_heads": 1, "head_dim": 16}
_TOKENS = {"pad_token_id": None, "bos_token_id": None, "eos_token_id": None}
_EXPERTS = {"n_routed_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 24, "n_group": 1, "topk_group": 1}
_MODELS = {
    "llama": {"num_hidden_layers": 2, **_HEADS},
    "qwen3_5_text": {
        **_HEADS,
        "num_hidden_layers": 2,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 3,
    },
    "gemma4_text": {
        **_HEADS,
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "head_dim": 6,
        "global_head_dim": 8,
        "pad_token_id": 0,
        "initializer_range": 0.1,
        "sliding_window": 11,
        "vocab_size_per_layer_input": 263,
        "hidden_size_per_layer_input": 7,
        "final_logit_softcapping": 3.0,
    },
    "gpt_oss": {
        **_HEADS,
        "hidden_size": 64,  # MXFP4 has blocks of 32
        "intermediate_size": 32,
        "num_hidden_layers": 2,
        "sliding_window": 11,
        "num_local_experts": 5,
        "num_experts_per_tok": 2,
    },
    "deepseek_v3": {
        **_EXPERTS,
        "num_hidden_layers": 2,
        "first_k_dense_replace": 1,
        "moe_intermediate_size": 23,  # which torch's grouped product does not take
        "num_key_value_heads": 3,
        "q_lora_rank": 13,
        "kv_lora_rank": 11,
        "qk_rope_head_dim": 4,
        "qk_nope_head_dim": 6,
        "v_head_dim": 7,
    },
    "nemotron_h": {
        **_HEADS,
        **_EXPERTS,
        "layers_block_type": ["mamba", "attention", "moe"],
        "moe_shared_expert_intermediate_size": 29,
        "mamba_num_heads": 3,
        "mamba_head_dim": 8,
        "ssm_state_size": 5,
        "n_groups": 1,
        "chunk_size": 8,
    },
    "granite": {"num_hidden_layers": 2, "num_key_value_heads": 1, "logits_scaling": 0.25},
    "phi": {"num_hidden_layers": 2},  # its output layer has a bias
    "bloom": {"n_layer": 2},
    "gpt2": {"n_layer": 2, "n_positions": 128, "attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0},
    "llama4_text": {
        **_HEADS,
        "num_hidden_layers": 2,
        "attention_chunk_size": 11,
        "num_local_experts": 3,
        "intermediate_size_mlp": 53,
    },
}
SMALL = {name: {"model_type": name, **_WIDTHS, **_TOKENS, **settings} for name, settings in _MODELS.items()}
THIS_YEARS = ("qwen3_5_text", "gemma4_text", "gpt_oss", "deepseek_v3", "nemotron_h")
_QWEN_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 23}
WITH_EXPERTS = {
    **{name: SMALL[name] for name in ("gpt_oss", "deepseek_v3", "nemotron_h")},
    "qwen3_5_moe_text": {
        **{key: value for key, value in SMALL["qwen3_5_text"].items() if key != "intermediate_size"},
        **_QWEN_EXPERTS,
        "model_type": "qwen3_5_moe_text",
        "shared_expert_intermediate_size": 29,
    },
    "glm4_moe": {**SMALL["llama"], **_EXPERTS, "model_type": "glm4_moe", "first_k_dense_replace": 1},
}
