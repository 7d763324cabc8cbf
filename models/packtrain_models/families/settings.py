"""Reading a Transformers config key by key. What is read is also written, with its defaults, for the export."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from packtrain_models.errors import ModelError


def positive(raw: Mapping[str, Any], key: str, kind: type, default: float | None = None) -> Any:
    """Return the value of `key`, or `default`, and raise `ModelError` unless it is a positive number of this kind."""
    value: Any = default if raw.get(key) is None else raw[key]
    if value is None:
        raise ModelError(f"{key} is missing")
    if type(value) not in (int, kind) or not 0 < value < math.inf:
        raise ModelError(f"{key} is {value!r}; it must be a positive {'whole ' if kind is int else ''}number")
    return kind(value)


def flag(raw: Mapping[str, Any], key: str) -> bool:
    """Return the value of `key`, which must be true, false or missing."""
    if not isinstance(raw.get(key), bool | None):
        raise ModelError(f"{key} is {raw[key]!r}; it must be true or false")
    return bool(raw.get(key))


class Sizes(NamedTuple):
    """The sizes that every native family reads from its config."""

    hidden: int
    inner: int  # of the MLP
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    eps: float  # of the norms

    def require_whole_heads(self) -> None:
        """Raise `ModelError` unless the heads divide the hidden size.

        Transformers demands that of some model types, whatever their `head_dim`.
        """
        if self.hidden % self.heads:
            raise ModelError(f"hidden_size ({self.hidden}) must be a multiple of num_attention_heads ({self.heads})")


class ConfigReader:
    """Reads a config's keys from `raw`, and notes each value in `written`, which becomes the export's config."""

    def __init__(self, raw: Mapping[str, Any], model_type: str) -> None:
        self.raw = raw
        self.model_type = model_type
        self.written: dict[str, Any] = {"model_type": model_type}

    def positive(self, key: str, kind: type, default: float | None = None) -> Any:
        self.written[key] = positive(self.raw, key, kind, default)
        return self.written[key]

    def flag(self, key: str) -> bool:
        self.written[key] = flag(self.raw, key)
        return self.written[key]

    def refuse(self, *keys: str) -> None:
        """Raise `ModelError` if any of these keys is set.

        They are options of related model types, which this one ignores.
        """
        for key in keys:
            if self.raw.get(key):
                raise ModelError(f"{key} is not an option of model_type {self.model_type}; remove it")

    def sizes(self, head_dim: int | None = None) -> Sizes:
        """Read the sizes. `head_dim` is the default for that key, if it is not the hidden size divided by the heads."""
        hidden = self.positive("hidden_size", int)
        inner = self.positive("intermediate_size", int)
        layers = self.positive("num_hidden_layers", int)
        heads = self.positive("num_attention_heads", int)
        kv_heads = self.positive("num_key_value_heads", int, heads)
        size = self.positive("head_dim", int, head_dim or hidden // heads)
        if heads % kv_heads:
            raise ModelError(f"num_attention_heads ({heads}) must be a multiple of num_key_value_heads ({kv_heads})")
        if size % 2:
            raise ModelError(f"head_dim is {size}, but RoPE needs an even one; change it or hidden_size")
        return Sizes(hidden, inner, layers, heads, kv_heads, size, self.positive("rms_norm_eps", float, 1e-6))

    def window(self) -> int | None:
        """Return the width of the sliding window, or None if the config turns it off."""
        if self.raw.get("sliding_window", 4096) is None:
            return None
        return positive(self.raw, "sliding_window", int, 4096)

    def layer_windows(self, window: int | None, slides_by_default: list[bool]) -> list[int | None]:
        """Return this window or None for each layer, as `layer_types` says."""
        layers = len(slides_by_default)
        kinds = self.raw.get("layer_types") or [_kind(slides) for slides in slides_by_default]
        if unknown := set(kinds) - {"full_attention", "sliding_attention"}:
            raise ModelError(
                f"layer_types {sorted(unknown)} is not implemented; full_attention and sliding_attention are"
            )
        if len(kinds) < layers:
            raise ModelError(f"layer_types names {len(kinds)} layers but num_hidden_layers is {layers}; name them all")
        windows = [window if kind == "sliding_attention" else None for kind in kinds[:layers]]
        self.written["layer_types"] = [_kind(bool(each)) for each in windows]
        return windows


def _kind(slides: bool) -> str:
    return "sliding_attention" if slides else "full_attention"
