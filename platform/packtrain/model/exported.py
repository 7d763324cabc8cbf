"""A checkpoint's model as a folder, with what it needs of the model that its run started from."""

from __future__ import annotations

import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from packtrain.checkpoint.export import Frozen, config_of, described_config, export_unties_embeddings
from packtrain.checkpoint.model_folder import MERGED_INTO_QUANTIZED, ModelFolderContents, write_description, write_model
from packtrain.checkpoint.references import is_run
from packtrain.checkpoint.store import StoredCheckpoint
from packtrain.errors import InputError
from packtrain.model.cache import ModelPart
from packtrain.model.files import (
    VOCABULARIES,
    adapter_digest,
    adapter_folder,
    revision_with_weights,
    weights_digest,
    weights_folder,
)
from packtrain.model.kept_inputs import with_its_base_restored
from packtrain.model.reward_head import HEAD, as_a_classifier, is_a_reward_model
from packtrain.model.untrained import Untrained
from packtrain.plugins.user_code import import_model_code
from packtrain.recipe.recipe import Recipe
from packtrain.storage.location import Location, is_temporary
from packtrain_models.adapters import adapted_projections, vocabulary_modules, weight_name
from packtrain_models.boxes import Box
from packtrain_models.config import ModelConfig
from packtrain_models.errors import ModelError
from packtrain_models.files.peft_export import adapter_contents
from packtrain_models.files.untrained import DRAFT_LAYER_KEYS, OtherChanges, as_written
from packtrain_models.parameters import new_rows_name


def export_model(
    checkpoint: StoredCheckpoint,
    run: Location,
    folder: Path,
    precision: str | None,
    part: ModelPart = "weights",
    original_base: bool = False,
) -> None:
    """Fill an empty folder with that part of the checkpoint's model, and with its run's tokenizer.

    With `original_base`, the frozen matrices are as they were before they were quantised.
    """
    if part == "weights":
        write_model(contents_of(checkpoint, run, original_base), folder, precision)
    elif part == "adapter":
        from packtrain.model.exported_adapter import write_adapter  # which builds on this module

        write_adapter(checkpoint, run, folder, precision or "fp32")
    else:
        files = tokenizer_files_of(checkpoint, run)
        described = described_config(checkpoint, "multimodal" in checkpoint.about)
        write_description(
            described, export_unties_embeddings(config_of(checkpoint)), files, folder, precision or "fp32"
        )


def tokenizer_files_of(checkpoint: StoredCheckpoint, run: Location) -> dict[str, bytes]:
    """Return the run's tokenizer, and import any module of the user's that its model needs."""
    names = [name for name in (run / "tokenizer").names() if not is_temporary(name)]
    if not set(names) & set(VOCABULARIES):
        raise InputError(
            f"{run / 'tokenizer'} is missing or holds no tokenizer, and the model would be of no use without it. "
            f"Restore that folder, or have `packtrain train {run}` write it again"
        )
    if checkpoint.about.get("implementation") and (model := stored_recipe_of(checkpoint, run).model).code:
        import_model_code(model.code, model.code_path)
    return {name: (run / "tokenizer" / name).read() for name in names}


def contents_of(checkpoint: StoredCheckpoint, run: Location, original_base: bool = False) -> ModelFolderContents:
    """Gather the checkpoint's model, with its frozen and its untrained tensors and its small files."""
    files = tokenizer_files_of(checkpoint, run)
    config = config_of(checkpoint)
    has_frozen = any(spec.is_frozen for spec in checkpoint.parameters.values())
    frozen = initial_reader(checkpoint, run, original_base) if has_frozen else None
    untrained = Untrained(is_whole=False) if is_a_reward_model(config) else untrained_of(checkpoint, run)
    contents = ModelFolderContents.of(checkpoint, frozen, is_multimodal=untrained.names is not None)
    tensors = {name: as_written(each, config) for name, each in untrained.tensors.items()}
    if untrained.names is not None and (changes := changes_beside_the_text_model(checkpoint, run)):
        try:
            tensors |= changes.merged_into(untrained.tensors)
        except ModelError as error:
            raise InputError(f"lora.source: {error}") from None
    origin: dict[str, Any] = {"run": str(run), "iteration": checkpoint.iteration}
    if is_merged_into_quantized(checkpoint) and not original_base:
        origin[MERGED_INTO_QUANTIZED] = True
    described = contents.described if untrained.is_whole else _without_a_draft_layer(contents.described)
    files = untrained.files | files
    if is_a_reward_model(config):
        described, files = as_a_classifier(described, files)
        contents = replace(contents, left_out=(config.architecture.output,), is_untied=False)
    return replace(contents, described=described, untrained=tensors, names=untrained.names, files=files, origin=origin)


def is_merged_into_quantized(checkpoint: StoredCheckpoint) -> bool:
    """Return whether LoRA is merged into quantised matrices, so that quantising them again would round it away."""
    table = checkpoint.parameters
    adapted = (name.partition(".lora_")[0] for name in table if ".lora_" in name)
    return any(table[name].quantization for module in adapted for name in (module, f"{module}.weight") if name in table)


