"""Clearing the global state in which DeepSpeed keeps a model and its process groups."""

from __future__ import annotations

import deepspeed
from deepspeed.runtime.zero import parameter_offload
from deepspeed.utils import groups

from packtrain.trainer.deepspeed.overrides import replace_attribute


def reset_deepspeed() -> None:
    """Let go of the last engine's model and groups, so that the next engine can have another layout."""
    parameter_offload.FWD_MODULE_STACK.clear()  # a forward pass that was cut short leaves its modules here
    for name in ("mpu", "_WORLD_GROUP"):
        replace_attribute(groups, name, None)
    for name in ("num_persisted_parameters", "num_persisted_elements", "param_id"):
        replace_attribute(deepspeed.zero.Init, name, 0)
