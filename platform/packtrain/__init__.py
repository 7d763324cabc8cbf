"""Packtrain: the recipe decides the result; the cluster only decides how fast.

Names load on first use, so that importing the package costs nothing.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from packtrain.errors import InputError, RunError, StopRun

if TYPE_CHECKING:
    from packtrain.plugins.objectives import Scorer
    from packtrain.plugins.own_optimizer import Optimizer
    from packtrain.recipe.recipe import Recipe
    from packtrain.sdk.run import Run
    from packtrain.sdk.submitting import attach, submit
    from packtrain.sdk.trainer import Trainer
    from packtrain.sdk.training import train
    from packtrain.trainer.objectives.objective import Loss, Objective, Outputs

__all__ = [
    "InputError",
    "Loss",
    "Objective",
    "Optimizer",
    "Outputs",
    "Recipe",
    "Run",
    "RunError",
    "Scorer",
    "StopRun",
    "Trainer",
    "attach",
    "submit",
    "train",
]
_MODULES = {"Recipe": "recipe.recipe", "Run": "sdk.run", "train": "sdk.training", "Optimizer": "plugins.own_optimizer"}
_MODULES |= {"Trainer": "sdk.trainer", "Scorer": "plugins.objectives"}
_MODULES |= dict.fromkeys(("attach", "submit"), "sdk.submitting")
_MODULES |= dict.fromkeys(("Loss", "Objective", "Outputs"), "trainer.objectives.objective")


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'packtrain' has no attribute {name!r}")
    return getattr(importlib.import_module(f"packtrain.{_MODULES[name]}"), name)
