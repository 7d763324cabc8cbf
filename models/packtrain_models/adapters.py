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
    return module.rpartition(".")[2]


def vocabulary_modules(config: ModelConfig) -> tuple[str, str]:
    """The embeddings' and the output layer's. Each can have LoRA of its own, even where they share one table."""
    return config.embedding.removesuffix(".weight"), config.architecture.output.removesuffix(".weight")


def pair_names(config: ModelConfig, module: str) -> tuple[str, str]:
    return (embedding_lora_names if module == vocabulary_modules(config)[0] else lora_names)(module)


def ends_with(module: str, ending: str) -> bool:
    return f".{module}".endswith(f".{ending}")


def projections(config: ModelConfig, targets: Collection[str] = ()) -> list[str]:
    """The Hugging Face names of the modules that these targets mean; without any, the linear layers in the blocks.

    As in PEFT, a target is the ending of a name, or else a regular expression for a whole one.
    """
    in_blocks = list(config.architecture.projections)
    modules = [*in_blocks, *vocabulary_modules(config)]
    stacks = [module for module in in_blocks if module.endswith(".gate_up_proj") and is_of_experts(config, module)]
    halves = {"gate_proj", "up_proj"} if stacks and {"gate_proj", "up_proj"} <= set(targets) else set()
    chosen = set(stacks if halves else ())
    for target in targets or ALL_LINEAR[:1]:
        found = in_blocks if target in ALL_LINEAR else [each for each in modules if ends_with(each, target)]
        with contextlib.suppress(re.error):
            found = found or [each for each in modules if re.fullmatch(target, each)]
        if not found and target not in halves:
            known = ", ".join(dict.fromkeys(map(kind_of, modules)))
            raise ModelError(f"targets has {target}, but this model's linear layers are {known}")
        chosen.update(found)
    return [module for module in modules if module in chosen]


def adapted_projections(config: ModelConfig) -> list[str]:
    modules = *config.architecture.projections, *vocabulary_modules(config)
    return [module for module in modules if pair_names(config, module)[0] in config.parameters]


def tensors_of_modules(config: ModelConfig, endings: Sequence[str]) -> list[str]:
    """Those within the modules whose names end so. Both modules of a tied table have that one."""
    names = {name: name for name in config.base_parameters} | {config.architecture.output: config.output}
    tensors = []
    for ending in endings:
        found = [tensor for name, tensor in names.items() if f".{ending}." in f".{name}"]
        if not found:
            near = difflib.get_close_matches(ending, {kind_of(name.rpartition(".")[0]) for name in names}, 3, cutoff=0)
            raise ModelError(f"modules_to_save has {ending}, which is no module; the nearest are {', '.join(near)}")
        tensors += [name for name in found if not config.base_parameters[name].buffer]
    return list(dict.fromkeys(tensors))


def is_of_experts(config: ModelConfig, module: str) -> bool:
    return module in config.base_parameters


def weight_name(config: ModelConfig, module: str) -> str:
    if module == vocabulary_modules(config)[1]:
        return config.output
    return module if is_of_experts(config, module) else f"{module}.weight"


def weight_of(config: ModelConfig, module: str) -> TensorSpec:
    return config.parameters[weight_name(config, module)]


def is_transposed(config: ModelConfig, module: str) -> bool:
    """Whether its weight is stored as [inputs, outputs]."""
    return config.architecture.projections.get(module, module == vocabulary_modules(config)[0])


def projection_shape(config: ModelConfig, module: str) -> tuple[int, int]:
    """Its outputs and its inputs."""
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
    """The model's own tensors frozen but for those that train `in_full`, and a pair of matrices for each module.

    The matrix on the side that tensor parallelism splits is split alike. Every rank holds the other whole.
    Each expert has a pair of its own. `exceptions` has the rank and the scale of any module that differs.
    """
    table = {name: config.parameters[name].frozen() for name in config.base_parameters if name not in in_full}
    for module in modules:
        own_rank = exceptions[module][0] if module in exceptions else rank
        if module in vocabulary_modules(config):
            table |= _vocabulary_pair(config, module, own_rank)
            continue
        weight = weight_of(config, module)
        outputs, inputs = projection_shape(config, module)
        experts = weight.shape[:-2]
        whole = by_expert(WHOLE_WITHIN_LAYERS) if experts else WHOLE_WITHIN_LAYERS
        is_row_parallel = any(cut.dim == len(weight.shape) - 1 for cut in weight.placement.cuts)
        placement_a = weight.placement if is_row_parallel else whole
        placement_b = whole if is_row_parallel else weight.placement
        alike = functools.partial(TensorSpec, layer=weight.layer, used_share=weight.used_share)
        name_a, name_b = lora_names(module)
        table[name_a] = alike((*experts, own_rank, inputs), placement_a, initial="uniform")
        table[name_b] = alike((*experts, outputs, own_rank), placement_b, initial="zeros")
    scales = tuple((module, own) for module, (_, own) in exceptions.items() if own != scale)
    return replace(config.with_changes(table), lora_scale=scale, other_lora_scales=scales)


def _vocabulary_pair(config: ModelConfig, module: str, rank: int) -> dict[str, TensorSpec]:
    """They start as in PEFT, where the embeddings' A is zero and their B is drawn with a spread of 1."""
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
    names = (name for glob in globs for name in tensors_matching(config, glob))
    return config.with_changes({name: config.parameters[name].frozen() for name in names})


def tensors_matching(config: ModelConfig, glob: str) -> list[str]:
    """Refuses a glob that matches none."""
    names = [name for name in config.parameters if matches(name, glob)]
    output = config.architecture.output
    if not names and config.tie_word_embeddings and matches(output, glob):
        raise ModelError(f"{glob} matches no tensor, since this model's {output} is its {config.embedding}; name that")
    if not names:
        near = difflib.get_close_matches(glob.strip("*"), config.parameters, n=3, cutoff=0)
        raise ModelError(f"{glob} matches no tensor; the nearest names are {', '.join(near)}")
    return names


def matches(name: str, glob: str) -> bool:
    """A glob may match a tensor's name, or the name of a module that holds it."""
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
