"""A checkpoint's model as a folder, with what it needs of the model that its run started from."""

from __future__ import annotations

import importlib.util
import shutil
import warnings
from pathlib import Path

import numpy as np

from packtrain.checkpoint.export import Frozen, config_of, export_adapter, export_config, export_weights
from packtrain.checkpoint.references import is_run
from packtrain.checkpoint.store import Checkpoint
from packtrain.errors import InputError
from packtrain.model.cache import Part
from packtrain.model.files import (
    PROCESSOR_FILES,
    VOCABULARIES,
    adapter_digest,
    adapter_folder,
    revision_with_weights,
    weights_digest,
    weights_folder,
)
from packtrain.plugins.user_code import import_model_code
from packtrain.recipe.recipe import Recipe
from packtrain.storage.location import Location, is_temporary
from packtrain_models.adapters import adapted_projections, vocabulary_modules, weight_name
from packtrain_models.config import ModelConfig
from packtrain_models.files.peft_folder import adapter_contents
from packtrain_models.four_bit import MISSING_LIBRARY
from packtrain_models.parameters import new_rows_name
from packtrain_models.sharding import Box


def export_model(
    checkpoint: Checkpoint,
    run: Location,
    folder: Path,
    precision: str,
    part: Part = "weights",
    original_base: bool = False,
) -> None:
    """Fill an empty folder with that part of the checkpoint's model, and with its run's tokenizer.

    With `original_base`, the frozen matrices are as they were before they were quantised.
    """
    frozen = [name for name, spec in checkpoint.parameters.items() if spec.is_frozen]
    tokenizer = [name for name in (run / "tokenizer").names() if not is_temporary(name)]
    if not set(tokenizer) & set(VOCABULARIES):
        raise InputError(
            f"{run / 'tokenizer'} is missing or holds no tokenizer, and the model would be of no use without it. "
            f"Restore that folder, or have `packtrain train {run}` write it again"
        )
    if checkpoint.about.get("implementation") and (model := recipe_of_the_base(checkpoint, run).model).code:
        import_model_code(model.code, model.code_path)
    if part == "weights":
        initial = initial_reader(checkpoint, run, original_base) if frozen else None
        source = multimodal_source(checkpoint, run) if "multimodal" in checkpoint.about else None
        export_weights(checkpoint, folder, precision, frozen=initial, multimodal=source)
        for name in PROCESSOR_FILES:
            if source and (source / name).exists():
                shutil.copyfile(source / name, folder / name)
    elif part == "files":
        export_config(checkpoint, folder, precision, is_multimodal="multimodal" in checkpoint.about)
    else:
        config = config_of(checkpoint)
        refuse_what_no_adapter_holds(config, run)
        needs_the_base = {*frozen} & {*adapter_contents(config).values()}
        export_adapter(checkpoint, folder, precision, initial_reader(checkpoint, run) if needs_the_base else None)
    for name in tokenizer:
        (folder / name).write_bytes((run / "tokenizer" / name).read())


def refuse_what_no_adapter_holds(config: ModelConfig, run: Location) -> None:
    if not (adapted := adapted_projections(config)):
        raise InputError(f"{run} was not trained with lora, so it has no adapter; export the whole model")
    if others := [name for name in config.added_parameters if config.parameters[name].trains]:
        raise InputError(f"{run} also trained {others[0]}, which an adapter cannot hold; export the whole model")
    for module in {*vocabulary_modules(config)} & {*adapted}:
        if new_rows_name(weight_name(config, module)) in config.parameters:
            raise InputError(
                f"{run} trained both LoRA and new tokens' rows in {module}, which PEFT cannot load together; export "
                "the whole model"
            )


def recipe_of_the_base(checkpoint: Checkpoint, run: Location) -> Recipe:
    """The run's, which says where its initial weights are now."""
    recipe = Recipe.stored(run) or Recipe.from_stored(checkpoint.about["history"]["recipe"])
    if (source := recipe.model.source) and is_run(source) and not recipe.model.revision:  # an earlier release's
        revision = revision_with_weights(source, checkpoint.about["identity"]["model.source"])
        return recipe.override({"model.revision": revision})
    return recipe


def multimodal_source(checkpoint: Checkpoint, run: Location) -> Path | None:
    """The folder that has the tensors that were not trained. Without it, the text model is still worth exporting."""
    model = recipe_of_the_base(checkpoint, run).model
    try:
        folder = weights_folder(model, config_of(checkpoint))
        digest = checkpoint.about["identity"]["model.source"]
        if folder and any(weights_digest(folder, whole) == digest for whole in (False, True)):
            return folder
        problem = f"model.source {model.source} is not the model that the run started from"
    except InputError as error:
        problem = str(error)
    warnings.warn(f"{problem}. The export has the text model alone, without the multimodal parts", stacklevel=1)
    return None


def initial_reader(checkpoint: Checkpoint, run: Location, original: bool = False) -> Frozen:
    """A reader of the run's initial weights. Refuses them if they have changed since it began."""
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
    if config.is_quantized and not original and not importlib.util.find_spec("bitsandbytes"):
        raise InputError(MISSING_LIBRARY)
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
