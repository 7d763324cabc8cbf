"""A checkpoint's LoRA as a PEFT adapter, which loads through the class and the base that its config names."""

from __future__ import annotations

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from packtrain.checkpoint.export import DTYPES, MergedWeights, config_of, described_config
from packtrain.checkpoint.model_folder import (
    ModelFolderContents,
    warn_of_a_lost_bias,
    write_files,
    write_model,
    write_origin,
)
from packtrain.checkpoint.references import is_run
from packtrain.checkpoint.store import StoredCheckpoint
from packtrain.model.exported import (
    changes_beside_the_text_model,
    initial_reader,
    reader_of,
    recipe_of_the_base,
    refuse_what_no_adapter_holds,
    stored_recipe_of,
    tokenizer_files_of,
    untrained_of,
)
from packtrain.model.files import stored_precision, weights_folder
from packtrain.model.reward_head import as_a_classifier, is_a_reward_model
from packtrain.recipe.model import Model
from packtrain.recipe.paths import is_in_a_jobs_folder
from packtrain.storage.location import Location
from packtrain_models.files.hf_folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS, read_json, write_tensors
from packtrain_models.files.peft_export import adapter_contents, describe_adapter
from packtrain_models.files.untrained import as_written
from packtrain_models.stored.tensors import ExportedTensor

BASE = "base"


def write_adapter(checkpoint: StoredCheckpoint, run: Location, folder: Path, precision: str) -> None:
    files = tokenizer_files_of(checkpoint, run)
    config = config_of(checkpoint)
    refuse_what_no_adapter_holds(config, run)
    needs_the_base = any(config.parameters[name].is_frozen for name in adapter_contents(config).values())
    weights = MergedWeights.of(checkpoint, initial_reader(checkpoint, run) if needs_the_base else None)
    multimodal = checkpoint.about.get("multimodal")
    tensors = weights.adapter(multimodal is not None)
    described = describe_adapter(config, multimodal is not None)
    if others := changes_beside_the_text_model(checkpoint, run):
        tensors |= {each.key: ExportedTensor.copy_of(each) for each in others.stored}
        sizes = {module: (pair.a.shape[0], pair.scale) for module, pair in others.pairs.items()}
        described = describe_adapter(config, True, sizes, others.modules_to_save)
    with open(folder / ADAPTER_WEIGHTS, "wb") as file:
        write_tensors(tensors, file, DTYPES[precision][0])
    model = stored_recipe_of(checkpoint, run).model
    described |= _class_to_load(multimodal) | {"base_model_name_or_path": model.source, "revision": model.revision}
    if is_a_reward_model(config):  # PEFT trains and saves the head of such a task by itself
        described["task_type"] = "SEQ_CLS"
        files = as_a_classifier(described_config(checkpoint, False), files)[1]
    write_files(files | {ADAPTER_CONFIG: json.dumps(described, indent=2).encode()}, folder)
    write_origin({"run": str(run), "iteration": checkpoint.iteration, "precision": precision}, folder)
    warn_of_a_lost_bias(config)


def _class_to_load(multimodal: dict[str, Any] | None) -> dict[str, Any]:
    """Return the keys of the adapter's config that tell PEFT which model class to load.

    The task CAUSAL_LM makes PEFT use AutoModelForCausalLM, which for many multimodal models is another class.
    """
    if multimodal is None:
        return {"task_type": "CAUSAL_LM"}
    from transformers.models.auto import modeling_auto

    model_type = multimodal.get("model_type")
    whole = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(model_type)
    whole = whole or next(iter(multimodal.get("architectures") or ()), None)
    if whole in (None, modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model_type)):
        return {"task_type": "CAUSAL_LM"}
    return {"task_type": None, "auto_mapping": {"base_model_class": whole, "parent_library": "transformers"}}


def _source_names_the_base(model: Model, checkpoint: StoredCheckpoint) -> bool:
    """Return whether the name in `model.source` leads Transformers to the model that the adapter was trained on."""
    if not model.source or is_run(model.source) or is_in_a_jobs_folder(model.source):
        return False
    changed = {key for key in model.config if "drop" not in key and key != "max_position_embeddings"}
    began_with = {key: checkpoint.about["identity"].get(f"model.config.{key}") for key in checkpoint.about["config"]}
    return not changed and began_with == checkpoint.about["config"]  # a phase may have changed the positions' encoding


def write_base_if_peft_cannot_find_it(checkpoint: StoredCheckpoint, run: Location, draft: Path, out: Path) -> None:
    """Write the base beside the adapter in `draft`, if no name leads PEFT to it. `out` is where the draft will be."""
    if _source_names_the_base(stored_recipe_of(checkpoint, run).model, checkpoint):
        return
    import torch

    config = replace(config_of(checkpoint), parameter_changes=())
    source = weights_folder(recipe_of_the_base(checkpoint, run).model, config)
    initial_reader(checkpoint, run, original=True)  # refuses a source that has changed
    read = reader_of(config, checkpoint.about["identity"]["seed"], source, None)
    untrained = untrained_of(checkpoint, run)
    contents = ModelFolderContents(
        config,
        lambda name, box: torch.from_numpy(read(name, box)),
        described_config(checkpoint, untrained.names is not None),
        stored_precision(config, source) if source else "fp32",
        untrained={name: as_written(each, config) for name, each in untrained.tensors.items()},
        names=untrained.names,
        files=untrained.files | tokenizer_files_of(checkpoint, run),
    )
    (draft / BASE).mkdir()
    write_model(contents, draft / BASE)
    named = {"base_model_name_or_path": str(out.absolute() / BASE), "revision": None}
    (draft / ADAPTER_CONFIG).write_text(json.dumps(read_json(draft / ADAPTER_CONFIG) | named, indent=2))
