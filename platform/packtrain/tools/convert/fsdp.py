"""Axolotl's settings for FSDP, as a ZeRO stage. Those of FSDP 1 may have `fsdp_` before their names."""

from __future__ import annotations

from typing import Any

from packtrain.tools.convert.conversion import Conversion

_KEYS = {
    "sharding_strategy": "parallel.zero",
    "reshard_after_forward": "parallel.zero",
    "activation_checkpointing": "memory.recompute",
    "offload_params": "memory.offload",
}
WORKED_OUT = {"fsdp": "parallel.zero"} | {
    f"fsdp_config.{prefix}{name}": key for name, key in _KEYS.items() for prefix in ("", "fsdp_")
}
NO_EFFECT = """
    *fsdp_version dp_shard_size dp_replicate_size fsdp_config.*_wrap* fsdp_config.*state_dict_type
    fsdp_config.*cpu_ram_efficient_loading fsdp_config.*limit_all_gathers fsdp_config.*sync_module_states
    fsdp_config.*use_orig_params fsdp_config.*pin_memory fsdp_config.*_prefetch
""".split()  # noqa: SIM905


def convert_sharding(it: Conversion) -> None:
    if not it.get("fsdp") and not any(name.startswith("fsdp_config.") for name in it.settings):
        return

    def stated(name: str) -> Any:
        return it.get(f"fsdp_config.{name}", it.get(f"fsdp_config.fsdp_{name}"))

    strategy = f"{it.get('fsdp')} {stated('sharding_strategy')}".lower()
    keeps_weights = "shard_grad_op" in strategy or "zero2" in strategy or stated("reshard_after_forward") is False
    it.keys["parallel.zero"] = 0 if "no_shard" in strategy else 2 if keeps_weights else 3
    if stated("activation_checkpointing"):
        it.keys["memory.recompute"] = "full"
    if stated("offload_params") or "offload" in strategy:
        it.keys["memory.offload"] = True
