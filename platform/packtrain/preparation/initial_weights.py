"""What is refused, mended or warned of in the initial weights, before they are trained."""

from __future__ import annotations

import contextlib
import json
import shlex
import warnings
from collections.abc import Sequence
from pathlib import Path

from packtrain.checkpoint.model_folder import KEPT_IN_BF16, MERGED_INTO_QUANTIZED
from packtrain.checkpoint.references import Reference, is_run
from packtrain.data.documents.tokenizer import Codec
from packtrain.errors import InputError
from packtrain.model.exported import is_merged_into_quantized
from packtrain.model.files import origin_of
from packtrain.model.untrained import Untrained
from packtrain.recipe.recipe import Recipe
from packtrain_models.adapters import adapted_projections, vocabulary_modules
from packtrain_models.config import ModelConfig
from packtrain_models.errors import ModelError
from packtrain_models.files.hf_folder import ADAPTER_CONFIG, read_json
from packtrain_models.files.stored_weights import refuse_a_wrong_tie, untrained_tokens, unused_tensors
from packtrain_models.files.untrained import DRAFT_LAYER_KEYS
from packtrain_models.published import is_multimodal, text_config

_LEAST_KEPT = 0.9  # of a merged update, by a run that rounds it


def check_base(recipe: Recipe, config: ModelConfig, folder: Path) -> None:
    if (folder / ADAPTER_CONFIG).exists() and not (recipe.lora and recipe.lora.source):
        raise InputError(
            f"model.source: {folder} also holds an adapter, which Transformers would apply; set lora.source to that "
            "folder too, or move the adapter out of it"
        )
    try:
        if "tie_word_embeddings" not in recipe.model.config:
            refuse_a_wrong_tie(config, folder)
    except ModelError as error:
        raise InputError(f"model.source: {error}") from None
    if left_out := sorted(unused_tensors(config, folder).keys() - _expected_beside(config, folder)):
        more = f" and {len(left_out) - 3:,} more" if len(left_out) > 3 else ""
        text = f"model.source: the config has no place for {', '.join(left_out[:3])}{more}, so they are not loaded"
        warnings.warn(text, stacklevel=1)


def _expected_beside(config: ModelConfig, folder: Path) -> set[str]:
    """Return the names of the tensors that the source's config accounts for, and that an export gets unchanged."""
    published = read_json(folder / "config.json")
    kept = Untrained.in_model(config, folder).tensors
    if any(text_config(published).get(key) for key in DRAFT_LAYER_KEYS):
        return set(kept)
    return {name for name in kept if is_multimodal(published) and "language_model." not in name}


def _source_run(recipe: Recipe, folder: Path) -> str | None:
    """Return the checkpoint that the initial weights were exported from, if they were."""
    if recipe.model.source and is_run(recipe.model.source):
        return recipe.model.source
    origin = origin_of(folder)
    return f"{origin['run']}@{origin.get('iteration')}" if "run" in origin else None


def _was_merged_into_quantized(recipe: Recipe, folder: Path) -> bool:
    origin = origin_of(folder)
    if "precision" not in origin and (run := _source_run(recipe, folder)):  # an earlier release noted nothing of it
        with contextlib.suppress(InputError):
            return is_merged_into_quantized(Reference.of(run).open())
    return bool(origin.get(MERGED_INTO_QUANTIZED))


def _going_on_from_the_adapter(recipe: Recipe, folder: Path) -> str:
    run = _source_run(recipe, folder)
    earlier = Recipe.stored(Reference.of(run).run) if run else None
    if not (run and earlier and earlier.lora and earlier.model.source):
        return "Go on from the adapter itself, with its base as model.source and the adapter as lora.source"
    overrides = [f"model.source={earlier.model.source}", "lora={}", f"lora.source={run}"]
    if tokens := earlier.model.add_tokens:
        overrides.append(f"model.add_tokens={json.dumps(tokens)}")
    return f"Go on from the adapter itself, with `{shlex.join(overrides)}`"


def refuse_quantising_a_merge(recipe: Recipe, config: ModelConfig, folder: Path) -> None:
    if config.quantization and recipe.defaults_version > 1 and _was_merged_into_quantized(recipe, folder):
        raise InputError(
            f"model.source {recipe.model.source} is a LoRA that was merged into quantised weights, and quantising "
            f"those again would round it away. {_going_on_from_the_adapter(recipe, folder)}, or set model.quantize=null"
        )


def loses_its_merge_in_bf16(folder: Path) -> bool:
    origin = origin_of(folder)
    return "run" in origin and origin.get(KEPT_IN_BF16, 1.0) < _LEAST_KEPT


def refuse_rounding_a_merge(recipe: Recipe, config: ModelConfig, folder: Path, precision: str) -> None:
    """Refuse to freeze a merged LoRA in bf16 if that would lose its update.

    Frozen weights have no fp32 copy, so in bf16 they lose whatever of a merged update is finer than bf16.
    """
    is_frozen = any(spec.is_frozen and len(spec.shape) > 1 for spec in config.parameters.values())
    if precision == "bf16" and is_frozen and recipe.defaults_version > 1 and loses_its_merge_in_bf16(folder):
        raise InputError(
            f"model.source {recipe.model.source} is a merged LoRA, of which weights that are frozen in bf16 would keep "
            f"only {origin_of(folder)[KEPT_IN_BF16]:.0%}. "
            f"{_going_on_from_the_adapter(recipe, folder)}, or set train.precision=fp32"
        )


def untrainable_end_tokens(config: ModelConfig, folder: Path, codec: Codec, end_tokens: Sequence[int]) -> list[int]:
    """Return the end tokens that the base was never trained to say, and whose output rows nothing would train."""
    if config.output_trains or vocabulary_modules(config)[1] in adapted_projections(config):
        return []
    frozen = [token for token in end_tokens if token not in config.new_tokens]
    return untrained_tokens(config, folder, frozen, codec.special_tokens) if frozen else []
