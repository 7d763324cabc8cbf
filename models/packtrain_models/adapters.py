"""LoRA and frozen weights, as changes to a model's parameter table. Imports no torch."""

from __future__ import annotations

import difflib
import fnmatch
import functools
from collections.abc import Collection, Sequence
from dataclasses import replace

from packtrain_models.config import ModelConfig
from packtrain_models.errors import ModelError
from packtrain_models.parameters import TensorSpec, lora_names, new_rows_name
from packtrain_models.placement import WHOLE_FOR_VOCABULARY, WHOLE_WITHIN_LAYERS, by_expert

PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")  # LLaMA's


def kind_of(module: str) -> str:
    return module.rpartition(".")[2]


def projections(config: ModelConfig, kinds: Collection[str] = ()) -> list[str]:
    """The Hugging Face names of the linear layers in the model's blocks: those of these kinds, or all."""
    modules = config.architecture.projections
    known = list(dict.fromkeys(map(kind_of, modules)))
    halves = {"gate_proj", "up_proj"}
    if halves <= set(kinds) and any(
        module.endswith(".gate_up_proj") and is_of_experts(config, module) for module in modules
    ):
        kinds = [*(kind for kind in kinds if kind in known or kind not in halves), "gate_up_proj"]
    if unknown := [kind for kind in kinds if kind not in known]:
        raise ModelError(f"targets has {unknown[0]}, but this model's linear layers are {', '.join(known)}")
    return [module for module in modules if not kinds or kind_of(module) in kinds]


def adapted_projections(config: ModelConfig) -> list[str]:
    return [module for module in projections(config) if lora_names(module)[0] in config.parameters]


def is_of_experts(config: ModelConfig, module: str) -> bool:
    return module in config.base_parameters


def weight_of(config: ModelConfig, module: str) -> TensorSpec:
    return config.parameters[module if is_of_experts(config, module) else f"{module}.weight"]


def projection_shape(config: ModelConfig, module: str) -> tuple[int, int]:
    """Its outputs and its inputs."""
    rows, columns = weight_of(config, module).shape[-2:]
    return (columns, rows) if config.architecture.projections[module] else (rows, columns)


def with_lora(config: ModelConfig, modules: Sequence[str], rank: int, scale: float) -> ModelConfig:
    """The model's own tensors frozen, and a pair of matrices for each of these projections.

    The matrix on the side that tensor parallelism splits is split alike. Every rank holds the other whole.
    Each expert has a pair of its own.
    """
    table = {name: config.parameters[name].frozen() for name in config.base_parameters}
    for module in modules:
        weight = weight_of(config, module)
        outputs, inputs = projection_shape(config, module)
        experts = weight.shape[:-2]
        whole = by_expert(WHOLE_WITHIN_LAYERS) if experts else WHOLE_WITHIN_LAYERS
        is_row_parallel = any(cut.dim == len(weight.shape) - 1 for cut in weight.placement.cuts)
        placement_a = weight.placement if is_row_parallel else whole
        placement_b = whole if is_row_parallel else weight.placement
        alike = functools.partial(TensorSpec, layer=weight.layer, used_share=weight.used_share)
        name_a, name_b = lora_names(module)
        table[name_a] = alike((*experts, rank, inputs), placement_a, initial="uniform")
        table[name_b] = alike((*experts, outputs, rank), placement_b, initial="zeros")
    return replace(config.with_changes(table), lora_scale=scale)


def with_frozen(config: ModelConfig, globs: Sequence[str]) -> ModelConfig:
    """A glob may match a tensor's name, or the name of a module that holds it."""
    frozen: dict[str, TensorSpec] = {}
    for glob in globs:
        names = [name for name in config.parameters if _matches(name, glob)]
        output = config.architecture.output
        if not names and config.tie_word_embeddings and _matches(output, glob):
            raise ModelError(
                f"{glob} matches no tensor, since this model's {output} is its {config.embedding}; name that"
            )
        if not names:
            near = difflib.get_close_matches(glob.strip("*"), config.parameters, n=3, cutoff=0)
            raise ModelError(f"{glob} matches no tensor; the nearest names are {', '.join(near)}")
        frozen |= {name: config.parameters[name].frozen() for name in names}
    return config.with_changes(frozen)


def _matches(name: str, glob: str) -> bool:
    return fnmatch.fnmatchcase(name, glob) or fnmatch.fnmatchcase(name, f"{glob}.*")


def with_new_rows(config: ModelConfig) -> ModelConfig:
    """Where a table over the vocabulary is frozen, its new tokens' rows become a tensor of their own, which trains."""
    rows = {}
    for name in config.vocabulary_tables if config.new_tokens else ():
        table = config.parameters[name]
        if not table.trains:
            shape = len(config.new_tokens), table.shape[1]
            rows[new_rows_name(name)] = TensorSpec(shape, WHOLE_FOR_VOCABULARY, table.layer)
    return config.with_changes(rows)
