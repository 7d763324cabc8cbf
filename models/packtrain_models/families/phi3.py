"""Phi-3 and Phi-4: LLaMA's blocks with fused tensors, and a rotary embedding that may be partial and long."""

from __future__ import annotations

from packtrain_models.errors import ModelError
from packtrain_models.families.llama import llama_decoder
from packtrain_models.families.native import NativeFamily
from packtrain_models.families.rope_settings import read_rope, with_rope_stated_once
from packtrain_models.families.settings import ConfigReader, positive
from packtrain_models.parts.decoder import Decoder

# Their published configs have an `auto_map` from before Transformers had the model, and keys that nothing reads.
_KEYS = (
    "sliding_window", "partial_rotary_factor", "original_max_position_embeddings", "auto_map", "full_attn_mod",
    "interpolate_factor",
)  # fmt: skip
_DEFAULTS = {"max_position_embeddings": 4096, "rms_norm_eps": 1e-5, "sliding_window": None, "pad_token_id": 32000}
_FIXED = {
    "resid_pdrop": (0,),
    "embd_pdrop": (0,),
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "lm_head_bias": (False,),
}


def _describe(settings: ConfigReader) -> Decoder:
    sizes = settings.sizes()
    raw = with_rope_stated_once(settings.raw)
    scaling = raw["rope_scaling"]
    share = positive({**raw, **scaling}, "partial_rotary_factor", float, 1.0)
    scaling.pop("partial_rotary_factor", None)
    columns = int(sizes.head_dim * share)
    if share > 1 or columns % 2:
        raise ModelError(f"partial_rotary_factor {share} must leave an even number of the {sizes.head_dim} columns")
    original = settings.positive("original_max_position_embeddings", int, 4096)
    kind = scaling.get("rope_type") or scaling.get("type") or "default"
    if kind in ("longrope", "su", "yarn"):  # the other two are its earlier names
        scaling |= {"rope_type": "longrope", "original_max_position_embeddings": original}
    elif kind != "default":
        raise ModelError(f"rope_type {kind!r} is not an option of model_type phi3; use longrope")
    settings.raw = raw
    rope = read_rope(settings, columns)
    if "rope_scaling" in settings.written:  # Transformers 4 takes only the lists, and works out the rest
        written = settings.written["rope_scaling"]
        stated = (key for key in ("factor", "attention_factor") if scaling.get(key) is not None)
        settings.written["rope_scaling"] = {"type": "longrope"} | {
            key: written[key] for key in ("short_factor", "long_factor", *stated)
        }
    window = settings.window()
    settings.written |= {"partial_rotary_factor": share, "sliding_window": window}
    return llama_decoder(settings, sizes, [window] * sizes.layers, rope=rope, fused=True)


FAMILIES = {"phi3": NativeFamily("phi3", "Phi3ForCausalLM", _describe, _KEYS, _DEFAULTS, _FIXED)}
