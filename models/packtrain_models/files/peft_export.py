"""Describing a trained adapter in PEFT's terms. Imports no torch."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from packtrain_models.adapters import (
    adapted_projections,
    is_expert_stack,
    kind_of,
    pair_names,
    vocabulary_modules,
    weight_name,
)
from packtrain_models.config import ModelConfig
from packtrain_models.files.peft_experts import names_in_peft
from packtrain_models.files.peft_settings import lora_divisor, multimodal_name
from packtrain_models.parameters import is_adapter, new_rows_name


def modules_in_full(config: ModelConfig) -> list[str]:
    """Return the outermost modules that hold a tensor of the base model which training changes."""
    biases = {router.bias for router in config.routers if config.balance == "bias"}
    changed = (name for name in config.base_parameters if config.parameters[name].trains or name in biases)
    owners = {name.rpartition(".")[0]: None for name in changed}
    if config.tie_word_embeddings and config.output_trains:
        owners[vocabulary_modules(config)[1]] = None
    return [owner for owner in owners if not any(owner.startswith(f"{other}.") for other in owners)]


def adapter_contents(config: ModelConfig) -> dict[str, str]:
    """Map the name of each tensor in PEFT's file, without the prefix, to its name in the parameter table."""
    adapted = adapted_projections(config)
    renamed = names_in_peft([module for module in adapted if is_expert_stack(config, module)])
    contents = {renamed.get(name, name): name for name in config.parameters if is_adapter(name)}
    contents |= {name: name for name in config.added_parameters if config.parameters[name].trains}
    for module in modules_in_full(config):
        contents |= {name: name for name in config.base_parameters if name.startswith(f"{module}.")}
        contents |= {f"{module}.weight": config.output} if module == vocabulary_modules(config)[1] else {}
    tables = (module for module in vocabulary_modules(config) if module in adapted)
    return contents | {f"{module}.base_layer.weight": weight_name(config, module) for module in tables}


def describe_adapter(
    config: ModelConfig,
    is_multimodal: bool = False,
    other_modules: Mapping[str, tuple[int, float]] = {},
    others_in_full: Sequence[str] = (),
) -> dict[str, Any]:
    """Return the content of adapter_config.json, without its base.

    `other_modules` has the rank and the scale of each adapted module outside the text model.
    """

    def named(modules: Sequence[str]) -> list[str]:
        return [multimodal_name(module, config.vision) if is_multimodal else module for module in modules]

    adapted = adapted_projections(config)
    stacks = [module for module in adapted if is_expert_stack(config, module)]
    modules = [module for module in adapted if module not in stacks]
    kinds = list(dict.fromkeys(map(kind_of, modules)))
    owners = {name.rpartition(".")[0] for name in config.base_parameters} | {*vocabulary_modules(config)}
    # In a model with experts, PEFT would take a short name such as gate_proj to mean theirs too.
    is_by_kind = not config.routers and {owner for owner in owners if kind_of(owner) in kinds} == {*modules}
    ranks_and_scales = (
        (config.parameters[pair_names(config, module_name)[0]].shape[-2], config.scale_of(module_name))
        for module_name in adapted
    )
    sizes = dict(zip(named(adapted), ranks_and_scales, strict=True)) | dict(other_modules)
    in_full = [*named(modules_in_full(config)), *others_in_full]
    tables = [table for table in config.vocabulary_tables if new_rows_name(table) in config.parameters]
    rows = {table.split(".")[-2]: list(config.new_tokens) for table in tables}
    return {
        "peft_type": "LORA",
        **_ranks_and_alphas(sizes, config.lora_is_rank_stabilized),
        "lora_dropout": 0.0 if stacks else config.lora_dropout,  # PEFT refuses to load dropout beside stacks of experts
        "target_modules": kinds if is_by_kind and not is_multimodal else [*named(modules), *other_modules],
        **({"target_parameters": named(stacks)} if stacks else {}),
        **({"fan_in_fan_out": True} if modules and config.architecture.projections.get(modules[0]) else {}),
        **({"modules_to_save": in_full} if in_full else {}),
        **({"ensure_weight_tying": True} if config.tie_word_embeddings and config.output_trains else {}),
        "bias": "none",
        "inference_mode": True,
        **({"trainable_token_indices": rows} if rows else {}),
    }


def _ranks_and_alphas(sizes: Mapping[str, tuple[int, float]], is_rank_stabilized: bool) -> dict[str, Any]:
    """State the most usual rank and alpha, and a pattern for each module that has others."""

    def alpha_of(rank: int, scale: float) -> float:
        alpha = round(float(scale * lora_divisor(rank, is_rank_stabilized)), 12)
        return int(alpha) if alpha.is_integer() else alpha

    usual = Counter(sizes.values()).most_common(1)[0][0]
    others = {re.escape(module): size for module, size in sizes.items() if size != usual}
    patterns = {
        "rank_pattern": {pattern: rank for pattern, (rank, _) in others.items()},
        "alpha_pattern": {pattern: alpha_of(*size) for pattern, size in others.items()},
    }
    stabilized = {"use_rslora": True} if is_rank_stabilized else {}
    return {"r": usual[0], "lora_alpha": alpha_of(*usual), **stabilized, **(patterns if others else {})}
