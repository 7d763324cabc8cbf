"""A narrow and shallow copy of an image-text model's config. Its patches stay as they are, so its processor fits it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from packtrain_models.errors import ModelError
from packtrain_models.from_transformers.shrinking import VOCABULARY, shrunk_config
from packtrain_models.from_transformers.skeleton import transformers_config

_TOWER_LAYERS = 3
_TEXT_LAYERS = 4
_HEADS = 2
_INNER = 64


def shrunk_whole_config(raw: Mapping[str, Any], text: Mapping[str, Any]) -> tuple[dict[str, Any], dict[int, int]]:
    """Return the copy's config, and its ids for the special tokens. `text` is the config of the text model."""
    try:
        small_text = shrunk_config(_first_layers(text))
    except ModelError:
        small_text = shrunk_config(text)
    whole = {key: value for key, value in transformers_config(raw).to_dict().items() if not key.startswith("_")}
    tower = whole.get("vision_config")
    if not isinstance(tower, dict):
        raise ModelError("its config has no vision_config, so no shrunk copy of it can be checked; use another model")
    width = "embed_dim" if tower.get("embed_dim") else "hidden_size"
    heads = tower.get("num_attention_heads") or tower.get("num_heads") or _HEADS
    narrow = tower.get(width, 0) * min(heads, _HEADS) // heads
    widths = {tower.get(width): narrow, transformers_config(text).hidden_size: small_text["hidden_size"]}
    tokens = [value for key, value in whole.items() if _is_a_token(key, value)]
    ids = {token: VOCABULARY - 1 - number for number, token in enumerate(dict.fromkeys(tokens))}

    def changed(key: str, value: Any) -> Any:
        if key.endswith("indexes") and isinstance(value, list | tuple):
            return list(range(_TOWER_LAYERS))[-len(value) :] if value else value
        if key == "layer_types" and value:
            return value[-_TOWER_LAYERS:]
        if _is_a_token(key, value):
            return ids.get(value, value)
        if type(value) is not int:
            return value
        for pattern, most in ((r"depth|num_hidden_layers", _TOWER_LAYERS), (r".*heads", _HEADS), ("inter.*", _INNER)):
            if re.fullmatch(pattern, key):
                return min(value, most)
        return widths.get(value, value) if re.search("hidden|_dim|proj", key) and "head_dim" not in key else value

    small_tower = {key: changed(key, value) for key, value in tower.items()} | ({width: narrow} if narrow else {})
    outputs = {"out_hidden_size", *(["hidden_size"] if width == "embed_dim" else [])} & tower.keys()
    small_tower |= dict.fromkeys(outputs, small_text["hidden_size"])
    small = {key: changed(key, value) for key, value in whole.items() if key != "vocab_size"}
    small |= {"audio_config": None} if small.get("audio_config") else {}
    is_tied = bool(small_text.get("tie_word_embeddings"))
    return small | {"text_config": small_text, "vision_config": small_tower, "tie_word_embeddings": is_tied}, ids


def _is_a_token(key: str, value: Any) -> bool:
    return type(value) is int and key.endswith(("token_id", "token_index")) and not key.startswith("pad")


def _first_layers(text: Mapping[str, Any]) -> dict[str, Any]:
    """Return the text model's config with only its first few layers, among which is one of each kind."""
    config = transformers_config(text)
    kinds = list(getattr(config, "layer_types", None) or [None])
    layers = config.num_hidden_layers
    count = min(max(_TEXT_LAYERS, *(kinds.index(kind) + 1 for kind in kinds)), layers)
    cut = {
        key: value[:count] if isinstance(value, list) and len(value) == layers else value for key, value in text.items()
    }
    if by_layer := text.get("per_layer_config"):
        cut["per_layer_config"] = {number: each for number, each in by_layer.items() if int(number) < count}
    return (
        cut
        | {"num_hidden_layers": count}
        | {key: 0 for key in ("num_kv_shared_layers",) if count < layers and key in cut}
    )
