"""From a file to a recipe's text and the notes on it."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

from packtrain.errors import InputError
from packtrain.recipe import yaml_file
from packtrain.recipe.recipe import Recipe
from packtrain.recipe.yaml_file import KeyPath
from packtrain.storage import Location
from packtrain.tools.convert import deepspeed, fine_tuning, megatron
from packtrain.tools.convert.conversion import Conversion, Note, Setting


def convert(file: str, devices: int | None) -> tuple[str, list[Note]]:
    text = yaml_file.read(Location.of(file), file)
    if not file.lower().endswith((".json", ".yaml", ".yml")) and "--seq" in text:
        it = megatron.convert_script(text, file, devices)
    elif "base_model" in (settings := _settings(text, file)):
        it = _with_deepspeed(fine_tuning.convert_axolotl(Conversion(file, settings, fine_tuning.AXOLOTL), devices))
    elif "model_name_or_path" in settings:
        it = Conversion(file, settings, fine_tuning.LLAMA_FACTORY)
        it = _with_deepspeed(fine_tuning.convert_llama_factory(it, devices))
    elif any(name.startswith(("zero_optimization.", "train_")) for name in settings):
        it = deepspeed.convert_config(Conversion(file, settings, deepspeed.TABLE), devices)
    else:
        raise InputError(f"{file} is no Megatron launch script, DeepSpeed config, or Axolotl or LLaMA-Factory YAML")
    it.account_for_the_rest()
    return yaml_file.dump(_recipe(it)), it.notes


def _settings(text: str, file: str) -> dict[str, Setting]:
    """JSON is YAML too, once its tabs are spaces."""
    raw, lines = yaml_file.parse(text.expandtabs(1) if text.lstrip().startswith("{") else text, file)

    def flat(value: Any, path: KeyPath) -> Iterator[tuple[str, Setting]]:
        if isinstance(value, dict):
            for key, each in value.items():
                yield from flat(each, (*path, key))
        elif value is not None:
            yield ".".join(map(str, path)), Setting(value, lines.get(path, 1))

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
    """What a DeepSpeed config states wins over the trainer's own settings, except for the batch and the length."""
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
    try:
        Recipe(**raw)
    except InputError as error:
        it.note("to do", "the recipe", f"it is not valid as it stands: {error}")
    return raw
