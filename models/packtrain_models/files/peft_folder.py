"""LoRA adapters in PEFT's format: reading their settings, and describing our own. Imports no torch."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from packtrain_models.adapters import (
    adapted_projections,
    is_of_experts,
    kind_of,
    pair_names,
    projection_shape,
    projections,
    tensors_of_modules,
    vocabulary_modules,
    weight_name,
    weight_of,
)
from packtrain_models.config import ModelConfig
from packtrain_models.errors import ModelError
from packtrain_models.files.hf_folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS, PEFT_PREFIX, read_json
from packtrain_models.files.stored import Readable, Stored, text_name
from packtrain_models.parameters import Shape, is_adapter, lora_names, new_rows_name

if TYPE_CHECKING:
    from torch import Tensor

_READ_OR_INERT = {
    "r", "lora_alpha", "use_rslora", "lora_dropout", "trainable_token_indices", "target_modules", "exclude_modules",
    "layers_to_transform", "layers_pattern", "base_model_name_or_path", "revision", "inference_mode", "auto_mapping",
    "peft_version", "megatron_core", "qalora_group_size", "runtime_config", "eva_config", "ensure_weight_tying",
    "fan_in_fan_out", "target_parameters", "modules_to_save",
}  # fmt: skip
# Any other key must be off or empty, or have one of these values. The other initialisations change the base weights.
_ALLOWED = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM",),
    "bias": ("none",),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),
}


@dataclass(frozen=True)
class Adapter:
    modules: list[str]
    rank: int
    alpha: float
    rank_stabilized: bool = False
    dropout: float = 0.0
    in_full: Sequence[str] = ()  # the model's own tensors that train beside it

    @property
    def scale(self) -> float:
        return self.alpha / (math.sqrt(self.rank) if self.rank_stabilized else self.rank)


def read_adapter(folder: Path, config: ModelConfig, knows_new_tokens: bool = True) -> Adapter:
    """Refuses by name any setting or tensor that would be lost."""
    path = folder / ADAPTER_CONFIG
    raw = read_json(path)
    for key, value in raw.items():
        if value and key not in _READ_OR_INERT and value not in _ALLOWED.get(key, ()):
            raise ModelError(
                f"{path} has {key} = {str(value)[:80]}, which is not implemented; merge the adapter into its model "
                "with PEFT, and start a new one from that"
            )
    rank = raw.get("r", 8)
    alpha = raw.get("lora_alpha", 8)
    dropout = raw.get("lora_dropout") or 0
    are_numbers = type(rank) is int and all(type(n) in (int, float) and math.isfinite(n) for n in (alpha, dropout))
    if not are_numbers or min(rank, alpha) <= 0:
        raise ModelError(
            f"{path}: r must be a positive integer, lora_alpha a positive number, and lora_dropout a number"
        )
    shapes = {name: each.shape for name, each in adapter_tensors(folder, config).items()}
    possible = [*projections(config), *vocabulary_modules(config)]
    modules = [module for module in possible if any(name in shapes for name in pair_names(config, module))]
    in_full = _saved_in_full(path, raw, config)
    tables = shapes.keys() & {weight_name(config, module) for module in modules if module in vocabulary_modules(config)}
    needed = {name: config.parameters[name].shape for name in (*in_full, *tables)}
    for module in modules:
        outputs, inputs = projection_shape(config, module)
        experts = weight_of(config, module).shape[:-2]
        needed |= zip(pair_names(config, module), ((*experts, rank, inputs), (*experts, outputs, rank)), strict=True)
    for name, shape in needed.items():
        found = shapes.pop(name, "missing")
        may_grow = config.vocab_size in shape and not knows_new_tokens and found != "missing"
        if found != shape and not may_grow:
            raise ModelError(f"{name} is {found} in {folder}, but this model needs {shape}; use the adapter's own base")
    linear = [each for each in possible if not is_of_experts(config, each) and weight_name(config, each) not in in_full]
    if str(raw.get("target_modules")).lower() == "all-linear":
        linear = [module for module in linear if module not in vocabulary_modules(config)]
    targets = {module for module in linear if _is_a_target(module, raw) or _is_a_target(wrapped(module), raw)}
    targets |= {*_targeted_experts(config, raw)}
    if other := sorted({*modules} ^ targets):
        problem = "has matrices for it, which PEFT would pass over" if other[0] in modules else "has no matrices for it"
        if modules:
            raise ModelError(f"{path} and its weights disagree on {other[0]}: the file {problem}; correct its targets")
    indices = raw.get("trainable_token_indices") or []
    for ids in (indices.values() if isinstance(indices, dict) else [indices]) if knows_new_tokens else ():
        if ids and ids != list(config.new_tokens):
            raise ModelError(
                f"{path} has trainable_token_indices {str(ids)[:80]}, but model.add_tokens gives the ids "
                f"{list(config.new_tokens)}; list the tokens that the adapter was trained with"
            )
    new_rows = [new_rows_name(table) for table in (config.embedding, config.architecture.output)]
    if unknown := [name for name in shapes if not (indices and name in new_rows)]:
        raise ModelError(f"{folder} has {unknown[0]}, which is no LoRA matrix of one of this model's projections")
    if not modules:
        raise ModelError(f"{folder / ADAPTER_WEIGHTS} holds no LoRA matrix; save the adapter again")
    if config.tie_word_embeddings and raw.get("ensure_weight_tying") and {*modules} & {*vocabulary_modules(config)}:
        raise ModelError(
            f"{path} has ensure_weight_tying with LoRA on the tied table, which is not implemented; merge the adapter "
            "into its model with PEFT, and start a new one from that"
        )
    return Adapter(modules, rank, float(alpha), bool(raw.get("use_rslora")), dropout, in_full)


def _saved_in_full(path: Path, raw: dict[str, Any], config: ModelConfig) -> list[str]:
    endings = raw.get("modules_to_save") or []
    if not isinstance(endings, list):
        raise ModelError(f"{path}: modules_to_save must be a list of modules' names")
    tensors = tensors_of_modules(config, [text_name(str(each)) for each in endings])
    if config.tie_word_embeddings and config.embedding in tensors and not raw.get("ensure_weight_tying"):
        raise ModelError(
            f"{path} has the tied table in modules_to_save, of which PEFT trains separate copies; set "
            "model.config.tie_word_embeddings=false"
        )
    return tensors


def _is_a_target(module: str, raw: dict[str, Any]) -> bool:
    """By PEFT's rules: a text is a regular expression, and a list holds the endings of names."""

    def matches(patterns: Any) -> bool:
        if not isinstance(patterns, str):
            return any(f".{module}".endswith(f".{each}") for each in patterns or ())
        try:
            return patterns.lower() == "all-linear" or bool(re.fullmatch(patterns, module))
        except re.error as error:
            raise ModelError(
                f"{ADAPTER_CONFIG} has {patterns[:80]}, which is no regular expression ({error})"
            ) from None

    targets = raw.get("target_modules") or ([] if raw.get("target_parameters") else ["q_proj", "v_proj"])
    layers = raw.get("layers_to_transform")
    numbers = map(int, re.findall(r"\.(\d+)\.", module)[:1])
    in_its_layers = layers in (None, []) or any(
        n in (layers if isinstance(layers, list) else [layers]) for n in numbers
    )
    is_named_in_full = not isinstance(targets, str) and module in targets
    return not matches(raw.get("exclude_modules")) and (is_named_in_full or (matches(targets) and in_its_layers))


