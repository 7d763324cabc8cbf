"""The models that the generator draws from, and what each of them supports."""

from typing import NamedTuple


class Family(NamedTuple):
    """Its name in `FAMILIES` is that of its tiny config in `tiny_models.MODELS`."""

    wide: dict  # the config for a trace: changes to a LLaMA preset for a native family, and else a whole config
    is_native: bool = True
    routed: bool = False  # whether Packtrain computes its experts, and so can spread and balance them
    takes_a_bias: bool = False  # whether `moe.balance: bias` works
    takes_context: bool = True  # whether only Packtrain's attention mixes its tokens
    can_grow: bool = True  # whether its vocabulary can get new rows
    traceable: bool = True  # False where its own code reads values, which a trace does not have
    takes_dropout: bool = True  # whether each row of a linear layer's input is a known token
    code: str | None = None


def _transformers(model_type, wide=(), **traits):
    sizes = {"vocab_size": 32003, "hidden_size": 2048, "num_hidden_layers": 2, "num_attention_heads": 16}
    tokens = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"))
    return Family({"model_type": model_type, **sizes, **tokens, **dict(wide)}, is_native=False, **traits)


_WINDOW = {"sliding_window": 1024}
_GROUPED = {"num_key_value_heads": 4, "head_dim": 128}
_EXPERTS = {"num_experts_per_tok": 4, "moe_intermediate_size": 768}
_GROUPS_OF_EXPERTS = {**_EXPERTS, "n_routed_experts": 16, "n_group": 1, "topk_group": 1}
_SPARSE = {"routed": True, "takes_a_bias": True}
_OWN_EXPERTS = {"is_native": False, "traceable": False, "takes_dropout": False}

FAMILIES = {
    "llama": Family({}),
    "smollm2": Family({"tie_word_embeddings": True}),
    "biased": Family({"attention_bias": True, "mlp_bias": True}),
    "one-kv-head": Family({"num_key_value_heads": 1}),
    "qwen2": Family({"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": 1, **_WINDOW}),
    "qwen3": Family({"model_type": "qwen3", "head_dim": 128}),
    "gemma3": Family({"model_type": "gemma3_text", "sliding_window_pattern": 2, **_WINDOW}),
    "phi3": Family({"model_type": "phi3", "rope_scaling": None, "partial_rotary_factor": 0.75}),
    "olmo3": Family({"model_type": "olmo3", **_WINDOW}),
    "ministral3": Family({"model_type": "ministral3", "rope_scaling": None}),
    "mixtral": Family({"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2}, **_SPARSE),
    "qwen2_moe": Family(
        {
            "model_type": "qwen2_moe",
            **_EXPERTS,
            "num_experts": 60,
            "shared_expert_intermediate_size": 3072,
            "mlp_only_layers": [0],
        },
        **_SPARSE,
    ),
    "qwen3_moe": Family(
        {"model_type": "qwen3_moe", **_EXPERTS, "num_experts": 128, "num_experts_per_tok": 8, "head_dim": 128},
        **_SPARSE,
    ),
    "gemma2": _transformers("gemma2", {**_GROUPED, **_WINDOW, "intermediate_size": 8192}),
    "gemma4_text": _transformers(
        "gemma4_text",
        {
            **_GROUPED,
            **_WINDOW,
            "num_hidden_layers": 4,
            "layer_types": ["sliding_attention", "full_attention"] * 2,
            "num_kv_shared_layers": 2,
            "global_head_dim": 256,
            "vocab_size_per_layer_input": 32003,
            "pad_token_id": 0,
        },
        can_grow=False,
    ),
    "gpt2": _transformers("gpt2", {"n_positions": 1 << 18, "attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}),
    "phi": _transformers("phi", can_grow=False),
    "bloom": _transformers("bloom", takes_context=False, takes_dropout=False),
    "gpt_oss": _transformers(
        "gpt_oss", {"num_key_value_heads": 2, "intermediate_size": 2048, "num_local_experts": 16}, routed=True
    ),
    "deepseek_v3": _transformers(
        "deepseek_v3",
        {**_GROUPS_OF_EXPERTS, "num_key_value_heads": 16, "intermediate_size": 8192, "first_k_dense_replace": 1},
        **_SPARSE,
    ),
    "qwen3_5_text": _transformers(
        "qwen3_5_text",
        {**_GROUPED, "intermediate_size": 6144, "layer_types": ["linear_attention", "full_attention"]},
        takes_context=False,
    ),
    "nemotron_h": _transformers(
        "nemotron_h",
        {
            **_GROUPED,
            **_GROUPS_OF_EXPERTS,
            "num_hidden_layers": 3,
            "layers_block_type": ["mamba", "attention", "moe"],
            "moe_shared_expert_intermediate_size": 3072,
            "mamba_num_heads": 32,
        },
        takes_context=False,
        **_SPARSE,
    ),
    "llama4_text": _transformers(
        "llama4_text",
        {**_GROUPED, "intermediate_size": 1024, "intermediate_size_mlp": 4096, "num_local_experts": 4},
        takes_context=False,
        takes_dropout=False,
    ),
    "dbrx": Family({}, **_OWN_EXPERTS),
    "jetmoe": Family({}, **_OWN_EXPERTS),
    "listed_experts": Family({}, **_OWN_EXPERTS, code="tests.support.listed_experts"),
}
