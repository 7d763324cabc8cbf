"""Ministral 3's text model: Mistral's blocks, whose queries grow with each multiple of the original context."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from packtrain_models.families.llama import llama_decoder
from packtrain_models.families.native import NativeFamily
from packtrain_models.families.rope_settings import read_rope, with_rope_stated_once
from packtrain_models.families.settings import ConfigReader, positive
from packtrain_models.parts.decoder import Decoder

_BETA = "llama_4_scaling_beta"
_ORIGINAL = "original_max_position_embeddings"
_DEFAULTS = {
    "num_key_value_heads": 8,
    "max_position_embeddings": 262144,
    "rms_norm_eps": 1e-5,
    "sliding_window": None,
    "pad_token_id": 11,
}
_DEFAULT_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1000000.0,
    "factor": 16.0,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    _ORIGINAL: 16384,
    _BETA: 0.1,
}


def _describe(settings: ConfigReader) -> Decoder:
    sizes = settings.sizes(head_dim=128)
    raw = settings.raw
    raw = with_rope_stated_once({**raw, "rope_parameters": raw.get("rope_parameters") or _DEFAULT_ROPE})
    scaling = raw["rope_scaling"]
    growth: dict[str, Any] = {_BETA: 0.0 if scaling.get(_BETA) == 0 else positive(scaling, _BETA, float)}
    growth[_ORIGINAL] = positive(scaling, _ORIGINAL, int)
    is_yarn = "yarn" in (scaling.get("rope_type"), scaling.get("type"))
    read_separately = (_BETA, "max_position_embeddings", *(() if is_yarn else (_ORIGINAL,)))
    settings.raw = raw | {"rope_scaling": {key: value for key, value in scaling.items() if key not in read_separately}}
    rope = read_rope(settings, sizes.head_dim)
    written = settings.written
    written["rope_parameters"] = {"rope_type": "default", "rope_theta": written.pop("rope_theta"), **growth}
    written["rope_parameters"] |= written.pop("rope_scaling", {})
    window = written["sliding_window"] = settings.window()
    return llama_decoder(settings, sizes, [window] * sizes.layers, rope=rope, query_rope=replace(rope, **growth))


FAMILIES = {
    "ministral3": NativeFamily("ministral3", "Ministral3ForCausalLM", _describe, ("sliding_window",), _DEFAULTS)
}
