"""LoRA, frozen weights and quantised weights, as changes to a model's parameter table. Imports no torch."""

from __future__ import annotations

import contextlib
import difflib
import fnmatch
import functools
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from packtrain_models.config import ModelConfig
from packtrain_models.errors import ModelError
from packtrain_models.parameters import TensorSpec, embedding_lora_names, lora_names, new_rows_name
from packtrain_models.placement import WHOLE_FOR_VOCABULARY, WHOLE_WITHIN_LAYERS, by_expert, cut_along
from packtrain_models.quantization import Quantization

PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")  # LLaMA's
ALL_LINEAR = ("all", "all-linear")


def kind_of(module: str) -> str:
    """Return the last part of a module's name, such as `q_proj`."""
    return module.rpartition(".")[2]


def vocabulary_modules(config: ModelConfig) -> tuple[str, str]:
    """Return the module names of the embeddings and of the output layer.

    Each can have LoRA of its own, even where the two share one tied table.
    """
    return config.embedding.removesuffix(".weight"), config.architecture.output.removesuffix(".weight")


def pair_names(config: ModelConfig, module: str) -> tuple[str, str]:
    """Return the names of this module's LoRA matrices A and B, as PEFT spells them."""
    return (embedding_lora_names if module == vocabulary_modules(config)[0] else lora_names)(module)


def ends_with(module: str, ending: str) -> bool:
    """Whether the last dot-separated parts of the module's name are `ending`."""
    return f".{module}".endswith(f".{ending}")


def projections(config: ModelConfig, targets: Collection[str] = ()) -> list[str]:
    """Return the Hugging Face names of the modules that match these LoRA targets.

    Without targets, those are all linear layers in the blocks.

    As in PEFT, a target is the ending of a name, or else a regular expression for a whole one.
    """
    in_blocks = [*_projections_in_the_tower(config), *config.architecture.projections]
    modules = [*in_blocks, *vocabulary_modules(config)]
    stacks = [module for module in in_blocks if module.endswith(".gate_up_proj") and is_expert_stack(config, module)]
    halves = {"gate_proj", "up_proj"} if stacks and {"gate_proj", "up_proj"} <= set(targets) else set()
    chosen = set(stacks if halves else ())
    for target in targets or ALL_LINEAR[:1]:
        found = in_blocks if target in ALL_LINEAR else [name for name in modules if ends_with(name, target)]
        with contextlib.suppress(re.error):
            found = found or [name for name in modules if re.fullmatch(target, name)]
        if not found and target not in halves:
            known = ", ".join(dict.fromkeys(map(kind_of, modules)))
            raise ModelError(f"targets has {target}, but this model's linear layers are {known}")
        chosen.update(found)
    return [module for module in modules if module in chosen]


def _projections_in_the_tower(config: ModelConfig) -> list[str]:
    """Return the vision tower's linear layers, if it trains. A projector that trains does so in full."""
    vision = config.vision
    if not vision or vision.trains != "all":
        return []
    return [module for module in vision.projections if f"{module}.weight" not in vision.projector]


def adapted_projections(config: ModelConfig) -> list[str]:
    """Return the names of the modules that have LoRA in this config's parameter table."""
    modules = *_projections_in_the_tower(config), *config.architecture.projections, *vocabulary_modules(config)
    return [module for module in modules if pair_names(config, module)[0] in config.parameters]


def tensors_of_modules(config: ModelConfig, endings: Sequence[str]) -> list[str]:
    """Return the tensors inside the modules whose names have these endings, as for PEFT's `modules_to_save`.

    A tied table counts as a tensor of both the embeddings and the output layer.
    """
    names = {name: name for name in config.base_parameters} | {config.architecture.output: config.output}
    tensors = []
    for ending in endings:
        found = [tensor for name, tensor in names.items() if f".{ending}." in f".{name}"]
        if not found:
            near = difflib.get_close_matches(ending, {kind_of(name.rpartition(".")[0]) for name in names}, 3, cutoff=0)
            raise ModelError(f"modules_to_save has {ending}, which is no module; the nearest are {', '.join(near)}")
        tensors += [name for name in found if not config.base_parameters[name].buffer]
    return list(dict.fromkeys(tensors))


def is_expert_stack(config: ModelConfig, module: str) -> bool:
    """Whether this LoRA target is a stack of experts' matrices, which is a tensor itself and has no `.weight`."""
    return module in config.base_parameters


def weight_name(config: ModelConfig, module: str) -> str:
    """Return the name that this module's weight has in the parameter table."""
    if module == vocabulary_modules(config)[1]:
        return config.output
    return module if is_expert_stack(config, module) else f"{module}.weight"


def weight_of(config: ModelConfig, module: str) -> TensorSpec:
    return config.parameters[weight_name(config, module)]


