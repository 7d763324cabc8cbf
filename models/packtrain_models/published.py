"""Configs as they are published: the text model's inside a multimodal one, and weights that are stored quantised."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from packtrain_models.errors import ModelError

_WIDENED = ("fp8", "fbgemm_fp8", "mxfp4")


def quantization_of(raw: Mapping[str, Any]) -> Mapping[str, Any]:
    stated = raw.get("quantization_config") or {}
    if not isinstance(stated, Mapping):
        raise ModelError(f"quantization_config is {stated!r}; it must be a mapping")
    return stated


def is_in_four_bits(quantization: Mapping[str, Any]) -> bool:
    return quantization.get("quant_method", "bitsandbytes") == "bitsandbytes" and bool(quantization.get("load_in_4bit"))


def without_quantization(raw: Mapping[str, Any]) -> dict[str, Any]:
    """The config of the widened weights."""
    stated = quantization_of(raw)
    is_widened = stated.get("quant_method") in _WIDENED or stated.get("format") == "float-quantized"
    if stated and not is_widened and not is_in_four_bits(stated):
        raise ModelError(
            f"quantization_config has quant_method {stated.get('quant_method')!r}, which is not implemented; use "
            "weights that are not quantised, or are in FP8, MXFP4 or bitsandbytes' four bits"
        )
    return {key: value for key, value in raw.items() if key != "quantization_config"}


def is_multimodal(raw: Mapping[str, Any]) -> bool:
    return isinstance(raw.get("text_config"), Mapping)


def text_config(raw: Mapping[str, Any]) -> dict[str, Any]:
    """That of the model that is trained. Transformers knows what a multimodal config leaves unsaid of it."""
    if not is_multimodal(raw):
        return dict(raw)
    from packtrain_models.from_transformers.skeleton import transformers_config

    whole = transformers_config(raw)
    text = whole.get_text_config()
    is_tied = getattr(whole, "tie_word_embeddings", getattr(text, "tie_word_embeddings", False))
    stated = {key: value for key, value in raw["text_config"].items() if key != "architectures"}
    return stated | {"model_type": text.model_type, "tie_word_embeddings": is_tied}


def around_text_config(published: Mapping[str, Any], text: Mapping[str, Any]) -> dict[str, Any]:
    """The multimodal config with the trained text model's in its place."""
    shared = ("tie_word_embeddings", "dtype", "torch_dtype", *({"vocab_size"} & published.keys()))
    inner = {key: value for key, value in text.items() if key != "architectures"}
    return without_quantization(published) | {key: text[key] for key in shared if key in text} | {"text_config": inner}
