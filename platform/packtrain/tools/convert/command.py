"""From a file to a recipe's text and the notes on it."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

from packtrain.errors import InputError
from packtrain.recipe import yaml_file
from packtrain.recipe.recipe import UNCONVERTED, Recipe, first_problem
from packtrain.recipe.yaml_file import KeyPath
from packtrain.storage.location import Location
from packtrain.tools.convert import axolotl, deepspeed, llama_factory, megatron, trl
from packtrain.tools.convert.conversion import Conversion, ForeignSetting, Note, Verdict

_DECIDING_WHAT_IS_TRAINED = (
    "lora.targets",
    "lora.source",
    "lora.modules_to_save",
    "lora.dropout",
    "objective.kind",
    "objective.clip",
    "objective.temperature",
    "objective.label_smoothing",
    "objective.desirable_weight",
    "objective.undesirable_weight",
    "rollouts.group",
    "rollouts.max_tokens",
    "rollouts.scale_rewards",
    "model.add_tokens",
)


def convert(file: str, devices: int | None) -> tuple[str, list[Note]]:
    """Return the recipe and the notes. One that would train something else has a key that keeps it from loading."""
    text = yaml_file.read(Location.of(file), file)
    if not file.lower().endswith((".json", ".yaml", ".yml")) and "--seq" in text:
        it = megatron.convert_script(text, file, devices)
    elif "base_model" in (settings := _settings(text, file)):
        it = _with_deepspeed(axolotl.convert_file(Conversion(file, settings, axolotl.TABLE), devices))
    elif "model_name_or_path" in settings and trl.is_trl_file(settings):
        it = _with_deepspeed(trl.convert_file(Conversion(file, settings, trl.TABLE), devices))
    elif "model_name_or_path" in settings:
        it = _with_deepspeed(llama_factory.convert_file(Conversion(file, settings, llama_factory.TABLE), devices))
    elif any(name.startswith(("zero_optimization.", "train_batch_size", "train_micro_batch")) for name in settings):
        it = deepspeed.convert_config(Conversion(file, settings, deepspeed.TABLE), devices)
    else:
        raise InputError(
            f"{file} is no Megatron launch script, DeepSpeed config, or YAML of Axolotl, LLaMA-Factory or TRL"
        )
    recipe = _valid_recipe(it)
    it.account_for_the_rest()
    if unconverted := [f"{note.setting}: {note.text}" for note in it.notes if note.verdict == "unconverted"]:
        recipe = {UNCONVERTED: unconverted} | recipe
    return yaml_file.dump(recipe), it.notes


def _settings(text: str, file: str) -> dict[str, ForeignSetting]:
    """Parse a YAML or JSON file into its settings by dotted name. JSON is YAML too, once its tabs are spaces."""
    raw, lines = yaml_file.parse(text.expandtabs(1) if text.lstrip().startswith("{") else text, file)

    def flat(value: Any, path: KeyPath) -> Iterator[tuple[str, ForeignSetting]]:
        if isinstance(value, dict):
            for key, each in value.items():
                yield from flat(each, (*path, key))
        elif value is not None:
            yield ".".join(map(str, path)), ForeignSetting(value, lines.get(path, 1))

    return dict(flat(raw, ()))


def _with_deepspeed(it: Conversion) -> Conversion:
    if not (path := str(it.get("deepspeed", ""))):
        return it
    if found := next(filter(os.path.isfile, (path, os.path.join(os.path.dirname(it.file), path))), None):
        settings = _settings(yaml_file.read(Location.of(found), found), found)
        _take_over(it, deepspeed.convert_config(Conversion(found, settings, deepspeed.TABLE), None))
    else:
        it.note("to do", "deepspeed", f"{path} was not found; set parallel.zero to its stage")
    return it


def _take_over(it: Conversion, config: Conversion) -> None:
    """Merge a DeepSpeed config's settings into the conversion.

    What it states wins over the trainer's own settings, except for the batch and the length.
    """
    for name in ("gradient_accumulation_steps", "train_micro_batch_size_per_gpu", "train_batch_size"):
        if name in config:
            config.note("no effect", name, "Transformers' trainer requires it to agree with its own setting")
    if (steps := "scheduler.params.total_num_steps") in config:
        agrees = config.number(steps) == it.keys.get("train.iterations")
        config.note("no effect" if agrees else "unsupported", steps, "the schedule ends with the run")
    config.account_for_the_rest()
    stated = {"parallel.zero", *(note.text for note in config.notes if note.verdict == "translated")}
    for name, key in it.table.keys.items():
        if name in it and key in stated and it.keys.get(key, config.keys[key]) != config.keys[key]:
            it.note("no effect", name, f"{config.file} sets {key} instead")
    it.keys |= {key: config.keys[key] for key in stated}
    it.notes += [note for note in config.notes if note.verdict != "to do"]


def _valid_recipe(it: Conversion) -> dict[str, Any]:
    """Return the converted recipe without each value that a recipe cannot have, which gets a note instead."""
    batch = it.keys.get("batch.global_size")
    replicas = it.keys.get("parallel.data")
    if isinstance(batch, int) and isinstance(replicas, int) and 0 < batch < replicas:
        it.keys["parallel.data"] = batch
        it.note("to do", "parallel.data", f"a batch of {batch} has work for only that many of the {replicas} replicas")
    while found := first_problem(raw := _recipe(it)):
        path, problem = found
        key = next((key for key in it.keys if f"{path}.".startswith(f"{key}.")), None)
        names = [name for name, recipe_key in it.table.keys.items() if recipe_key == key and name in it]
        left_out = f", so {key} is left out" if key else ""
        for name in names or [key or "the recipe"]:
            verdict: Verdict = "unconverted" if key in _DECIDING_WHAT_IS_TRAINED else "to do"
            it.note(verdict, name, f"the recipe would not be valid{left_out} ({path or 'it'}: {problem})")
        if key is None:
            break
        del it.keys[key]
    it.notes[:] = dict.fromkeys(it.notes)
    return raw


def _recipe(it: Conversion) -> dict[str, Any]:
    raw: dict[str, Any] = {}
    for key, value in sorted(it.keys.items(), key=lambda item: list(Recipe.model_fields).index(item[0].split(".")[0])):
        *sections, name = key.split(".")
        holder = raw
        for section in sections:
            holder = holder.setdefault(section, {})
        holder[name] = value
    if "model" not in raw:
        raw = {"model": {"source": "MODEL"}} | raw
        it.note("to do", "model.source", "the file names no model")
    if "sources" not in raw.setdefault("data", {}):
        raw["data"]["sources"] = ["DATA"]
        it.note("to do", "data.sources", "the file names no data")
    if not raw.setdefault("train", {}).keys() & {"iterations", "epochs"}:
        raw["train"]["epochs"] = 1
        it.note("to do", "train.epochs", "the file does not give the run's length")
    return raw