def _without_a_draft_layer(described: dict[str, Any]) -> dict[str, Any]:
    inner = {"text_config": _without_a_draft_layer(described["text_config"])} if described.get("text_config") else {}
    return described | {key: 0 for key in DRAFT_LAYER_KEYS if described.get(key)} | inner


def changes_beside_the_text_model(checkpoint: StoredCheckpoint, run: Location) -> OtherChanges | None:
    """Return what the run's initial adapter changes in the other parts of a multimodal model."""
    if "multimodal" not in checkpoint.about or not checkpoint.about["identity"].get("lora.source"):
        return None
    folder = adapter_folder(recipe_of_the_base(checkpoint, run).lora)
    return OtherChanges.of(folder, config_of(checkpoint)) if folder else None


def refuse_what_no_adapter_holds(config: ModelConfig, run: Location) -> None:
    if not (adapted := adapted_projections(config)):
        raise InputError(f"{run} was not trained with lora, so it has no adapter; export the whole model")
    if others := [name for name in config.added_parameters if config.parameters[name].trains and name != HEAD]:
        raise InputError(f"{run} also trained {others[0]}, which an adapter cannot hold; export the whole model")
    for module in {*vocabulary_modules(config)} & {*adapted}:
        if new_rows_name(weight_name(config, module)) in config.parameters:
            raise InputError(
                f"{run} trained both LoRA and new tokens' rows in {module}, which PEFT cannot load together; export "
                "the whole model"
            )


def stored_recipe_of(checkpoint: StoredCheckpoint, run: Location) -> Recipe:
    return Recipe.stored(run) or Recipe.from_stored(checkpoint.about["history"]["recipe"])


def recipe_of_the_base(checkpoint: StoredCheckpoint, run: Location) -> Recipe:
    """Return the run's recipe, which says where its initial weights are now."""
    recipe = stored_recipe_of(checkpoint, run)
    if (source := recipe.model.source) and is_run(source) and not recipe.model.revision:  # an earlier release's
        revision = revision_with_weights(source, checkpoint.about["identity"]["model.source"])
        recipe = recipe.override({"model.revision": revision})
    return with_its_base_restored(recipe, run)


def untrained_of(checkpoint: StoredCheckpoint, run: Location) -> Untrained:
    """Find the tensors that were not trained, in the run's own copy or else in the model that it started from.

    A run of an earlier release has no copy. If its source is gone too, its text model is still worth exporting.
    """
    about = checkpoint.about
    if kept := Untrained.kept_by(run):
        return kept
    has_frozen = any(spec.is_frozen for spec in checkpoint.parameters.values())
    expects_some = "multimodal" in about or any(about["config"].get(key) for key in DRAFT_LAYER_KEYS)
    if not about.get("identity", {}).get("model.source") or not (expects_some or has_frozen):
        return Untrained()
    model = recipe_of_the_base(checkpoint, run).model
    try:
        folder = weights_folder(model, config := config_of(checkpoint))
        if folder and any(
            weights_digest(folder, whole) == about["identity"]["model.source"] for whole in (False, True)
        ):
            return Untrained.in_model(config, folder)
        problem = f"model.source {model.source} is not the model that the run started from"
    except InputError as error:
        problem = str(error)
    lacking = "the multimodal parts" if "multimodal" in about else "its layer for multi-token prediction"
    warnings.warn(f"{problem}. The export has the text model alone, without {lacking}", stacklevel=1)
    return Untrained(is_whole=False)


def initial_reader(checkpoint: StoredCheckpoint, run: Location, original: bool = False) -> Frozen:
    """Return a reader of the run's initial weights. Refuse them if they have changed since the run began."""
    config = config_of(checkpoint)
    identity = checkpoint.about["identity"]
    recipe = recipe_of_the_base(checkpoint, run)
    fix = f"Its frozen weights are in no checkpoint; put them back, or correct {run / 'recipe.yaml'}"
    try:
        folder = weights_folder(recipe.model, config)
        needs_adapter = any(config.parameters[name].is_frozen for name in adapter_contents(config).values())
        adapter = adapter_folder(recipe.lora) if needs_adapter else None
    except InputError as error:
        raise InputError(f"{error}. {fix}") from None
    if (folder and weights_digest(folder, whole=True)) != identity["model.source"]:
        raise InputError(f"model.source {recipe.model.source} is not the model that the run started from. {fix}")
    if adapter and adapter_digest(adapter) != identity["lora.source"]:
        raise InputError(f"lora.source {adapter} is not the adapter that the run started from. {fix}")
    if config.quantization and not original and (missing := config.quantization.missing_library()):
        raise InputError(missing)
    return reader_of(config.without_quantization() if original else config, identity["seed"], folder, adapter)


def reader_of(config: ModelConfig, seed: int, folder: Path | None, adapter: Path | None) -> Frozen:
    import torch

    from packtrain_models.files.weights import initial_weights

    source = initial_weights(config, seed, folder, adapter)

    def read(name: str, box: Box) -> np.ndarray:
        values = torch.empty(box.shape)
        source.read(name, box, values)
        return values.numpy()

    return read
