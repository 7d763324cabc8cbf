"""The text model's config inside the published config of a multimodal model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from packtrain_models.stored.quantization_config import without_quantization

_FLAT = ("qwen2_vl", "qwen2_5_vl")  # their published configs have the text model's keys at the top
_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "vocab_size")


def is_multimodal(raw: Mapping[str, Any]) -> bool:
    return isinstance(raw.get("text_config"), Mapping) or raw.get("model_type") in _FLAT


def text_config(raw: Mapping[str, Any]) -> dict[str, Any]:
    """Return the config of the text model, which is the one that is trained.

    Transformers supplies the settings that a multimodal config leaves unstated.
    """
    if not is_multimodal(raw):
        return dict(raw)
    from packtrain_models.from_transformers.skeleton import transformers_config

    multimodal = transformers_config(raw)
    text = multimodal.get_text_config()
    is_tied = getattr(multimodal, "tie_word_embeddings", getattr(text, "tie_word_embeddings", False))
    stated = {key: value for key, value in (raw.get("text_config") or text.to_dict()).items() if key != "architectures"}
    if text.model_type in ("llama", "mistral"):  # LLaVA's configs leave out the sizes of the 7B models
        stated = {key: getattr(text, key) for key in _SIZES} | stated
    return stated | {"model_type": text.model_type, "tie_word_embeddings": is_tied}


def whole_config(published: Mapping[str, Any]) -> dict[str, Any]:
    """Return the config from which a multimodal model's tower is built."""
    return {key: value for key, value in without_quantization(published).items() if key != "auto_map"}


def around_text_config(published: Mapping[str, Any], text: Mapping[str, Any]) -> dict[str, Any]:
    """Return the published multimodal config, with the trained text model's config in the place of the original."""
    shared = ("tie_word_embeddings", "dtype", "torch_dtype", *({"vocab_size"} & published.keys()))
    inner = {key: value for key, value in text.items() if key != "architectures"}
    return without_quantization(published) | {key: text[key] for key in shared if key in text} | {"text_config": inner}
