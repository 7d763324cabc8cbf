"""What a published config's `quantization_config` says of the weights beside it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from packtrain_models.errors import ModelError
from packtrain_models.nf4 import NF4
from packtrain_models.quantization import Quantization

READABLE_FORMATS = "weights that are not quantised, or are in FP8, MXFP4 or bitsandbytes' four bits"
_SMALL_FLOATS = ("fp8", "fbgemm_fp8", "mxfp4")


def quantization_config(raw: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the config's `quantization_config`, which is empty for weights that are not quantised."""
    stated = raw.get("quantization_config") or {}
    if not isinstance(stated, Mapping):
        raise ModelError(f"quantization_config is {stated!r}; it must be a mapping")
    return stated


def _is_bitsandbytes(stated: Mapping[str, Any]) -> bool:
    return stated.get("quant_method", "bitsandbytes") == "bitsandbytes" and bool(stated.get("load_in_4bit"))


def published_quantization(raw: Mapping[str, Any]) -> Quantization | None:
    """Return the format of the stored matrices, if it is one that a rank can keep them in."""
    stated = quantization_config(raw)
    return NF4 if _is_bitsandbytes(stated) and stated.get("bnb_4bit_quant_type") == "nf4" else None


def without_quantization(raw: Mapping[str, Any]) -> dict[str, Any]:
    """Return the config of the decoded weights. A format that cannot be decoded is refused."""
    stated = quantization_config(raw)
    has_small_floats = stated.get("quant_method") in _SMALL_FLOATS or stated.get("format") == "float-quantized"
    if stated and not has_small_floats and not _is_bitsandbytes(stated):
        raise ModelError(
            f"quantization_config has quant_method {stated.get('quant_method')!r}, which is not implemented; use "
            f"{READABLE_FORMATS}"
        )
    return {key: value for key, value in raw.items() if key != "quantization_config"}
