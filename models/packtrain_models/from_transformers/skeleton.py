"""A Transformers model without any values, and where its embeddings, its blocks and its output layer are."""

from __future__ import annotations

import contextlib
import functools
import json
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes
from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.pytorch_utils import Conv1D

from packtrain_models.errors import ModelError
from packtrain_models.from_transformers.text_alone import causal_model_class, is_an_inner_text_model
from packtrain_models.parameters import ParameterTable

_GROUPED_ALIGNMENT = 8  # torch's grouped product needs rows of whole multiples of 16 bytes


def experts_options(table: ParameterTable) -> dict[str, str]:
    """Return the options that make Transformers loop over the experts, if its grouped product cannot take them."""
    stacks = (spec for spec in table.values() if len(spec.shape) == 3 and (spec.is_by_expert or spec.stacked_experts))
    is_unaligned = any(size % _GROUPED_ALIGNMENT for spec in stacks for size in spec.shape[1:])
    return {"experts_implementation": "eager"} if is_unaligned else {}


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Silence Transformers' warnings, which would mislead where a model is only being inspected."""
    before = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        transformers.logging.set_verbosity(before)


def in_one_line(error: BaseException) -> str:
    """Return the error's type and the start of its message, for quoting in another message."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def _with_special_floats(stated: dict[str, Any]) -> Any:
    """Decode the mapping that Transformers writes in JSON for a number such as infinity."""
    return float(stated["__float__"]) if stated.keys() == {"__float__"} else stated


def transformers_config(raw: Mapping[str, Any]) -> Any:
    """Return Transformers' config object for the content of a config.json."""
    settings = json.loads(json.dumps(raw), object_hook=_with_special_floats)
    model_type = settings.pop("model_type", "llama")
    if not isinstance(model_type, str) or model_type not in CONFIG_MAPPING:
        own_code = "The code that comes with a model is never run unasked. " if "auto_map" in raw else ""
        classes = raw.get("architectures") or []
        alike = [name for name, known in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items() if known in classes]
        other = (
            f". If it is the {classes[0]} that Transformers has, set model.config.model_type={alike[0]}"
            if alike
            else ""
        )
        raise ModelError(
            f"model_type {model_type!r} is not implemented, here or in Transformers {transformers.__version__}. "
            f"{own_code}Name a module that registers it in model.code, or upgrade Transformers{other}"
        )
    try:
        with quietly():
            return CONFIG_MAPPING[model_type](**settings)
    except Exception as error:  # each config class checks its values in its own way
        raise ModelError(f"Transformers refuses this config ({in_one_line(error)}); correct it") from None


def make_model(raw: Mapping[str, Any], device: str, dtype: torch.dtype = torch.float32, **options: Any) -> Any:
    """Build Transformers' causal language model of this config, without loading any weights."""
    config = transformers_config(raw)
    if config.is_encoder_decoder:
        raise ModelError(f"model_type {config.model_type!r} has an encoder, so it is no causal language model; use one")
    is_inner = type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING
    if is_inner and not is_an_inner_text_model(config):
        raise ModelError(f"model_type {config.model_type!r} is no causal language model in Transformers; use one")
    try:
        with quietly(), _disable_current_modes(), torch.device(device):
            if is_inner:
                config_class: type = type(config)
                return causal_model_class(config_class)._from_config(config, dtype=dtype, **options)
            return AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=False, **options)
    except Exception as error:
        raise ModelError(f"Transformers cannot build this model ({in_one_line(error)}); correct its config") from None


class Skeleton:
    """A Transformers model on the meta device, with the names of its parts.

    `options` are those of Transformers' `from_config`.
    """

    def __init__(self, raw: Mapping[str, Any], **options: Any) -> None:
        self.model = model = make_model(raw, "meta", **options)
        self.modules: dict[str, Any] = dict(model.named_modules())
        names = {module: name for name, module in self.modules.items()}
        embedding = model.get_input_embeddings()
        head = model.get_output_embeddings()
        if not isinstance(embedding, nn.Embedding) or type(head) is not nn.Linear:
            raise ModelError(
                f"{type(model).__name__} does not have one table of embeddings and one linear output layer, which the "
                "chunked loss needs; use another model"
            )
        if embedding.num_embeddings != head.out_features:
            raise ModelError(
                f"{type(model).__name__} reads {embedding.num_embeddings} tokens but predicts {head.out_features}, "
                "which is not implemented; use another model"
            )
        self.embedding: str = names[embedding]
        self.head: str = names[head]
        self.is_tied = embedding.weight is head.weight

        # A tensor that several modules share goes by its first name, and a tied table by that of the embeddings.
        first_names = {embedding.weight: f"{self.embedding}.weight"}
        self.aliases: dict[str, list[str]] = defaultdict(list)
        self.parameters: dict[str, Tensor] = {}
        for name, parameter in model.named_parameters(remove_duplicate=False):
            first_name = first_names.setdefault(parameter, name)
            self.parameters[first_name] = parameter
            self.aliases[first_name].append(name)
        self.head_bias = None if head.bias is None else first_names[head.bias]
        stored = model.state_dict().keys()
        self.buffers: dict[str, Tensor] = dict(model.named_buffers(remove_duplicate=False))
        self.stored_buffers = [name for name in self.buffers if name in stored]
        self.derived_buffers = [name for name in self.buffers if name not in stored]
        self.half_precision_buffers: set[str] = set()

        lists = [name for name, module in self.modules.items() if isinstance(module, nn.ModuleList) and len(module)]
        if not lists:
            raise ModelError(f"{type(model).__name__} has no blocks; it needs at least one, in an nn.ModuleList")
        self.blocks_name = max(
            lists, key=lambda name: sum(weight.numel() for weight in self.modules[name].parameters())
        )
        self.blocks: list[Any] = list(self.modules[self.blocks_name])

    def find_half_precision_buffers(self, raw: Mapping[str, Any]) -> None:
        """Note the buffers that have 16 bits in a 16-bit model, since the model's code does not ask for fp32."""
        kept_in_fp32 = self.model._keep_in_fp32_modules_strict or ()
        for name, buffer in make_model(raw, "meta", torch.bfloat16).named_buffers(remove_duplicate=False):
            if buffer.dtype == torch.bfloat16 and not any(part in name for part in kept_in_fp32):
                self.half_precision_buffers.add(name)

    def block_of(self, name: str) -> int | None:
        """Return the number of the block that a module or a tensor lies in, or None if it lies in none."""
        inner = name.removeprefix(f"{self.blocks_name}.")
        return None if inner == name else int(inner.partition(".")[0])

    @functools.cached_property
    def linear_layers(self) -> dict[str, bool]:
        """The plain linear layers in the blocks, each with whether its weight is stored as [inputs, outputs]."""
        return {
            name: type(module) is Conv1D
            for name, module in self.modules.items()
            if type(module) in (nn.Linear, Conv1D)
            and self.block_of(name) is not None
            and all(self._is_unshared(f"{name}.{key}", module) for key, _ in module.named_parameters())
        }

    def _is_unshared(self, name: str, module: nn.Module) -> bool:
        """Whether no other module than `module` holds the parameter of this name."""
        owners = (self.model.get_submodule(alias.rpartition(".")[0]) for alias in self.aliases.get(name, ()))
        return name in self.parameters and all(owner is module for owner in owners)


@functools.lru_cache(maxsize=4)
def skeleton_to_read(written: str) -> Skeleton:
    """Return the skeleton of a config in JSON. It is cached and shared, so it must not be changed."""
    return Skeleton(json.loads(written))
