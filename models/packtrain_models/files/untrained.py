"""The tensors of a checkpoint that Packtrain does not train, such as a vision tower or a layer that drafts tokens.

An export gets them from the model that its run started from, with whatever the run's initial adapter changed in them.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from packtrain_models.config import ModelConfig
from packtrain_models.errors import ModelError
from packtrain_models.files.peft_folder import AdapterTensors, LoraUpdate
from packtrain_models.files.peft_settings import MERGE_IT
from packtrain_models.parameters import is_adapter, lora_names
from packtrain_models.stored.tensors import ExportedTensor, StoredTensor

if TYPE_CHECKING:
    from torch import Tensor

DRAFT_LAYER_KEYS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")


def as_written(stored: StoredTensor, config: ModelConfig) -> ExportedTensor:
    """Copy a tensor. A draft layer's own table over the vocabulary gets a row of zeros for each new token."""
    copy = ExportedTensor.copy_of(stored)
    grown = config.vocab_size - (config.initial_vocab_size or config.vocab_size)
    if not grown or stored.shape != config.initial_shape(config.embedding):
        return copy

    def values() -> Iterator[Tensor]:
        yield from copy.values()
        yield stored.read(0, 1).new_zeros(grown, stored.shape[1])

    return ExportedTensor((config.vocab_size, stored.shape[1]), values, copy.dtype)


def _ending(name: str) -> str:
    """Return the part of a name that is the same on disk and in memory, in Transformers 4 and 5."""
    return re.sub(r"^.*\.vision_model\.|^model\.", "", name)


@dataclass(frozen=True)
class OtherChanges:
    """What an adapter changes outside the text model. A pair whose B is zero changes nothing, and is left out."""

    folder: Path
    pairs: dict[str, LoraUpdate]  # by the ending of the module's name
    in_full: dict[str, StoredTensor]  # by the ending of the tensor's name
    modules_to_save: list[str]

    @classmethod
    def of(cls, folder: Path, config: ModelConfig) -> OtherChanges:
        file = AdapterTensors.read(folder, config)
        others = file.outside_the_text_model
        pairs = {}
        for module in (name.removesuffix(lora_names("")[1]) for name in others if name.endswith(lora_names("")[1])):
            a, b = (others[name] for name in lora_names(module))
            if b.read(0, b.shape[0]).any():
                pairs[_ending(module)] = LoraUpdate(a, b, file.settings.scale_of(module))
        in_full = {_ending(name): tensor for name, tensor in others.items() if not is_adapter(name)}
        saved = [ending for ending in file.settings.modules_to_save if any(f"{ending}." in name for name in others)]
        return cls(folder, pairs, in_full, saved)

    @property
    def stored(self) -> list[StoredTensor]:
        """All of the adapter's tensors that these changes are made of."""
        return [*(tensor for pair in self.pairs.values() for tensor in (pair.a, pair.b)), *self.in_full.values()]

    def merged_into(self, tensors: Mapping[str, StoredTensor]) -> dict[str, ExportedTensor]:
        """Return those of the checkpoint's tensors that the adapter changes, as it leaves them."""

        def find(ending: str, shape: tuple[int, ...]) -> str:
            names = [name for name in tensors if f".{name.replace('.vision_model.', '.')}".endswith(f".{ending}")]
            if len(names) != 1 or tensors[names[0]].shape[:1] != shape[:1]:
                raise ModelError(
                    f"{self.folder} changes {ending}, which model.source lacks; use its own base, or {MERGE_IT}"
                )
            return names[0]

        def merged(weight: StoredTensor, update: LoraUpdate) -> Iterator[Tensor]:
            rows = weight.shape[0]
            yield weight.read(0, rows).float() + update.rows(0, rows).view(weight.shape)

        changed = {
            find(ending, tensor.shape): ExportedTensor.copy_of(tensor) for ending, tensor in self.in_full.items()
        }
        for module, update in self.pairs.items():
            name = find(f"{module}.weight", update.b.shape)
            changed[name] = ExportedTensor(tensors[name].shape, functools.partial(merged, tensors[name], update), "F32")
        return changed
