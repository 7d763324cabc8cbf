"""OLMo 2 and 3: a norm after each sublayer and none before it, and QK norms over all heads together."""

from __future__ import annotations

from collections.abc import Sequence

from packtrain_models.errors import ModelError
from packtrain_models.families.native import NativeFamily, SlidingFamily
from packtrain_models.families.rope_settings import read_rope
from packtrain_models.families.settings import ConfigReader, Sizes, positive
from packtrain_models.parts.attention import Attention
from packtrain_models.parts.block import Block
from packtrain_models.parts.decoder import Decoder
from packtrain_models.parts.elementwise import Norm
from packtrain_models.parts.mlp import Mlp
from packtrain_models.parts.rope import Rope

_DEFAULTS = {"rms_norm_eps": 1e-5, "pad_token_id": 1}
_OLMO_3_THETA = 500000.0
_OLMO_3_KEYS = ("attention_bias", "sliding_window", "layer_types", "rope_local_base_freq")


def _decoder(settings: ConfigReader, sizes: Sizes, ropes: Sequence[Rope], windows: Sequence[int | None]) -> Decoder:
    settings.written["hidden_act"] = "silu"
    bias = settings.flag("attention_bias")

    def norm(name: str, size: int = sizes.hidden) -> Norm:
        return Norm(name, size, sizes.eps)

    def block(number: int) -> Block:
        layer = f"model.layers.{number}"
        attention = Attention(
            f"{layer}.self_attn",
            sizes.hidden,
            sizes.heads,
            sizes.kv_heads,
            sizes.head_dim,
            rope=ropes[number],
            window=windows[number],
            qkv_bias=bias,
            output_bias=bias,
            query_norm=norm(f"{layer}.self_attn.q_norm", sizes.heads * sizes.head_dim),
            key_norm=norm(f"{layer}.self_attn.k_norm", sizes.kv_heads * sizes.head_dim),
            norms_span_heads=True,
            after=norm(f"{layer}.post_attention_layernorm"),
        )
        after_mlp = norm(f"{layer}.post_feedforward_layernorm")
        return Block(attention, Mlp(f"{layer}.mlp", sizes.hidden, sizes.inner, after=after_mlp))

    return Decoder(tuple(map(block, range(sizes.layers))), norm("model.norm"))


def _olmo2(settings: ConfigReader) -> Decoder:
    sizes = settings.sizes()
    return _decoder(settings, sizes, [read_rope(settings, sizes.head_dim)] * sizes.layers, [None] * sizes.layers)


def _olmo3(settings: ConfigReader) -> Decoder:
    sizes = settings.sizes()
    slides = [(number + 1) % 4 > 0 for number in range(sizes.layers)]
    windows = settings.layer_windows(settings.positive("sliding_window", int, 4096), slides)
    global_rope = read_rope(settings, sizes.head_dim)
    # The flat keys cannot state another base for the sliding layers, and Transformers then takes its default.
    if positive(settings.raw, "rope_local_base_freq", float, _OLMO_3_THETA) != _OLMO_3_THETA:
        raise ModelError(f"the sliding layers' rope_theta is not implemented; only {_OLMO_3_THETA} is")
    local_rope = Rope(sizes.head_dim, _OLMO_3_THETA)
    return _decoder(settings, sizes, [local_rope if window else global_rope for window in windows], windows)


FAMILIES = {
    "olmo2": NativeFamily("olmo2", "Olmo2ForCausalLM", _olmo2, ("attention_bias",), _DEFAULTS),
    "olmo3": SlidingFamily(
        "olmo3", "Olmo3ForCausalLM", _olmo3, _OLMO_3_KEYS, _DEFAULTS | {"rope_theta": _OLMO_3_THETA}
    ),
}
