"""The parameter table, which describes each whole tensor of a model once. Imports no torch.

The layers make their parameters from it, and initialising, loading, saving, exporting, clipping and the memory
estimate all read it.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from packtrain_models.placement import WHOLE, Place, Placement
from packtrain_models.quantization import Quantization

Shape = tuple[int, ...]
ADAMW_SLOTS = ("exp_avg", "exp_avg_sq")
_NEW_ROWS = ".token_adapter.trainable_tokens_delta"


def lora_names(module: str) -> tuple[str, str]:
    """Return PEFT's names for the matrices A and B of a linear layer's LoRA."""
    return f"{module}.lora_A.weight", f"{module}.lora_B.weight"


def embedding_lora_names(module: str) -> tuple[str, str]:
    """Return PEFT's names for the matrices A and B of an embedding's LoRA."""
    return f"{module}.lora_embedding_A", f"{module}.lora_embedding_B"


def new_rows_name(table: str) -> str:
    """Return PEFT's name for the rows of new tokens, which train separately from a frozen vocabulary table."""
    return table.removesuffix(".weight") + _NEW_ROWS


def is_adapter(name: str) -> bool:
    """Whether the tensor of this name is one that an export merges into the base model's."""
    return name.endswith((*lora_names(""), *embedding_lora_names(""), _NEW_ROWS))


@dataclass(frozen=True)
class TensorSpec:
    """One entry of the parameter table."""

    shape: Shape
    placement: Placement = WHOLE
    layer: int | Literal["input", "output"] = "output"  # it lives on the pipeline stage that has this layer
    # "uniform" is the distribution of torch's Linear. With "own", the architecture computes the values.
    initial: Literal["normal", "ones", "zeros", "uniform", "own"] = "normal"
    trains: bool = True
    slots: tuple[str, ...] = ADAMW_SLOTS  # the optimiser's tensors that are partitioned as the weights are
    # None unless the optimiser updates this tensor whole. One rank then holds these slots, which may have any shape.
    whole_slots: tuple[tuple[str, Shape], ...] | None = None
    spread: float | None = None  # its initial standard deviation or bound, if that is not the usual one
    used_share: float = 1.0  # the share of its elements that multiply one token; for experts, the share chosen
    buffer: str | None = None  # a buffer's type in safetensors, which it keeps in every export. It never trains.
    quantization: Quantization | None = None  # the format in which a rank keeps it. Only a frozen matrix has one.
    by_matrix: bool = False  # its slots are partitioned, but a part of its update needs each whole matrix, as Muon's
    # In a model of Transformers', how many experts have their parts stacked along its first dimension; else 0.
    stacked_experts: int = 0

    @property
    def unstacked_shape(self) -> Shape:
        """The shape of one expert's part if the tensor stacks several, and otherwise its own shape."""
        if not (self.is_by_expert or self.stacked_experts):
            return self.shape
        rows = 1 if self.is_by_expert else self.shape[0] // self.stacked_experts  # DBRX has several for each expert
        return self.shape[1:] if rows == 1 else (rows, *self.shape[1:])

    @property
    def used_size(self) -> int:
        """The number of this tensor's elements that multiply one token."""
        return round(self.size * self.used_share)

    @property
    def is_frozen(self) -> bool:
        """Whether the tensor is in no checkpoint or snapshot, so that it is read from the initial weights again."""
        return not self.kinds

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def kinds(self) -> tuple[str, ...]:
        """What a checkpoint or snapshot holds under this tensor's name: its weight and its optimiser slots."""
        return ("weight", *self.slots) if self.trains or self.buffer else ()

    @property
    def treatment(self) -> Hashable:
        """A key for how the tensor is stored and updated.

        Only tensors with equal keys can be fused into one parameter.
        """
        return self.trains, self.slots, self.whole_slots is None, self.by_matrix, self.quantization

    @property
    def is_gathered(self) -> bool:
        """Whether each update gathers the whole tensor on one rank."""
        return self.by_matrix or self.whole_slots is not None

    @property
    def is_over_the_vocabulary(self) -> bool:
        """Whether the tensor holds rows of the embeddings or of the output layer."""
        return "embedding" in self.placement.summed_over

    @property
    def is_by_expert(self) -> bool:
        """Whether the tensor's first dimension counts experts that expert parallelism can spread."""
        return self.placement.is_cut_over("expert")

    def shape_at(self, place: Place) -> Shape:
        """Return the shape of the shard that the rank at `place` holds."""
        return tuple(sum(map(len, ranges)) for ranges in self.placement.held_at(self.shape, place))

    def size_at(self, place: Place) -> int:
        return math.prod(self.shape_at(place))

    def bytes_per_value(self, width: int) -> float:
        """Return what a value takes on a rank, where a number in the training precision has `width` bytes."""
        return self.quantization.bytes_per_value if self.quantization else width

    def elements_at(self, place: Place) -> int:
        """Return the length of this rank's flattened parameter. A quantised one is a vector of bytes."""
        return round(self.size_at(place) * self.bytes_per_value(1))

    def frozen(self) -> TensorSpec:
        """Return this entry for a tensor that does not train, and so has no optimiser state."""
        return replace(self, trains=False, slots=(), whole_slots=None, by_matrix=False)

    def as_a_buffer(self, dtype: str) -> TensorSpec:
        """Return this entry for a buffer, which is saved in this safetensors type but has no gradient."""
        return replace(self.frozen(), buffer=dtype, used_share=0.0)


ParameterTable = Mapping[str, TensorSpec]  # by Hugging Face name, in the order of the forward pass


def trains(table: ParameterTable, name: str) -> bool:
    """Whether the model has this tensor and trains it."""
    return name in table and table[name].trains


def is_deferrable(name: str, spec: TensorSpec) -> bool:
    """Whether a pipeline stage may defer this tensor's gradient.

    It may for the base matrix of a projection or of the output layer.
    """
    return len(spec.shape) == 2 and bool(spec.placement.cuts) and not is_adapter(name)


class SavedTensor(NamedTuple):
    """One tensor of a snapshot or checkpoint, with what is saved of it, as in `TensorSpec.kinds`."""

    shape: Shape
    kinds: tuple[str, ...]


def whole_slot_name(tensor: str, slot: str) -> str:
    """Return the name under which a slot that one rank keeps whole is saved."""
    return f"{tensor}:{slot}"


def saved_tensors(table: ParameterTable) -> dict[str, SavedTensor]:
    """Return what a snapshot or a checkpoint holds. A slot that one rank keeps whole is a tensor of its own there."""
    saved = {}
    for name, spec in table.items():
        saved[name] = SavedTensor(spec.shape, spec.kinds)
        for slot, shape in spec.whole_slots or ():
            saved[whole_slot_name(name, slot)] = SavedTensor(shape, (slot,))
    return saved
