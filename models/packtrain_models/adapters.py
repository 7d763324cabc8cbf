"""LoRA and frozen weights, as changes to a model's parameter table. Imports no torch."""

from __future__ import annotations

import difflib
import fnmatch
from collections.abc import Collection, Sequence
from dataclasses import replace

from packtrain_models.config import ModelConfig, ModelError
from packtrain_models.parameters import EMBEDDING, NEW_ROWS, OUTPUT, Split, TensorSpec, lora_names

PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")


def projections(config: ModelConfig, kinds: Collection[str] = PROJECTIONS) -> list[str]:
    """The Hugging Face names of the modules."""
    modules = (name.removesuffix(".weight") for name in config.base_parameters if name.endswith(".weight"))
    return [module for module in modules if module.rpartition(".")[2] in kinds]


def with_lora(config: ModelConfig, modules: Sequence[str], rank: int, scale: float) -> ModelConfig:
    """The model's own tensors frozen, and a pair of matrices for each of these projections.

    The matrix on the side that tensor parallelism splits is split alike. Every rank holds the other whole.
    """
    table = {name: config.parameters[name].frozen() for name in config.base_parameters}
    for module in modules:
        weight, (name_a, name_b) = table[f"{module}.weight"], lora_names(module)
        by_columns = weight.split in (Split.QUERY_COLUMNS, Split.MLP_COLUMNS)
        splits = (weight.split, Split.WHOLE_FOR_HEADS) if by_columns else (Split.WHOLE_FOR_HEADS, weight.split)
        table[name_a] = TensorSpec((rank, weight.shape[1]), splits[0], weight.layer, initial="uniform")
        table[name_b] = TensorSpec((weight.shape[0], rank), splits[1], weight.layer, initial="zeros")
    return replace(config, lora_scale=scale, parameter_changes=(*config.parameter_changes, *table.items()))


def with_frozen(config: ModelConfig, globs: Sequence[str]) -> ModelConfig:
    """A glob may match a tensor's name, or the name of a module that holds it."""
    frozen: dict[str, TensorSpec] = {}
    for glob in globs:
        names = [name for name in config.parameters if _matches(name, glob)]
        if not names and config.tie_word_embeddings and _matches(OUTPUT, glob):
            raise ModelError(f"{glob} matches no tensor, since this model's {OUTPUT} is its {EMBEDDING}; name that")
        if not names:
            near = difflib.get_close_matches(glob.strip("*"), config.parameters, n=3, cutoff=0)
            raise ModelError(f"{glob} matches no tensor; the nearest names are {', '.join(near)}")
        frozen |= {name: config.parameters[name].frozen() for name in names}
    return replace(config, parameter_changes=(*config.parameter_changes, *frozen.items()))


def _matches(name: str, glob: str) -> bool:
    return fnmatch.fnmatchcase(name, glob) or fnmatch.fnmatchcase(name, f"{glob}.*")


def with_new_rows(config: ModelConfig) -> ModelConfig:
    """Where a table over the vocabulary is frozen, its new tokens' rows become a tensor of their own, which trains."""
    shape = len(config.new_tokens), config.hidden_size
    rows = (
        (name, TensorSpec(shape, Split.WHOLE_FOR_VOCABULARY, config.parameters[table].layer))
        for table, name in NEW_ROWS.items()
        if config.new_tokens and table in config.parameters and not config.parameters[table].trains
    )
    return replace(config, parameter_changes=(*config.parameter_changes, *rows))
