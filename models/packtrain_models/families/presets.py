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
}
