"""Clearing the global state in which DeepSpeed keeps a model and its process groups."""

from __future__ import annotations

import inspect

import deepspeed
from deepspeed.runtime.zero import parameter_offload, partitioned_param_coordinator, utils
from deepspeed.utils import groups

from packtrain.trainer.deepspeed.overrides import replace_attribute


def reset_deepspeed() -> None:
    """Let go of the last engine's model and groups, so that the next engine can have another layout.

    Its peers may be new processes, so all that ZeRO-3 compares between ranks must be as it is in a new process.
    """
    parameter_offload.FWD_MODULE_STACK.clear()  # a forward pass that was cut short leaves its modules here
    for name in ("mpu", "_WORLD_GROUP"):
        replace_attribute(groups, name, None)
    for name in ("num_persisted_parameters", "num_persisted_elements", "param_id"):
        replace_attribute(deepspeed.zero.Init, name, 0)
    # The counter that numbers the modules is a parameter's default value.
    register = parameter_offload.DeepSpeedZeRoOffload._register_deepspeed_module
    inspect.signature(register).parameters["count"].default[0] = 0
    # This check is a collective, and is switched off under tensor parallelism.
    comparison = utils.assert_ints_same_as_other_ranks
    replace_attribute(partitioned_param_coordinator, "assert_ints_same_as_other_ranks", comparison)
