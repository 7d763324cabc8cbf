"""Gemma 3's text model: norms on both sides of each sublayer, and five sliding layers to each global one."""

from __future__ import annotations

from packtrain_models.families.native import SlidingFamily
from packtrain_models.families.rope_settings import read_rope
from packtrain_models.families.settings import ConfigReader, positive
from packtrain_models.parts.attention import Attention
from packtrain_models.parts.block import Block
from packtrain_models.parts.decoder import Decoder
from packtrain_models.parts.elementwise import Gate, Norm
from packtrain_models.parts.mlp import Mlp
from packtrain_models.parts.rope import Rope

_ACTIVATION = "gelu_pytorch_tanh"
_KEYS = (
    "attention_bias", "query_pre_attn_scalar", "sliding_window", "sliding_window_pattern", "layer_types",
    "rope_local_base_freq", "cache_implementation",
)  # fmt: skip
_DEFAULTS = {
    "vocab_size": 262208,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
    "pad_token_id": 0,
    "sliding_window": 4096,
    "rope_theta": 1000000.0,
}
_FIXED = {
    "hidden_activation": (_ACTIVATION,),
    "hidden_act": (_ACTIVATION,),
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
    "use_bidirectional_attention": (False,),
}


def _describe(settings: ConfigReader) -> Decoder:
    sizes = settings.sizes(head_dim=256)
    sizes.require_whole_heads()
    settings.written["hidden_activation"] = _ACTIVATION
    bias = settings.flag("attention_bias")
    scale = settings.positive("query_pre_attn_scalar", int, 256) ** -0.5
    pattern = positive(settings.raw, "sliding_window_pattern", int, 6)
    slides = [(number + 1) % pattern > 0 for number in range(sizes.layers)]
    windows = settings.layer_windows(settings.positive("sliding_window", int), slides)
    global_rope = read_rope(settings, sizes.head_dim)
    local_rope = Rope(sizes.head_dim, settings.positive("rope_local_base_freq", float, 10000.0))

    def norm(name: str, size: int = sizes.hidden) -> Norm:
        return Norm(name, size, sizes.eps, zero_centred=True)

    def block(number: int) -> Block:
        layer = f"model.layers.{number}"
        attention = Attention(
            f"{layer}.self_attn",
            sizes.hidden,
            sizes.heads,
            sizes.kv_heads,
            sizes.head_dim,
            rope=local_rope if windows[number] else global_rope,
            window=windows[number],
            scale=scale,
            qkv_bias=bias,
            output_bias=bias,
            query_norm=norm(f"{layer}.self_attn.q_norm", sizes.head_dim),
            key_norm=norm(f"{layer}.self_attn.k_norm", sizes.head_dim),
            before=norm(f"{layer}.input_layernorm"),
            after=norm(f"{layer}.post_attention_layernorm"),
        )
        mlp = Mlp(
            f"{layer}.mlp",
            sizes.hidden,
            sizes.inner,
            activation=Gate(_ACTIVATION),
            before=norm(f"{layer}.pre_feedforward_layernorm"),
            after=norm(f"{layer}.post_feedforward_layernorm"),
        )
        return Block(attention, mlp)

    return Decoder(tuple(map(block, range(sizes.layers))), norm("model.norm"), embedding_scale=sizes.hidden**0.5)


FAMILIES = {"gemma3_text": SlidingFamily("gemma3_text", "Gemma3ForCausalLM", _describe, _KEYS, _DEFAULTS, _FIXED)}
