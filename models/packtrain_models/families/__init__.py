"""The families of models, by Transformers' `model_type`. docs/guides/adding-a-family.md describes how to add one."""

from __future__ import annotations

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