def _targeted_experts(config: ModelConfig, raw: dict[str, Any]) -> list[str]:
    endings = tuple(f".{each}" for each in raw.get("target_parameters") or ())
    stacks = (module for module in projections(config) if is_of_experts(config, module))
    return [module for module in stacks if f".{module}".endswith(endings) or f".{wrapped(module)}".endswith(endings)]


def names_in_peft(stacks: Sequence[str]) -> dict[str, str]:
    """For the LoRA matrices of these projections of experts. PEFT wraps the experts' module once for each, in turn."""
    names: dict[str, str] = {}
    for module, own in itertools.groupby(stacks, lambda stack: stack.rpartition(".")[0]):
        for depth, stack in enumerate(reversed(list(own))):
            names |= dict(zip(lora_names(stack), lora_names(module + ".base_layer" * depth), strict=True))
    return names


def as_peft_has_it(name: str, values: Tensor) -> Tensor:
    """It keeps the experts' A as [experts x rank, inputs], and their B as [outputs, rank x experts]."""
    if values.ndim < 3 or not is_adapter(name):
        return values
    return values.permute(1, 2, 0).flatten(1) if name.endswith(lora_names("")[1]) else values.flatten(0, 1)


@dataclass(frozen=True)
class _OfExperts:
    """The other way."""

    stored: Stored
    experts: int
    is_b: bool

    @property
    def parts(self) -> Sequence[Stored]:
        return [self.stored]

    @property
    def shape(self) -> Shape:
        rows, columns = self.stored.shape
        return (
            (self.experts, rows, columns // self.experts)
            if self.is_b
            else (self.experts, rows // self.experts, columns)
        )

    def read(self, start: int, stop: int) -> Tensor:
        values = self.stored.read(0, self.stored.shape[0])
        by_expert = values.unflatten(1, (-1, self.experts)).permute(2, 0, 1) if self.is_b else values.view(self.shape)
        return by_expert[start:stop]


def adapter_tensors(folder: Path, config: ModelConfig) -> dict[str, Readable]:
    """Under the parameter table's names."""
    stored = _stored_tensors(folder)
    tensors: dict[str, Readable] = dict(stored)
    # Beside LoRA on a table over the vocabulary, PEFT saves that table too, and loads it over the model's.
    for module in vocabulary_modules(config):
        for key in tensors.keys() & {f"{module}.weight", f"{module}.base_layer.weight"}:
            tensors[weight_name(config, module)] = tensors.pop(key)
    stacks = _targeted_experts(config, read_json(folder / ADAPTER_CONFIG))
    in_peft = names_in_peft(stacks)
    for stack in stacks:
        for is_b, name in enumerate(lora_names(stack)):
            if in_peft[name] in stored and len(stored[in_peft[name]].shape) == 2:
                del tensors[in_peft[name]]
                tensors[name] = _OfExperts(stored[in_peft[name]], weight_of(config, stack).shape[0], bool(is_b))
    return tensors


def _stored_tensors(folder: Path) -> dict[str, Stored]:
    """Under the text model's names."""
    path = folder / ADAPTER_WEIGHTS
    try:
        with safe_open(path, "numpy") as file:
            slices = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
            stored = (Stored(path, key, key, tuple(each.get_shape()), each.get_dtype()) for key, each in slices.items())
            return {text_name(each.key.removeprefix(PEFT_PREFIX)): each for each in stored}
    except (OSError, SafetensorError) as error:
        raise ModelError(f"{path} cannot be read ({error}); save the adapter with PEFT's save_pretrained") from None


def wrapped(name: str) -> str:
    """A name of the text model's, as PEFT finds it in a multimodal model."""
    return re.sub(r"^model\.", "model.language_model.", name)


def modules_in_full(config: ModelConfig) -> list[str]:
    """Those that hold a tensor of the model's own that trains, and lie within no other such."""
    owners = {name.rpartition(".")[0]: None for name in config.base_parameters if config.parameters[name].trains}
    if config.tie_word_embeddings and config.output_trains:
        owners[vocabulary_modules(config)[1]] = None
    return [each for each in owners if not any(each.startswith(f"{other}.") for other in owners)]


def adapter_contents(config: ModelConfig) -> dict[str, str]:
    """By its name in PEFT's file, without the prefix, the name of each of the adapter's tensors."""
    adapted = adapted_projections(config)
    renamed = names_in_peft([module for module in adapted if is_of_experts(config, module)])
    contents = {renamed.get(name, name): name for name in config.parameters if is_adapter(name)}
    for module in modules_in_full(config):
        contents |= {name: name for name in config.base_parameters if name.startswith(f"{module}.")}
        contents |= {f"{module}.weight": config.output} if module == vocabulary_modules(config)[1] else {}
    tables = (module for module in vocabulary_modules(config) if module in adapted)
    return contents | {f"{module}.base_layer.weight": weight_name(config, module) for module in tables}


def describe_adapter(
    config: ModelConfig, base: str | None, revision: str | None, is_multimodal: bool = False
) -> dict[str, Any]:
    """The content of adapter_config.json."""
    adapted = adapted_projections(config)
    stacks = [module for module in adapted if is_of_experts(config, module)]
    modules = [module for module in adapted if module not in stacks]
    kinds = list(dict.fromkeys(map(kind_of, modules)))
    owners = {name.rpartition(".")[0] for name in config.base_parameters} | {*vocabulary_modules(config)}
    # In a model with experts, PEFT would take a short name such as gate_proj to mean theirs too.
    is_by_kind = not config.routers and {owner for owner in owners if kind_of(owner) in kinds} == {*modules}
    targets = kinds if is_by_kind else modules
    rank = config.parameters[pair_names(config, adapted[0])[0]].shape[-2]
    in_full = modules_in_full(config)
    alpha = round(config.lora_scale * rank, 12)
    tables = [table for table in config.vocabulary_tables if new_rows_name(table) in config.parameters]
    rows = {table.split(".")[-2]: list(config.new_tokens) for table in tables}
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "revision": revision,
        "r": rank,
        "lora_alpha": int(alpha) if alpha.is_integer() else alpha,
        "lora_dropout": 0.0,
        "target_modules": list(map(wrapped, modules)) if is_multimodal else targets,
        **({"target_parameters": list(map(wrapped, stacks)) if is_multimodal else stacks} if stacks else {}),
        **({"fan_in_fan_out": True} if modules and config.architecture.projections.get(modules[0]) else {}),
        **({"modules_to_save": list(map(wrapped, in_full)) if is_multimodal else in_full} if in_full else {}),
        **({"ensure_weight_tying": True} if config.tie_word_embeddings and config.output_trains else {}),
        "bias": "none",
        "inference_mode": True,
        **({"trainable_token_indices": rows} if rows else {}),
    }
