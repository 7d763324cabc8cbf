"""Balancing the experts' load, as a change to a model's parameter table. Imports no torch."""

from __future__ import annotations

from dataclasses import replace

from packtrain_models.config import ModelConfig
from packtrain_models.parameters import TensorSpec


def with_balance(config: ModelConfig, balance: str) -> ModelConfig:
    """Add the state that this `moe.balance` needs to the parameter table.

    The state is kept in buffers, and so is a part of every snapshot and checkpoint.
    """
    state = {}
    for router in config.routers if balance in ("global", "bias") else ():
        name = router.bias if balance == "bias" else router.excess_load
        if name not in config.parameters:
            state[name] = TensorSpec((router.experts,), layer=router.layer, initial="zeros").as_a_buffer("F32")
    return replace(config.with_changes(state), balance=balance)


def unexportable_biases(config: ModelConfig) -> list[str]:
    """Return the names of the routing biases that training added, and that the family's files cannot hold."""
    return [router.bias for router in config.routers if router.bias in config.added_buffers]
