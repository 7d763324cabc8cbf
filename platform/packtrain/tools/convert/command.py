"""From a file to a recipe's text and the notes on it."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

from packtrain.errors import InputError
from packtrain.recipe import yaml_file
from packtrain.recipe.recipe import Recipe
from packtrain.recipe.yaml_file import KeyPath
from packtrain.tools.convert import deepspeed, fine_tuning, megatron
from packtrain.tools.convert.conversion import Conversion, Note, Setting


def convert(file: str, devices: int | None) -> tuple[str, list[Note]]:
    text = _read(file)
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


def _read(file: str) -> str:
    try:
        with open(file, "rb") as opened:
            return yaml_file.decode(opened.read(yaml_file.MAX_BYTES + 1), file)
    except OSError as error:
        raise InputError(f"{file} cannot be read: {error.strerror or error}") from None


def _settings(text: str, file: str) -> dict[str, Setting]:
    """JSON is YAML too, once its tabs are spaces."""
    raw, lines = yaml_file.parse(text.expandtabs(1) if text.lstrip().startswith("{") else text, file)

    def flat(value: Any, path: KeyPath) -> Iterator[tuple[str, Setting]]:
        if isinstance(value, dict):
            for key, each in value.items():
                yield from flat(each, (*path, key))
        elif value is not None:
            yield ".".join(map(str, path)), Setting(value, file, lines.get(path, 1))

    return dict(flat(raw, ()))


def _with_deepspeed(it: Conversion) -> Conversion:
    if not (path := str(it.get("deepspeed", ""))):
        return it
    if found := next(filter(os.path.isfile, (path, os.path.join(os.path.dirname(it.file), path))), None):
        config = deepspeed.convert_config(Conversion(found, _settings(_read(found), found), deepspeed.TABLE), None)
        config.account_for_the_rest()
        it.keys |= {key: value for key, value in config.keys.items() if key.startswith(("parallel.", "memory."))}
        it.keys |= {key: value for key, value in config.keys.items() if key in ("optim.lr", "optim.clip")}
        it.notes += [note for note in config.notes if note.verdict != "translated" or note.text in it.keys]
    else:
        it.note("to do", "deepspeed", f"{path} was not found; set parallel.zero to its stage")
    return it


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
