"""What a user is told of `moe.balance` before training."""

from __future__ import annotations

import warnings

from packtrain.recipe.recipe import Recipe
from packtrain_models.balancing import biases_without_a_place
from packtrain_models.config import ModelConfig


class UnexportableBias(UserWarning):
    pass


def check_balance(recipe: Recipe, config: ModelConfig) -> None:
    if biases_without_a_place(config):
        warnings.warn(
            f"moe.balance is bias, but model_type {config.model_type} has no place for a router's bias. Checkpoints "
            "keep it, and an export will choose its experts without it; moe.balance=global exports whole",
            UnexportableBias,
            stacklevel=1,
        )
    elif recipe.moe.balance == "bias" and recipe.lora:
        warnings.warn(
            "moe.balance is bias, which a merged export keeps and an adapter cannot", UnexportableBias, stacklevel=1
        )
