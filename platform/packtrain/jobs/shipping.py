"""The folder that a job starts in: the recipe, and the local files that are small enough to go with it."""

from __future__ import annotations

import json
import os
import shutil
import warnings
from pathlib import Path
from typing import Any

from packtrain.checkpoint.references import is_run
from packtrain.data.documents.listing import files_of_source
from packtrain.data.documents.readers.megatron import tokens_file
from packtrain.data.documents.sources import is_saved_dataset
from packtrain.data.documents.splits import ALL
from packtrain.errors import InputError
from packtrain.model.files import PROCESSOR_FILES, SMALL_FILES, files_matching
from packtrain.plugins.imports import source_files
from packtrain.recipe.data import Source
from packtrain.recipe.inputs import NamedInput, named_inputs
from packtrain.recipe.paths import BUILTIN, named_functions
from packtrain.recipe.phases import CHANGEABLE, SOURCE_KEY
from packtrain.recipe.recipe import Recipe
from packtrain.storage.location import Location
from packtrain_models.files.hf_folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS

LIMIT = 100 << 20  # bytes in all; Ray holds a job's folder in the head's memory
RECIPE = "recipe.yaml"


def pack(recipe: Recipe, folder: Path) -> None:
    """Fill the job's folder with the recipe, and with the local files that can go along.

    What does not fit, and any absolute path that is not on this machine, is left for the cluster to find.
    """
    packer = _Packer(folder, recipe.defaults_version)
    model = recipe.model
    data = recipe.data
    overrides: dict[str, Any] = {}
    for key, source in recipe.sources_by_key().items():
        if changes := packer.source(key, source):
            overrides |= changes | {f"{key}.dataset": None}
    if data.chat_template and os.path.isfile(data.chat_template):
        template = {"template.jinja": data.chat_template}
        if shipped := packer.copy("data.chat_template", template):
            overrides["data.chat_template"] = f"{shipped}/template.jinja"
    for number, task in enumerate(recipe.evaluation.tasks):
        overrides |= packer.source(f"evaluation.tasks.{number}", task.source)
    for named in named_inputs(recipe):
        if files := _local_files(named):
            overrides[named.key] = packer.copy(named.key, files) or named.name
    for key, section in (("objective.path", recipe.objective), ("optim.path", recipe.optim)):
        if ":" in section.kind and (modules := source_files(section.kind, section.path)):
            overrides[key] = packer.copy(key, modules) or section.path
    for key, (name, code_path) in named_functions(recipe).items():
        if modules := source_files(name, code_path):
            overrides[key] = packer.copy(key, modules) or code_path
    if model.code and (modules := source_files(model.code, model.code_path)):
        overrides["model.code_path"] = packer.copy("model.code_path", modules) or model.code_path
    (folder / RECIPE).write_bytes(recipe.override(overrides).to_yaml().encode())


def _local_files(named: NamedInput) -> dict[str, str]:
    """Return the paths of the files that a job needs of an input, by their names. Only a local folder has any."""
    folder = named.name
    if named.content == "adapter":
        names = [ADAPTER_CONFIG, ADAPTER_WEIGHTS] if os.path.isfile(f"{folder}/{ADAPTER_CONFIG}") else []
    elif os.path.isabs(folder) and os.path.isdir(folder) and not is_run(folder):
        weights = (*PROCESSOR_FILES, "*.safetensors", "*.index.json") if named.content == "model" else ()
        names = files_matching(Path(folder), (*SMALL_FILES, *weights))
    else:
        names = []
    return {name: f"{folder}/{name}" for name in names}


def typed_overrides(recipe: Recipe) -> list[str]:
    """Return the overrides that steer a run, for the job's command line.

    The job's recipe has their values already, but cannot tell that they were overrides.
    """
    values = recipe.by_key() | {f"data.sources.{n}.weight": each.weight for n, each in enumerate(recipe.data.sources)}
    typed = {"optim.groups" if key.startswith("optim.groups.") else key for key in recipe.typed}
    steering = (key for key in sorted(typed) if key in (*CHANGEABLE, "defaults_version") or SOURCE_KEY.fullmatch(key))
    return [f"{key}={json.dumps(values[key])}" for key in steering if key in values]


class _Packer:
    def __init__(self, folder: Path, defaults_version: int) -> None:
        self._folder = folder
        self._defaults_version = defaults_version
        self._room = LIMIT

    def source(self, key: str, source: Source) -> dict[str, str]:
        """Copy the source if it can go along, and return the overrides that name it in the job."""
        if source.dataset is not None:
            return {f"{key}.path": self._dataset(key, source.dataset)}
        path = source.path
        if path is None or path.startswith(BUILTIN) or not Location.of(path).is_local:
            return {}
        if is_saved_dataset(path):
            shipped = self.copy(key, {name: f"{path}/{name}" for name in Location.of(path).names(recursive=True)})
            return {f"{key}.path": shipped} if shipped else {}
        try:
            found = files_of_source(key, source, self._defaults_version)
        except InputError:
            if os.path.isabs(path):
                return {}
            raise
        files = {}
        for number, file in enumerate(found):  # numbered, since files of different folders may share a name
            for each in (file, tokens_file(file)) if file.name.endswith(".idx") else (file,):
                files[f"{number:05}-{each.name}"] = each.path
        shipped = self.copy(key, files)
        return {f"{key}.path": f"{shipped}/*", f"{key}.split": ALL} if shipped else {}  # only its split was copied

    def _dataset(self, key: str, dataset: Any) -> str:
        parts = dataset.values() if isinstance(dataset, dict) else [dataset]
        self._room -= sum(part.data.nbytes * len(part) // max(len(part.data), 1) for part in parts)
        if self._room < 0:
            raise InputError(
                f"{key} is an in-memory dataset, and a job can bring {LIMIT >> 20} MiB in all; "
                "save_to_disk it where the cluster can read it, and give that path"
            )
        dataset.save_to_disk(self._folder / key)
        return key

    def copy(self, key: str, files: dict[str, str]) -> str | None:
        try:
            size = sum(map(os.path.getsize, files.values()))
            if size > self._room:
                warnings.warn(
                    f"{key} is {size >> 20} MiB and a job can bring {LIMIT >> 20} MiB in all, so the cluster's head "
                    "must find it at the same path",
                    stacklevel=2,
                )
                return None
            self._room -= size
            for name, path in files.items():
                (self._folder / key / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, self._folder / key / name)
        except OSError as error:
            raise InputError(f"{key}: {error.filename} cannot be copied: {error.strerror}") from None
        return key