def is_transposed(config: ModelConfig, module: str) -> bool:
    """Whether this module's weight is stored as [inputs, outputs]."""
    return config.architecture.projections.get(module, module == vocabulary_modules(config)[0])


def projection_shape(config: ModelConfig, module: str) -> tuple[int, int]:
    """Return the numbers of this module's outputs and inputs, whichever way round its weight is stored."""
    rows, columns = weight_of(config, module).shape[-2:]
    return (columns, rows) if is_transposed(config, module) else (rows, columns)


def with_lora(
    config: ModelConfig,
    modules: Sequence[str],
    rank: int,
    scale: float,
    in_full: Collection[str] = (),
    exceptions: Mapping[str, tuple[int, float]] = {},
) -> ModelConfig:
    """Add a pair of LoRA matrices to each of these modules, and freeze every base tensor that is not in `in_full`.

    The matrix on the side that tensor parallelism splits is split like the base weight, and the other is replicated.
    Each expert has a pair of its own. `exceptions` has the rank and the scale of any module that differs.
    """
    table = {name: config.parameters[name].frozen() for name in config.base_parameters if name not in in_full}
    for module in modules:
        module_rank = exceptions[module][0] if module in exceptions else rank
        if module in vocabulary_modules(config):
            table |= _vocabulary_pair(config, module, module_rank)
            continue
        weight = weight_of(config, module)
        outputs, inputs = projection_shape(config, module)
        experts = weight.shape[:-2]
        replicated = by_expert(WHOLE_WITHIN_LAYERS) if experts else WHOLE_WITHIN_LAYERS
        is_row_parallel = any(cut.dim == len(weight.shape) - 1 for cut in weight.placement.cuts)
        placement_a = weight.placement if is_row_parallel else replicated
        placement_b = replicated if is_row_parallel else weight.placement
        spec_in_layer = functools.partial(TensorSpec, layer=weight.layer, used_share=weight.used_share)
        name_a, name_b = lora_names(module)
        table[name_a] = spec_in_layer((*experts, module_rank, inputs), placement_a, initial="uniform")
        table[name_b] = spec_in_layer((*experts, outputs, module_rank), placement_b, initial="zeros")
    scales = tuple((module, module_scale) for module, (_, module_scale) in exceptions.items() if module_scale != scale)
    return replace(config.with_changes(table), lora_scale=scale, other_lora_scales=scales)


def _vocabulary_pair(config: ModelConfig, module: str, rank: int) -> dict[str, TensorSpec]:
    """Return the table's entries for LoRA on the embeddings or on the output layer.

    They are initialised as in PEFT, where the embeddings' A is zero and their B has a standard deviation of 1.
    """
    if module == vocabulary_modules(config)[0]:
        a = TensorSpec((rank, config.vocab_size), cut_along(1), "input", "zeros")
        b = TensorSpec((weight_of(config, module).shape[1], rank), WHOLE_WITHIN_LAYERS, "input", spread=1.0)
    else:
        a = TensorSpec((rank, weight_of(config, module).shape[1]), WHOLE_WITHIN_LAYERS, initial="uniform")
        b = TensorSpec((config.vocab_size, rank), cut_along(0), initial="zeros")
    return dict(zip(pair_names(config, module), (a, b), strict=True))


def with_quantized(config: ModelConfig, modules: Iterable[str], quantization: Quantization) -> ModelConfig:
    """Keep the matrices of these modules in this format, except for those that train."""
    specs = {name: config.parameters[name] for name in (weight_name(config, module) for module in modules)}
    frozen = {name: spec for name, spec in specs.items() if not spec.trains}
    return config.with_changes({name: replace(spec, quantization=quantization) for name, spec in frozen.items()})


def with_frozen(config: ModelConfig, globs: Sequence[str]) -> ModelConfig:
    """Freeze every tensor that one of these globs matches."""
    names = (name for glob in globs for name in tensors_matching(config, glob))
    return config.with_changes({name: config.parameters[name].frozen() for name in names})


def tensors_matching(config: ModelConfig, glob: str) -> list[str]:
    """Return the names of the tensors that the glob matches, and raise `ModelError` if there are none."""
    names = [name for name in config.parameters if matches(name, glob)]
    output = config.architecture.output
    if not names and config.tie_word_embeddings and matches(output, glob):
        raise ModelError(f"{glob} matches no tensor, since this model's {output} is its {config.embedding}; name that")
    if not names:
        near = difflib.get_close_matches(glob.strip("*"), config.parameters, n=3, cutoff=0)
        raise ModelError(f"{glob} matches no tensor; the nearest names are {', '.join(near)}")
    return names


def matches(name: str, glob: str) -> bool:
    """Whether the glob matches the tensor's name, or the name of a module that holds the tensor."""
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
