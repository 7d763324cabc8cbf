"""The families of models, by Transformers' `model_type`. docs/guides/adding-a-family.md describes how to add one."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from packtrain_models.config import ModelConfig
from packtrain_models.errors import ModelError
from packtrain_models.families import gemma3, llama, ministral3, moe, olmo, phi3
from packtrain_models.family import Family

FAMILIES: dict[str, Family] = {
    **llama.FAMILIES,
    **gemma3.FAMILIES,
    **phi3.FAMILIES,
    **olmo.FAMILIES,
    **ministral3.FAMILIES,
    **moe.FAMILIES,
}


def family_of(raw: Mapping[str, Any], implementation: str = "auto") -> Family:
    """`implementation` is as the recipe's `model.implementation`."""
    model_type = raw.get("model_type", "llama")
    native = FAMILIES.get(model_type) if isinstance(model_type, str) else None
    if native and implementation != "transformers":
        return native
    if implementation == "native":
        raise ModelError(
            f"model_type {model_type!r} is not implemented natively, as {', '.join(FAMILIES)} are; remove "
            "model.implementation"
        )
    from packtrain_models.from_transformers.family import TransformersFamily

    return TransformersFamily()


def read_config(raw: Mapping[str, Any], implementation: str = "auto") -> ModelConfig:
    """From a text model's config of Transformers 4 or 5."""
    return family_of(raw, implementation).read(raw)
