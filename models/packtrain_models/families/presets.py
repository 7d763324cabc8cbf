"""The configs of the models that a recipe can name in `model.preset`."""

from typing import Any


def _shape(vocab: int, hidden: int, inner: int, layers: int, heads: int, kv: int, **more: Any) -> dict[str, Any]:
    return {
        "model_type": "llama",
        "vocab_size": vocab,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv,
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        **more,
    }


def _llama3(factor: float) -> dict[str, Any]:
    scaling = {"factor": factor, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    return {
        "max_position_embeddings": 131072,
        "rope_theta": 500000.0,
        "rope_scaling": {"rope_type": "llama3", "original_max_position_embeddings": 8192, **scaling},
    }


def _qwen3_moe(experts: int, chosen: int, inner: int, **more: Any) -> dict[str, Any]:
    sizes = {"num_experts": experts, "num_experts_per_tok": chosen, "moe_intermediate_size": inner}
    return {"model_type": "qwen3_moe", "norm_topk_prob": True, "rms_norm_eps": 1e-6, **sizes, **more}


# The text model alone, without the vision tower and the layer for multi-token prediction.
_QWEN3_5_35B_A3B = {
    "model_type": "qwen3_5_moe_text",
    "vocab_size": 248320,
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "full_attention_interval": 4,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 16,
    "linear_key_head_dim": 128,
    "linear_num_value_heads": 32,
    "linear_value_head_dim": 128,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "max_position_embeddings": 262144,
    "rms_norm_eps": 1e-6,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10000000.0,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [11, 11, 10],
    },
}
# Transformers gives every other layer the sliding window, as the published config does.
_GPT_OSS_20B = _shape(201088, 2880, 2880, 24, 64, 8) | {
    "model_type": "gpt_oss",
    "head_dim": 64,
    "attention_bias": True,
    "sliding_window": 128,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "swiglu_limit": 7.0,
    "max_position_embeddings": 131072,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 150000.0,
        "factor": 32.0,
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "truncate": False,
        "original_max_position_embeddings": 4096,
    },
}

PRESETS: dict[str, dict[str, Any]] = {
    "tiny": _shape(257, 128, 352, 2, 4, 2),
    "benchmark": _shape(32000, 512, 1376, 6, 8, 8),
    "smollm2-135m": _shape(
        49152, 576, 1536, 30, 9, 3, tie_word_embeddings=True, rope_theta=100000.0, max_position_embeddings=8192
    ),
    "llama2-7b": _shape(32000, 4096, 11008, 32, 32, 32),
    "llama2-13b": _shape(32000, 5120, 13824, 40, 40, 40),
    "llama2-70b": _shape(32000, 8192, 28672, 80, 64, 8),
    "llama3-8b": _shape(128256, 4096, 14336, 32, 32, 8, rope_theta=500000.0, max_position_embeddings=8192),
    "llama3.1-8b": _shape(128256, 4096, 14336, 32, 32, 8, **_llama3(8.0)),
    "llama3.1-70b": _shape(128256, 8192, 28672, 80, 64, 8, **_llama3(8.0)),
    "llama3.2-1b": _shape(128256, 2048, 8192, 16, 32, 8, tie_word_embeddings=True, **_llama3(32.0)),
    "tiny-moe": _shape(257, 128, 352, 2, 4, 2) | _qwen3_moe(8, 2, 176),
    "qwen3-30b-a3b": _shape(151936, 2048, 6144, 48, 32, 4)
    | _qwen3_moe(128, 8, 768, head_dim=128, rope_theta=1000000.0, max_position_embeddings=40960),
    "qwen3.5-35b-a3b": _QWEN3_5_35B_A3B,
    "gpt-oss-20b": _GPT_OSS_20B,
}
