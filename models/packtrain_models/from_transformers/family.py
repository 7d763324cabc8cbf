"""Transformers' models as a family: the config is theirs to read, and the parameter table is derived from the model."""

from __future__ import annotations

import difflib
import functools
import json
import math
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import nn

from packtrain_models.architecture import AttentionWork
from packtrain_models.config import ModelConfig
from packtrain_models.errors import ModelError
from packtrain_models.families.rope_settings import with_rope_stated_once
from packtrain_models.from_transformers.architecture import TransformersBlock, TransformersModel
from packtrain_models.from_transformers.experts import routers_of
from packtrain_models.from_transformers.initial import (
    CUSTOM_INITIALISATION_LIMIT,
    Initialisation,
    recorded_initialisations,
)
from packtrain_models.from_transformers.shrinking import CHOSEN_EXPERTS, shrunk_config
from packtrain_models.from_transformers.skeleton import Skeleton, transformers_config
from packtrain_models.parameters import TensorSpec
from packtrain_models.placement import VOCABULARY_ROWS, WHOLE, by_expert
from packtrain_models.stored.tensors import TYPES, torch_type

# They describe the stored files or how a program runs the model, and `auto_map` names code that is not run.
_NOT_THE_MODELS = re.compile(r"_.*|(torch_)?dtype|transformers_version|auto_map|(attn|experts)_implementation")
_ROPE_KEYS = ("rope_theta", "rope_scaling", "rope_parameters", "partial_rotary_factor")
_COMMON_KEYS = ("model_type", "bos_token_id", "eos_token_id", "pad_token_id")
_EXPERT_COUNT = re.compile(r"(moe_)?(num|n)_((local|routed)_)?experts")
_IN_AN_EXPERT = re.compile(r"(.*\.experts)\.\w*?(\d+)\.")


