"""The config of every tiny model that the tests train, by a short name. `reference.make_model` gives one weights."""

from tests.support.other_models import SMALL, WITH_EXPERTS

# Nothing divides evenly: a prime vocabulary and MLP, and 3 KV heads for 9 query heads.
ODD_LLAMA = {
    "model_type": "llama",
    "vocab_size": 263,
    "hidden_size": 54,
    "intermediate_size": 101,
    "num_hidden_layers": 2,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 128,
    "initializer_range": 0.05,
}
ODD_QWEN_MOE = ODD_LLAMA | {
    "model_type": "qwen3_moe",
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 23,
}
LLAMA3_ROPE = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
_CHANGES_TO_LLAMA = {
    "llama": {},
    "smollm2": {"tie_word_embeddings": True, "rope_theta": 100000.0, "pad_token_id": 256},
    "seven-layers": {"num_hidden_layers": 7, "tie_word_embeddings": True},
    "llama2": {"num_key_value_heads": 9},
    "llama3": {"rope_scaling": {"rope_type": "llama3", **LLAMA3_ROPE}, "rope_theta": 500.0},
    "biased": {"attention_bias": True, "mlp_bias": True, "rope_scaling": {"rope_type": "linear", "factor": 2.0}},
    "one-kv-head": {"num_key_value_heads": 1},
    "mistral": {"model_type": "mistral", "sliding_window": 11},
    "qwen2": {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1},
    "qwen3": {"model_type": "qwen3", "head_dim": 10},
    "gemma3": {
        "model_type": "gemma3_text",
        "num_hidden_layers": 3,
        "head_dim": 10,
        "query_pre_attn_scalar": 7,
        "sliding_window": 11,
        "sliding_window_pattern": 2,
        "rope_theta": 500.0,
        "rope_local_base_freq": 30.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "phi3": {
        "model_type": "phi3",
        "hidden_size": 72,
        "partial_rotary_factor": 0.75,
        "sliding_window": 29,
        "original_max_position_embeddings": 20,
        "rope_theta": 50.0,
        "rope_scaling": {"type": "longrope", "short_factor": [1.0, 1.1, 1.3], "long_factor": [1.5, 3.0, 7.0]},
        "pad_token_id": 256,
        "eos_token_id": 256,
    },
    "olmo2": {"model_type": "olmo2", "num_key_value_heads": 1, "eos_token_id": 256},
    "olmo3": {
        "model_type": "olmo3",
        "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": 11,
        "rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32},
        "eos_token_id": 256,
    },
    "ministral3": {
        "model_type": "ministral3",
        "head_dim": 10,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 50.0,
            "factor": 16.0,
            "original_max_position_embeddings": 8,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
            "llama_4_scaling_beta": 0.5,
        },
    },
    "yarn": {
        "rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32},
        "rope_theta": 50.0,
    },
    "smollm3": {
        "model_type": "smollm3",
        "no_rope_layer_interval": 2,
        "pad_token_id": None,
        "bos_token_id": None,
        "eos_token_id": None,
    },
}
DENSE = {name: ODD_LLAMA | changes for name, changes in _CHANGES_TO_LLAMA.items()}

_QWEN = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 23, "num_hidden_layers": 3}
_SPARSE = {
    "qwen3_moe": ODD_LLAMA | _QWEN | {"head_dim": 10, "norm_topk_prob": True, "mlp_only_layers": [1]},
    "qwen2_moe": ODD_LLAMA | _QWEN | {"shared_expert_intermediate_size": 31, "mlp_only_layers": [0]},
    "mixtral": ODD_LLAMA | {"num_local_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 29},
}
SPARSE = {name: settings | {"model_type": name} for name, settings in _SPARSE.items()}

# Its rows are whole four-bit blocks, as real models' are, but three ranks still cut inside blocks.
_ALIGNED = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 8, "num_key_value_heads": 4}
MODELS = {
    **SMALL,
    **WITH_EXPERTS,
    **SPARSE,
    **DENSE,
    # It caps its attention scores and its logits. The caps are low enough to change both.
    "gemma2": SMALL["granite"]
    | {"model_type": "gemma2", "head_dim": 10, "final_logit_softcapping": 2.0, "attn_logit_softcapping": 0.01},
    # It has fewer heads than ranks, and a window in one of its two layers.
    "two-heads": DENSE["qwen2"] | {"num_attention_heads": 2, "num_key_value_heads": 1, "hidden_size": 28},
    "aligned": DENSE["llama"] | _ALIGNED,
    "aligned-experts": SPARSE["mixtral"] | _ALIGNED,
    # The next three keep their experts outside Transformers' interface for experts: as rows of one matrix, as a stack
    # of matrices in a module of their own, and as a module each.
    "dbrx": {
        "model_type": "dbrx",
        "vocab_size": 263,
        "d_model": 48,
        "n_heads": 3,
        "n_layers": 2,
        "attn_config": {"kv_n_heads": 1, "rope_theta": 10000.0, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 48, "ffn_hidden_size": 23, "moe_num_experts": 3, "moe_top_k": 2},
    },
    "jetmoe": {
        "model_type": "jetmoe",
        "vocab_size": 263,
        "hidden_size": 48,
        "intermediate_size": 23,
        "num_hidden_layers": 2,
        "num_key_value_heads": 3,
        "kv_channels": 8,
        "num_local_experts": 5,
        "num_experts_per_tok": 2,
    },
    "listed_experts": SMALL["llama"] | {"model_type": "listed_experts", "intermediate_size": 23},
}
