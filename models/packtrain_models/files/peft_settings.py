"""What a PEFT adapter's adapter_config.json says, by PEFT's own rules. Imports no torch."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packtrain_models.errors import ModelError
from packtrain_models.files.hf_folder import ADAPTER_CONFIG, read_json
from packtrain_models.vision import Vision

_READ_OR_INERT = {
    "r", "lora_alpha", "use_rslora", "lora_dropout", "trainable_token_indices", "target_modules", "exclude_modules",
    "layers_to_transform", "layers_pattern", "base_model_name_or_path", "revision", "inference_mode", "auto_mapping",
    "peft_version", "megatron_core", "qalora_group_size", "runtime_config", "eva_config", "ensure_weight_tying",
    "fan_in_fan_out", "target_parameters", "modules_to_save", "rank_pattern", "alpha_pattern",
}  # fmt: skip
# Any other key must be off or empty, or have one of these values. The other initialisations change the base weights.
_ALLOWED = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM", "SEQ_2_SEQ_LM"),  # some trainers call a multimodal model the latter
    "bias": ("none",),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),
}
MERGE_IT = "merge the adapter into its model with PEFT, and start a new one from that"


def multimodal_name(name: str, vision: Vision | None = None) -> str:
    """Return the name that a module of the parameter table has within a multimodal model."""
    if vision and vision.owns(name):
        return name
    return re.sub(r"^model\.", f"{vision.text_model if vision else 'model.language_model'}.", name)


def lora_divisor(rank: int, is_rank_stabilized: bool) -> float:
    """Return what `alpha` is divided by to give the scale of a module's update."""
    return math.sqrt(rank) if is_rank_stabilized else rank


@dataclass(frozen=True)
class PeftSettings:
    """The content of an adapter_config.json, with PEFT's defaults and its rules for matching modules."""

    path: Path
    raw: dict[str, Any]

    @classmethod
    def read(cls, folder: Path) -> PeftSettings:
        """Read the adapter's config. Any setting that would be lost raises a `ModelError` that names it."""
        path = folder / ADAPTER_CONFIG
        raw = read_json(path)
        for key, value in raw.items():
            if value and key not in _READ_OR_INERT and value not in _ALLOWED.get(key, ()):
                raise ModelError(f"{path} has {key} = {str(value)[:80]}, which is not implemented; {MERGE_IT}")
        settings = cls(path, raw)
        if not all(isinstance(raw.get(key) or {}, dict) for key in ("rank_pattern", "alpha_pattern")):
            raise ModelError(f"{path}: rank_pattern and alpha_pattern must map modules' names to numbers")
        ranks = [settings.rank, *settings._pattern("rank_pattern").values()]
        alphas = [settings.alpha, *settings._pattern("alpha_pattern").values()]
        are_numbers = all(type(n) in (int, float) and math.isfinite(n) for n in (*alphas, settings.dropout))
        if (
            not (are_numbers and all(type(rank) is int for rank in ranks))
            or min(*ranks, *alphas) <= 0
            or not 0 <= settings.dropout < 1
        ):
            raise ModelError(
                f"{path}: r must be a positive integer, lora_alpha a positive number, and lora_dropout a number below 1"
            )
        return settings

    @property
    def rank(self) -> int:
        return self.raw.get("r", 8)

    @property
    def alpha(self) -> float:
        return self.raw.get("lora_alpha", 8)

    @property
    def dropout(self) -> float:
        return self.raw.get("lora_dropout") or 0

    @property
    def is_rank_stabilized(self) -> bool:
        return bool(self.raw.get("use_rslora"))

    @property
    def version(self) -> tuple[int, ...] | None:
        """Return the release of PEFT that saved the adapter, or None for an export of Packtrain's.

        PEFT has stated its version since 0.18, and has always written `init_lora_weights`, which Packtrain does not.
        """
        if stated := re.match(r"(\d+)\.(\d+)\.(\d+)", str(self.raw.get("peft_version"))):
            return tuple(map(int, stated.groups()))
        return (0, 17, 0) if "init_lora_weights" in self.raw else None

    def _pattern(self, key: str) -> dict[str, Any]:
        return self.raw.get(key) or {}

    def _for_module(self, key: str, module: str, default: Any) -> Any:
        spellings = (module, multimodal_name(module), f"{module}.weight")
        for pattern, value in self._pattern(key).items():
            if any(self._matches(rf"(.*\.)?({pattern})", spelling) for spelling in spellings):
                return value
        return default

    def rank_of(self, module: str) -> int:
        return self._for_module("rank_pattern", module, self.rank)

    def scale_of(self, module: str) -> float:
        """Return the factor of the module's update. An empty name stands for the modules that no pattern matches."""
        rank = self.rank_of(module) if module else self.rank
        alpha = self._for_module("alpha_pattern", module, self.alpha) if module else self.alpha
        return alpha / lora_divisor(rank, self.is_rank_stabilized)

    def _matches(self, pattern: str, module: str) -> bool:
        try:
            return bool(re.fullmatch(pattern, module))
        except re.error as error:
            raise ModelError(f"{self.path} has {pattern[:80]}, which is no regular expression ({error})") from None

    @property
    def targets_all_linear_layers(self) -> bool:
        return str(self.raw.get("target_modules")).lower() == "all-linear"

    def targets(self, module: str) -> bool:
        """Whether PEFT adapts this linear layer, in the text model alone or within a multimodal one."""
        return any(map(self._targets, (module, multimodal_name(module))))

    def _targets(self, module: str) -> bool:
        """Whether the config targets this exact name.

        A string is a regular expression, and a list holds endings of names.
        """

        def matches(patterns: Any) -> bool:
            if not isinstance(patterns, str):
                return any(f".{module}".endswith(f".{each}") for each in patterns or ())
            return patterns.lower() == "all-linear" or self._matches(patterns, module)

        raw = self.raw
        targets = raw.get("target_modules") or ([] if raw.get("target_parameters") else ["q_proj", "v_proj"])
        layers = raw.get("layers_to_transform")
        numbers = map(int, re.findall(r"\.(\d+)\.", module)[:1])
        in_its_layers = layers in (None, []) or any(
            n in (layers if isinstance(layers, list) else [layers]) for n in numbers
        )
        is_named_in_full = not isinstance(targets, str) and module in targets
        return not matches(raw.get("exclude_modules")) and (is_named_in_full or (matches(targets) and in_its_layers))

    def targets_parameter(self, name: str) -> bool:
        """Whether PEFT adapts this tensor through `target_parameters`, as it does a stack of experts."""
        endings = tuple(f".{each}" for each in self.raw.get("target_parameters") or ())
        return f".{name}".endswith(endings) or f".{multimodal_name(name)}".endswith(endings)

    @property
    def modules_to_save(self) -> list[str]:
        endings = self.raw.get("modules_to_save") or []
        if not isinstance(endings, list):
            raise ModelError(f"{self.path}: modules_to_save must be a list of modules' names")
        return list(map(str, endings))

    def token_ids(self, table: str) -> list[int]:
        """Return the ids whose rows of this table over the vocabulary the adapter holds."""
        indices = self.raw.get("trainable_token_indices") or []
        if isinstance(indices, dict):
            module = table.removesuffix(".weight")
            matching = (
                ids
                for key, ids in indices.items()
                if any(each.endswith(key) for each in (module, multimodal_name(module)))
            )
            indices = next(matching, next(iter(indices.values())))  # a tied output layer has those of the embeddings
        if not isinstance(indices, list) or not all(type(each) is int and each >= 0 for each in indices):
            raise ModelError(f"{self.path}: trainable_token_indices must list token ids")
        return indices