class TransformersFamily:
    """The `Family` of every `model_type` that has no native family."""

    def read(self, raw: Mapping[str, Any]) -> ModelConfig:
        if "auto_map" in raw:
            transformers_config(raw)  # if the type is unknown, this says that the code is not run
        return _read(json.dumps({key: value for key, value in raw.items() if not _NOT_THE_MODELS.fullmatch(key)}))

    def unread_keys(self, raw: Mapping[str, Any]) -> list[str]:
        """Return no keys, since a model may read any. `overridden` refuses those that look like typing mistakes."""
        return []

    def overridden(self, raw: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
        if not changes:
            return dict(raw)
        model_type = {**raw, **changes}.get("model_type", "llama")
        config = transformers_config({**(raw or changes), "model_type": model_type})
        aliases = config.attribute_map
        known = {*raw, *type(config).__dataclass_fields__, *aliases, *_ROPE_KEYS, *_COMMON_KEYS}
        for key in changes.keys() - known if "architectures" not in changes else ():  # else it is a stored config
            close = difflib.get_close_matches(key, known, n=1, cutoff=0.9)
            if close or (raw and "model_type" not in changes):
                fix = f"did you mean {close[0]}?" if close else "remove it from model.config"
                raise ModelError(f"{key} is not a config key of model_type {config.model_type}; {fix}")
        if raw.get("rope_parameters") and {"rope_theta", "rope_scaling"} & changes.keys():
            if any(isinstance(each, Mapping) for each in raw["rope_parameters"].values()):
                raise ModelError("this model has RoPE settings for each kind of layer; override rope_parameters whole")
            raw = with_rope_stated_once(raw)
        replaced = {"rope_theta", "rope_scaling"} if "rope_parameters" in changes else set()
        replaced |= {aliases.get(key, key) for key in changes}
        return {key: value for key, value in raw.items() if aliases.get(key, key) not in replaced} | dict(changes)

    def shrunk(self, raw: Mapping[str, Any], layers: int) -> dict[str, Any]:
        """Return the config of a narrow copy. It keeps every layer, since they may all differ."""
        return shrunk_config(raw, keeps_the_lengths=True)


@functools.lru_cache(maxsize=16)
def _read(stated: str) -> ModelConfig:
    raw = json.loads(stated)
    skeleton = Skeleton(raw)
    model = skeleton.model
    config = model.config.get_text_config()
    classes = raw.get("architectures") or ()
    if classes and not re.search(f"CausalLM|LMHead|Generation|'{type(model).__name__}'", str(classes)):
        raise ModelError(f"architectures {classes} is not implemented; {type(model).__name__} is")
    written = json.dumps(raw | {"architectures": [type(model).__name__]})
    initialisations = recorded_initialisations(Skeleton(raw))
    routers = routers_of(skeleton, _chosen_experts(skeleton))
    table = _table(skeleton, initialisations, {router.name for router in routers})
    projections = {name: flag for name, flag in skeleton.linear_layers.items() if not _is_in_a_scan(skeleton, name)}
    for name, spec in table.items():
        if spec.is_by_expert and len(spec.shape) == 3:
            projections[name] = skeleton.modules[name.rpartition(".")[0]].is_transposed
    embedding = skeleton.modules[skeleton.embedding]
    positions = getattr(config, "max_position_embeddings", None)
    positions = positions if isinstance(positions, int) and positions > 0 else None
    tables = f"{skeleton.embedding}.weight", f"{skeleton.head}.weight"
    per_token = (name for name, spec in table.items() if spec.shape[:1] == table[tables[0]].shape[:1])
    custom = [name for name, initialisation in initialisations.items() if initialisation.kind == "own"]
    architecture = TransformersModel(
        written=written,
        layers=_blocks(skeleton, table),
        embedding=tables[0],
        output=tables[1],
        table=table,
        projections=projections,
        routers=routers,
        longest=positions if positions and _has_a_table_of_positions(skeleton, positions) else None,
        fixed_vocabulary=next(
            (name for name in per_token if name not in tables and table[name].layer in ("input", "output")), None
        ),
        not_drawable=tuple(custom if sum(table[name].size for name in custom) > CUSTOM_INITIALISATION_LIMIT else ()),
    )
    return ModelConfig(
        written,
        architecture,
        config.model_type,
        vocab_size=embedding.num_embeddings,
        hidden_size=skeleton.modules[skeleton.head].in_features,
        max_position_embeddings=positions or 1 << 24,
        initializer_range=getattr(config, "initializer_range", None) or 0.02,
        tie_word_embeddings=skeleton.is_tied,
        pad_token_id=embedding.padding_idx,
        implementation="transformers",
    )


def _table(
    skeleton: Skeleton, initialisations: Mapping[str, Initialisation], routed: Collection[str]
) -> dict[str, TensorSpec]:
    """Derive the parameter table, in the order of the forward pass as far as the model's structure tells it.

    `routed` names the modules of experts that Packtrain computes.
    """
    chosen = _chosen_experts(skeleton)
    types = {torch_type(name): name for name in TYPES}
    tables = f"{skeleton.embedding}.weight", f"{skeleton.head}.weight"
    table = {}
    has_passed_a_block = False
    for name, tensor in (
        skeleton.parameters | {name: skeleton.buffers[name] for name in skeleton.stored_buffers}
    ).items():
        block = skeleton.block_of(name)
        has_passed_a_block |= block is not None
        is_looked_up = isinstance(skeleton.model.get_submodule(name.rpartition(".")[0]), nn.Embedding)
        stacked = _stacked_experts(skeleton, name) if chosen else 0
        experts = len(skeleton.modules[found[1]]) if chosen and (found := _IN_AN_EXPERT.match(name)) else stacked
        spec = TensorSpec(
            tuple(tensor.shape),
            VOCABULARY_ROWS if name in tables else by_expert() if name.rpartition(".")[0] in routed else WHOLE,
            block if block is not None else "input" if is_looked_up or not has_passed_a_block else "output",
            initial=initialisations[name].kind,
            spread=initialisations[name].spread,
            used_share=0.0 if is_looked_up and block is not None else min(chosen / experts, 1.0) if experts else 1.0,
            stacked_experts=stacked,
        )
        if name in skeleton.buffers:
            spec = spec.as_a_buffer("F32" if tensor.is_floating_point() else types[tensor.dtype])
        table[name] = spec if spec.buffer or tensor.requires_grad else spec.frozen()
    places = {"input": -1, "output": len(skeleton.blocks)}
    return dict(sorted(table.items(), key=lambda item: places.get(str(item[1].layer), item[1].layer)))


def _chosen_experts(skeleton: Skeleton) -> int:
    return _setting(skeleton, CHOSEN_EXPERTS)


def _setting(skeleton: Skeleton, keys: re.Pattern[str]) -> int:
    """Return the first whole number under any of these keys, in the config or one of its sections, or else 0."""
    settings = skeleton.model.config.get_text_config().to_dict()
    nested = (
        item for section in (settings, *settings.values()) if isinstance(section, dict) for item in section.items()
    )
    return next((value for key, value in nested if keys.fullmatch(str(key)) and isinstance(value, int)), 0)


def _stacked_experts(skeleton: Skeleton, name: str) -> int:
    """Return how many experts have their parts along this tensor's first dimension, or 0 if it is no such stack."""
    path = name.rpartition(".")[0]
    owner = skeleton.model.get_submodule(path)
    tensor = skeleton.parameters.get(name)
    if tensor is None or tensor.ndim < 2 or isinstance(owner, nn.Linear | nn.Conv1d) or _IN_AN_EXPERT.match(name):
        return 0
    if not ("Expert" in type(owner).__name__ or "experts" in path.split(".") or (tensor.ndim == 3 and "moe" in name)):
        return 0
    count = _setting(skeleton, _EXPERT_COUNT)
    has_matrices_end_to_end = tensor.ndim == 2 and count and len(tensor) % count == 0
    return count if has_matrices_end_to_end else len(tensor)


def _blocks(skeleton: Skeleton, table: Mapping[str, TensorSpec]) -> tuple[TransformersBlock, ...]:
    matrices = defaultdict(list)
    for name, spec in table.items():
        if len(spec.shape) > 1 and not spec.buffer:
            matrices[spec.layer].append(name)
    blocks = []
    for number, block in enumerate(skeleton.blocks):
        specs = [table[name] for name in matrices[number]]
        columns = sum(math.prod(spec.shape[:-1]) * spec.used_share for spec in specs)
        blocks.append(TransformersBlock(_attention_in(block, number), tuple(matrices[number]), round(columns)))
    return tuple(blocks)


def _attention_in(block: nn.Module, number: int) -> tuple[AttentionWork, ...]:
    """Describe the block's attention for the count of FLOPs.

    This reads the attributes that Transformers' attention modules have by convention.
    """
    found = []
    for module in block.modules():
        name = type(module).__name__
        if not name.endswith(("Attention", "MLA")) or re.search("Linear|Lightning|Delta|Cross", name):
            continue
        if any(type(child).__name__.endswith("Attention") for child in module.children()):
            continue
        config = getattr(module, "config", None)
        heads = _first_number(module, config, "num_heads", "num_attention_heads", "n_heads")
        size = _first_number(module, config, "qk_head_dim", "head_dim", "head_size")
        if heads and size:
            kinds = getattr(config, "layer_types", None)
            slides = not kinds or "sliding" in kinds[number]
            window = _first_number(module, config, "sliding_window") if slides else None
            size = (size + (getattr(module, "v_head_dim", None) or size)) // 2
            kv_heads = _first_number(module, config, "num_key_value_heads") or heads
            found.append(AttentionWork(heads, size, window, kv_heads))
    return tuple(found)


def _first_number(module: Any, config: Any, *keys: str) -> int | None:
    values = (vars(owner).get(key) for owner in (module, config) if owner is not None for key in keys)
    return next((value for value in values if type(value) is int), None)


def _is_in_a_scan(skeleton: Skeleton, name: str) -> bool:
    """Whether Mamba's fused kernels read this linear layer's weight without calling it, and so would ignore LoRA."""
    parent, _, kind = name.rpartition(".")
    return kind in ("out_proj", "x_proj", "dt_proj") and all(
        hasattr(skeleton.modules[parent], each) for each in ("A_log", "D")
    )


def _has_a_table_of_positions(skeleton: Skeleton, positions: int) -> bool:
    """Whether the model cannot be given more than this many positions.

    That is so if it has a table of that length, or dynamic RoPE, which past that length would depend on the documents
    that a rank has seen before.
    """
    tensors: list[torch.Tensor] = [*skeleton.buffers.values()]
    tensors += [
        module.weight
        for name, module in skeleton.modules.items()
        if isinstance(module, nn.Embedding) and re.search("pos|wpe", name)
    ]
    is_dynamic = any("dynamic" in str(getattr(module, "rope_type", "")) for module in skeleton.modules.values())
    return is_dynamic or any(
        0 <= size - positions <= 2 for tensor in tensors if tensor.ndim > 1 for size in tensor.shape
    )
