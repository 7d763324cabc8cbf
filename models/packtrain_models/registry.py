"""Choosing a config's family, and building its layers. It imports torch only when a caller needs that."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from packtrain_models.config import ModelConfig
from packtrain_models.errors import ModelError
from packtrain_models.families import FAMILIES
from packtrain_models.family import Family
from packtrain_models.parts.decoder import Decoder

if TYPE_CHECKING:
    from packtrain_models.layers.execution import Execution
    from packtrain_models.layers.model import ModelShard, StagePart


def family_of(raw: Mapping[str, Any], implementation: str = "auto") -> Family:
    """Return the family that reads this config. `implementation` is as the recipe's `model.implementation`."""
    model_type = raw.get("model_type", "llama")
    native = FAMILIES.get(model_type) if isinstance(model_type, str) else None
    if native and implementation != "transformers":
        return native
    if implementation == "native":
        raise ModelError(
            f"model_type {model_type!r} is not implemented natively, as {', '.join(FAMILIES)} are; remove "
            "model.implementation"
        )
    from packtrain_models.from_transformers.family import TransformersFamily

    return TransformersFamily()


def read_config(raw: Mapping[str, Any], implementation: str = "auto") -> ModelConfig:
    """Read a text model's config of Transformers 4 or 5."""
    return family_of(raw, implementation).read(raw)


@functools.singledispatch
def builder_for(architecture: Any, config: ModelConfig) -> Callable[[Execution, StagePart], ModelShard]:
    """Return the function that makes a rank's shard. Call this before ZeRO-3 begins to partition each new module.

    A family with a structure of its own registers its class of `Architecture` here.
    """
    from packtrain_models.from_transformers.shard import shard_builder

    return shard_builder(config)


@builder_for.register
def _(architecture: Decoder, config: ModelConfig) -> Callable[..., Any]:
    """Return the function that makes a rank's shard of a native family's model."""
    from packtrain_models.layers.decoder import DecoderShard

    return functools.partial(DecoderShard, architecture, config)


def builder_with_tower(config: ModelConfig) -> Callable[[Execution, StagePart], ModelShard]:
    """Do as `builder_for` does, and give the first stage any vision tower."""
    build_text_model = builder_for(config.architecture, config)
    if not config.vision:
        return build_text_model
    from packtrain_models.from_transformers.tower import tower_builder

    build_tower = tower_builder(config)

    def build(execution: Execution, stage: StagePart) -> ModelShard:
        shard = build_text_model(execution, stage)
        shard.tower = build_tower(shard) if stage.has_embedding else None
        return shard

    return build


def build_model(config: ModelConfig, execution: Execution, stage: StagePart | None = None) -> ModelShard:
    """Make the whole model, or one pipeline stage. Its parameters are empty until `load_weights` fills them."""
    from packtrain_models.layers.model import StagePart

    return builder_with_tower(config)(execution, stage or StagePart(range(config.num_hidden_layers)))
