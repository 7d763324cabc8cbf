"""The families of models, by Transformers' `model_type`. docs/guides/adding-a-family.md describes how to add one."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from packtrain_models.config import ModelConfig
from packtrain_models.errors import ModelError
from packtrain_models.families import gemma3, llama
from packtrain_models.family import Family

FAMILIES: dict[str, Family] = {
    **llama.FAMILIES,
    **gemma3.FAMILIES,
}


def family_of(raw: Mapping[str, Any]) -> Family:
    model_type = raw.get("model_type", "llama")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise ModelError(f"model_type {model_type!r} is not implemented; use one of {', '.join(FAMILIES)}")
    return FAMILIES[model_type]


def read_config(raw: Mapping[str, Any]) -> ModelConfig:
    """From a config of Transformers 4 or 5."""
    return family_of(raw).read(raw)
