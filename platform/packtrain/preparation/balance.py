"""Refusing a way of balancing the experts whose result no export could hold."""

from __future__ import annotations

from packtrain.errors import InputError
from packtrain.recipe.recipe import Recipe
from packtrain_models.balancing import unexportable_biases
from packtrain_models.config import ModelConfig


def check_balance(recipe: Recipe, config: ModelConfig) -> None:
    is_accepted = recipe.moe.accept_export_without_bias or recipe.defaults_version == 1
    if unexportable_biases(config) and not is_accepted:
        raise InputError(
            f"moe.balance is bias, but model_type {config.model_type} has no place for a router's bias, so an export "
            "would choose other experts than were trained. Use moe.balance=global, which exports whole, or set "
            "moe.accept_export_without_bias=true"
        )
