"""From `model.vision` and `model.processor` to the model's checked tower, and to the files of its processor."""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import xxhash

from packtrain.errors import InputError
from packtrain.model.files import TOKENIZER_FILES, files_matching, local_folder, multimodal_config, tokenizer_folder
from packtrain.model.untrained import processor_files
from packtrain.recipe.model import Model
from packtrain.recipe.recipe import Recipe
from packtrain_models.config import ModelConfig
from packtrain_models.errors import ModelError
from packtrain_models.published import whole_config

if TYPE_CHECKING:
    from packtrain_models.from_transformers.processor import Processor


@dataclass(frozen=True)
class ProcessorFiles:
    """All that a process on any node needs to load the model's processor."""

    digest: str
    files: Mapping[str, bytes] = field(compare=False, repr=False)
    changes: Mapping[str, Any] = field(compare=False)

    @classmethod
    def of(cls, model: Model) -> ProcessorFiles:
        folder = local_folder("model.source", model.source or "", model.revision, "files")
        files = processor_files(folder) | {"config.json": (folder / "config.json").read_bytes()}
        if tokenizer := tokenizer_folder(model):
            files |= {name: (tokenizer / name).read_bytes() for name in files_matching(tokenizer, TOKENIZER_FILES)}
        digest = xxhash.xxh3_128(json.dumps(model.processor or {}, sort_keys=True).encode())
        for name in sorted(files):
            digest.update(name.encode() + files[name])
        return cls(digest.hexdigest(), files, model.processor or {})

    @property
    def processor(self) -> Processor:
        return _processor(self)

    @property
    def for_an_export(self) -> dict[str, bytes]:
        """The processor's own files, with `model.processor` in them."""
        own = {name: content for name, content in self.files.items() if "processor" in name}
        return own | self.processor.changed_files

    @property
    def identity(self) -> str:
        """A hash of the settings that decide an image's pixels and tokens."""
        settings = {name: json.loads(content) for name, content in self.for_an_export.items() if "video" not in name}
        return xxhash.xxh3_64_hexdigest(json.dumps(settings, sort_keys=True).encode())


@functools.lru_cache(maxsize=4)
def _processor(files: ProcessorFiles) -> Processor:
    from packtrain_models.from_transformers.processor import Processor

    try:
        return Processor(files.files, files.changes)
    except ModelError as error:
        raise InputError(f"model.source cannot be given images: {error}") from None


def has_a_tower(model: Model) -> bool:
    return "vision_config" in (multimodal_config(model) or {})


def with_tower(recipe: Recipe, config: ModelConfig) -> ModelConfig:
    """Return the text model's config with the tower of its source, if the recipe asks for one."""
    model = recipe.model
    if not model.reads_images:
        return config
    if not has_a_tower(model):
        raise InputError(
            f"model.vision is {model.vision}, but model.source is no image-text model with a vision_config; use one, "
            "or remove the key"
        )
    others: dict[str, Any] = {
        "objective.teacher": recipe.objective.teacher,
        "rollouts": recipe.rollouts,
        "model.code": model.code,
    }
    others |= {"sampler": recipe.has_samplers, "objective.kind: reward": recipe.objective.kind == "reward"}
    if key := next((key for key, value in others.items() if value), None):
        raise InputError(f"{key} is not implemented for images; remove it, or set model.vision=none for text alone")
    from packtrain_models.vision_check import checked_vision

    whole = whole_config(multimodal_config(model) or {})
    try:
        vision = checked_vision(config, whole, str(model.vision), ProcessorFiles.of(model).processor)
    except ModelError as error:
        raise InputError(f"model_type {whole.get('model_type')} cannot be given images: {error}") from None
    return replace(config, vision=vision)
