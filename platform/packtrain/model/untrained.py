"""What an export takes unchanged from the model that its run started from, and the run's own copy of that.

These are a multimodal model's other parts and its processor's files, and a layer for multi-token prediction.
"""

from __future__ import annotations

import json
import re
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from packtrain.checkpoint.model_folder import write_files, write_weights_with_progress
from packtrain.model.cache import atomic_cache_folder, folder_of_a_copy, in_use
from packtrain.model.files import PROCESSOR_FILES, files_matching
from packtrain.model.kept_inputs import COPIED_FROM, COPIES, files_of_a_copy, is_a_copy_of
from packtrain.storage.location import Location, copy_files
from packtrain_models.config import ModelConfig
from packtrain_models.files.hf_folder import read_json, stored_tensors
from packtrain_models.files.stored_weights import unused_tensors
from packtrain_models.published import is_multimodal, text_config
from packtrain_models.stored.tensors import ExportedTensor, StoredTensor

_FOLDER = "untrained"
_NAMES = "names.json"


@dataclass(frozen=True)
class Untrained:
    tensors: dict[str, StoredTensor] = field(default_factory=dict)  # by their names in the files
    names: dict[str, str] | None = None  # of a multimodal model: by the text model's name for a tensor, the files' name
    files: dict[str, bytes] = field(default_factory=dict)
    is_whole: bool = True  # False if it lacks a layer that came after the model's last

    @classmethod
    def in_model(cls, config: ModelConfig, folder: Path) -> Untrained:
        published = read_json(folder / "config.json")
        tensors = unused_tensors(config, folder)
        is_whole = text_config(published).get("num_hidden_layers") in (None, config.to_hf().get("num_hidden_layers"))
        if not is_whole:  # model.config has left layers out
            tensors = {name: each for name, each in tensors.items() if not _is_in_a_text_layer(name)}
        if not is_multimodal(published):
            return cls(tensors, is_whole=is_whole)
        names = {name: each.name for name, each in stored_tensors(folder).items()}
        if config.vision:
            names |= {new: names[name] for name, new in config.vision.names_in_memory(list(names)).items()}
        return cls(tensors, names, processor_files(folder), is_whole)

    @classmethod
    def kept_by(cls, run: Location) -> Untrained | None:
        copy = run / COPIES / _FOLDER
        if not (files := files_of_a_copy(copy)):
            return None
        folder = Path(copy.path)
        if not copy.is_local:
            folder = in_use(folder_of_a_copy("weights", f"{_FOLDER}-{(copy / COPIED_FROM).read_json()}"))
            if not folder.exists():
                with atomic_cache_folder(folder) as draft:
                    copy_files(files, copy, Location.of(draft))
        stated = read_json(folder / _NAMES)
        has_tensors = any(name.endswith(".safetensors") for name in files)
        tensors = {each.name: each for each in stored_tensors(folder).values()} if has_tensors else {}
        return cls(tensors, stated["names"], processor_files(folder), stated["is_whole"])


def _is_in_a_text_layer(name: str) -> bool:
    return bool(re.match(r"(model\.|language_model\.)*layers\.\d+\.", name))


def processor_files(folder: Path) -> dict[str, bytes]:
    """Read the processor's files, without any chat template in its config, which would hide the trained one."""
    files = {name: (folder / name).read_bytes() for name in files_matching(folder, PROCESSOR_FILES)}
    stated = read_json(folder / "processor_config.json") if "processor_config.json" in files else {}
    if stated.pop("chat_template", None):
        files["processor_config.json"] = json.dumps(stated, indent=2).encode()
    return files


def keep_untrained(config: ModelConfig, source: Path, digest: str | None, run: Location) -> None:
    """Copy the untrained tensors into the run's folder, so that an export is whole even once `source` is gone."""
    copy = run / COPIES / _FOLDER
    if is_a_copy_of(copy, digest):
        return
    untrained = Untrained.in_model(config, source)
    (copy / COPIED_FROM).remove()
    copy.remove()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(copy.path if copy.is_local else scratch)
        folder.mkdir(parents=True, exist_ok=True)
        copies = {name: ExportedTensor.copy_of(each) for name, each in untrained.tensors.items()}
        write_weights_with_progress(copies, folder, "BF16")  # the type only of those that were stored quantised
        stated = {"version": 1, "names": untrained.names, "is_whole": untrained.is_whole}
        write_files(untrained.files | {_NAMES: json.dumps(stated).encode()}, folder)
        if not copy.is_local:
            copy_files(files_matching(folder, ["*"]), Location.of(folder), copy)
    (copy / COPIED_FROM).write_json(digest)
