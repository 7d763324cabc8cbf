"""The rotary embedding's keys in a Transformers config, in their old and their new spelling."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from packtrain_models.errors import ModelError
from packtrain_models.families.settings import ConfigReader, flag, positive
from packtrain_models.parts.rope import Rope

_ROPE_KEYS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
    "yarn": ("factor", "original_max_position_embeddings", "attention_factor", "beta_fast", "beta_slow", "truncate"),
    "longrope": ("factor", "original_max_position_embeddings", "attention_factor"),
}
_LISTS = ("short_factor", "long_factor")


def with_rope_stated_once(raw: Mapping[str, Any]) -> dict[str, Any]:
    """Return the config with its RoPE settings as `rope_theta` and `rope_scaling` only.

    They are taken from whichever of the old and the new keys Transformers would go by.
    """
    for key in ("rope_parameters", "rope_scaling"):
        if not isinstance(raw.get(key), Mapping | None):
            raise ModelError(f"{key} is {raw[key]!r}; it must be a mapping")
    stated = {key: value for key, value in raw.items() if key != "rope_parameters"}
    scaling = dict(raw.get("rope_scaling") or raw.get("rope_parameters") or {})
    theta = scaling.pop("rope_theta", None)
    if theta is not None:
        stated["rope_theta"] = theta
    return stated | {"rope_scaling": scaling}


def read_rope(settings: ConfigReader, columns: int) -> Rope:
    """Read the config's rotary embedding, for heads of which this many columns are rotated."""
    raw = with_rope_stated_once(settings.raw)
    given = raw["rope_scaling"] | {"rope_theta": raw.get("rope_theta")}
    kind = given.get("rope_type") or given.get("type") or "default"
    if not isinstance(kind, str) or kind not in _ROPE_KEYS:
        raise ModelError(f"rope_type {kind!r} is not implemented; use one of {', '.join(_ROPE_KEYS)}")
    if kind == "yarn":
        given = _with_yarn_defaults(given, raw)
    lists = {key: _factors(given, key, columns) for key in _LISTS} if kind == "longrope" else {}
    if lists:
        given = _with_longrope_defaults(given, raw)
    for key in given.keys() - {"type", "rope_type", "rope_theta", *_ROPE_KEYS[kind], *lists}:
        if (key, given[key]) != ("partial_rotary_factor", 1):
            raise ModelError(f"the RoPE setting {key} is not implemented for rope_type {kind}; remove it")
    kinds = {key: type(getattr(Rope, key)) for key in _ROPE_KEYS[kind]}
    scaling: dict[str, Any] = {
        key: flag(given, key) if value_type is bool else positive(given, key, value_type)
        for key, value_type in kinds.items()
    }
    scaling |= lists
    rope = Rope(columns, positive(given, "rope_theta", float, 10000.0), kind, **scaling)
    settings.written["rope_theta"] = rope.rope_theta
    if scaling:
        settings.written["rope_scaling"] = {"rope_type": kind, **scaling}
    return rope


def with_flat_rope_keys(raw: Mapping[str, Any]) -> dict[str, Any]:
    """Flatten the RoPE settings of a model with sliding layers, which Transformers 5 nests by the kind of layer.

    Both versions read the flat keys of Transformers 4. The sliding layers' base becomes `rope_local_base_freq`.
    """
    flat = dict(raw)
    nested = flat.pop("rope_parameters", None) or {}
    kinds = {"full_attention", "sliding_attention"}
    if not isinstance(nested, Mapping) or not all(
        kind in kinds and isinstance(each, Mapping | None) for kind, each in nested.items()
    ):
        raise ModelError(f"rope_parameters is {nested!r}; it must have a mapping for each of {sorted(kinds)}")
    local = dict(nested.get("sliding_attention") or {})
    if "rope_theta" in local:
        flat["rope_local_base_freq"] = local.pop("rope_theta")
    if local not in ({}, {"rope_type": "default"}):
        raise ModelError(f"rope_parameters.sliding_attention has {local}; scaling is implemented for full_attention")
    if isinstance(flat.get("rope_scaling"), Mapping | None):
        flat["rope_scaling"] = {**(nested.get("full_attention") or {}), **(flat.get("rope_scaling") or {})}
    return flat


def _factors(given: Mapping[str, Any], key: str, columns: int) -> tuple[float, ...]:
    values = given.get(key)
    if not isinstance(values, list | tuple) or len(values) != columns // 2:
        raise ModelError(f"the RoPE setting {key} must have a number for each of the {columns // 2} pairs of columns")
    return tuple(positive({key: value}, key, float) for value in values)


def _with_longrope_defaults(given: dict[str, Any], raw: Mapping[str, Any]) -> dict[str, Any]:
    longest = positive(raw, "max_position_embeddings", int, 2048)
    original = positive(given, "original_max_position_embeddings", int, longest)
    factor = positive(given, "factor", float, longest / original)
    attention = math.sqrt(1 + math.log(max(factor, 1)) / math.log(max(original, 2)))
    attention = positive(given, "attention_factor", float, attention)
    return given | {"factor": factor, "original_max_position_embeddings": original, "attention_factor": attention}


def _with_yarn_defaults(given: dict[str, Any], raw: Mapping[str, Any]) -> dict[str, Any]:
    """Fill in YaRN's defaults, as Transformers works them out.

    The export states them, so a longer context changes none.
    """
    given = {key: value for key, value in given.items() if value is not None and key != "finetuned"}
    longest = positive(raw, "max_position_embeddings", int, 2048)
    original = positive(given, "original_max_position_embeddings", int, longest)
    factor = positive(given, "factor", float, longest / original)
    scales = given.pop("mscale", None), given.pop("mscale_all_dim", None)
    growth = 0.1 * math.log(max(factor, 1))
    attention = (1 + growth * scales[0]) / (1 + growth * scales[1]) if all(scales) else 1 + growth
    defaults = {"attention_factor": attention, "beta_fast": 32, "beta_slow": 1, "truncate": True}
    return defaults | given | {"factor": factor, "original_max_position_embeddings": original}
