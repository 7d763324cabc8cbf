"""LLaMA, and the model types that differ from it only in options: Mistral, Qwen2, Qwen3 and SmolLM3."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from packtrain_models.errors import ModelError
from packtrain_models.families.native import NativeFamily
from packtrain_models.families.rope_settings import read_rope
from packtrain_models.families.settings import ConfigReader, Sizes, flag, positive
from packtrain_models.parts.attention import Attention
from packtrain_models.parts.block import Block
from packtrain_models.parts.decoder import Decoder
from packtrain_models.parts.elementwise import Norm
from packtrain_models.parts.mlp import Mlp
from packtrain_models.parts.rope import Rope

_NO_ROPE_KEYS = ("no_rope_layers", "no_rope_layer_interval")
_KEYS = (
    "attention_bias", "mlp_bias", "sliding_window", "use_sliding_window", "max_window_layers", "layer_types",
    *_NO_ROPE_KEYS,
)  # fmt: skip


def llama_decoder(
    settings: ConfigReader,
    sizes: Sizes,
    windows: Sequence[int | None],
    qkv_bias: bool = False,
    output_bias: bool = False,
    mlp_bias: bool = False,
    head_norms: bool = False,
    without_rope: Collection[int] = (),
    rope: Rope | None = None,
    query_rope: Rope | None = None,
    fused: bool = False,
) -> Decoder:
    """Describe a decoder of LLaMA's blocks with these options. `windows` has each layer's sliding window, or None."""
    rope = rope or read_rope(settings, sizes.head_dim)
    settings.written["hidden_act"] = "silu"

    def block(number: int) -> Block:
        layer = f"model.layers.{number}"
        attention = Attention(
            f"{layer}.self_attn",
            sizes.hidden,
            sizes.heads,
            sizes.kv_heads,
            sizes.head_dim,
            rope=None if number in without_rope else rope,
            query_rope=query_rope,
            window=windows[number],
            fused=fused,
            qkv_bias=qkv_bias,
            output_bias=output_bias,
            before=Norm(f"{layer}.input_layernorm", sizes.hidden, sizes.eps),
            query_norm=Norm(f"{layer}.self_attn.q_norm", sizes.head_dim, sizes.eps) if head_norms else None,
            key_norm=Norm(f"{layer}.self_attn.k_norm", sizes.head_dim, sizes.eps) if head_norms else None,
        )
        before_mlp = Norm(f"{layer}.post_attention_layernorm", sizes.hidden, sizes.eps)
        mlp = Mlp(f"{layer}.mlp", sizes.hidden, sizes.inner, bias=mlp_bias, fused=fused, before=before_mlp)
        return Block(attention, mlp)

    return Decoder(tuple(map(block, range(sizes.layers))), Norm("model.norm", sizes.hidden, sizes.eps))


def _llama(settings: ConfigReader) -> Decoder:
    sizes = settings.sizes()
    sizes.require_whole_heads()
    settings.refuse("sliding_window", "use_sliding_window", *_NO_ROPE_KEYS)
    if set(settings.raw.get("layer_types") or ()) != {"full_attention"}:
        settings.refuse("layer_types")
    bias = settings.flag("attention_bias")
    return llama_decoder(settings, sizes, [None] * sizes.layers, bias, bias, settings.flag("mlp_bias"))


def _mistral(settings: ConfigReader) -> Decoder:
    sizes = settings.sizes()
    settings.refuse("attention_bias", "mlp_bias", "layer_types", "use_sliding_window", *_NO_ROPE_KEYS)
    window = settings.written["sliding_window"] = settings.window()
    return llama_decoder(settings, sizes, [window] * sizes.layers)


def optional_windows(settings: ConfigReader, slides_by_default: list[bool]) -> list[int | None]:
    """Return each layer's sliding window, for the model types that have one only with `use_sliding_window`."""
    stated = settings.window()
    windows = settings.layer_windows(stated if flag(settings.raw, "use_sliding_window") else None, slides_by_default)
    window = next(filter(None, windows), None)
    settings.written |= {"sliding_window": window, "use_sliding_window": window is not None}
    return windows


def _qwen_windows(settings: ConfigReader, layers: int) -> list[int | None]:
    first_sliding = settings.raw.get("max_window_layers")
    first_sliding = 28 if first_sliding is None else first_sliding
    return optional_windows(settings, [number >= first_sliding for number in range(layers)])


def _qwen2(settings: ConfigReader) -> Decoder:
    sizes = settings.sizes()
    settings.refuse("attention_bias", "mlp_bias", *_NO_ROPE_KEYS)
    return llama_decoder(settings, sizes, _qwen_windows(settings, sizes.layers), qkv_bias=True)


def _qwen3(settings: ConfigReader) -> Decoder:
    sizes = settings.sizes(head_dim=128)
    settings.refuse("mlp_bias", *_NO_ROPE_KEYS)
    bias = settings.flag("attention_bias")
    return llama_decoder(settings, sizes, _qwen_windows(settings, sizes.layers), bias, bias, head_norms=True)


def _smollm3(settings: ConfigReader) -> Decoder:
    sizes = settings.sizes()
    layers = range(sizes.layers)
    uses_rope = settings.raw.get("no_rope_layers")  # despite its name, it has a 1 for each layer that uses RoPE
    if uses_rope is None:
        interval = positive(settings.raw, "no_rope_layer_interval", int, 4)
        uses_rope = [(number + 1) % interval for number in layers]
    if not isinstance(uses_rope, list) or len(uses_rope) < sizes.layers:
        raise ModelError(f"no_rope_layers must have a 0 or a 1 for each of the {sizes.layers} layers")
    settings.written["no_rope_layers"] = [int(bool(uses_rope[number])) for number in layers]
    without_rope = [number for number in layers if not uses_rope[number]]
    windows = optional_windows(settings, [number in without_rope for number in layers])
    bias = settings.flag("attention_bias")
    return llama_decoder(settings, sizes, windows, bias, bias, settings.flag("mlp_bias"), without_rope=without_rope)


_SMOLLM3_DEFAULTS = {
    "tie_word_embeddings": True,
    "rope_theta": 2000000.0,
    "num_key_value_heads": 4,
    "sliding_window": None,
}
FAMILIES = {
    family.model_type: family
    for family in (
        NativeFamily("llama", "LlamaForCausalLM", _llama, _KEYS),
        NativeFamily("mistral", "MistralForCausalLM", _mistral, _KEYS),
        NativeFamily("qwen2", "Qwen2ForCausalLM", _qwen2, _KEYS),
        NativeFamily("qwen3", "Qwen3ForCausalLM", _qwen3, _KEYS),
        NativeFamily("smollm3", "SmolLM3ForCausalLM", _smollm3, _KEYS, _SMOLLM3_DEFAULTS),
    )
}
