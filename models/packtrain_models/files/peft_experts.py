"""LoRA on stacked experts, in each layout that PEFT has saved it in. Imports no torch.

The parameter table has A as [experts, rank, inputs] and B as [experts, outputs, rank].
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from packtrain_models.adapters import is_expert_stack, is_transposed, kind_of, projection_shape, projections, weight_of
from packtrain_models.config import ModelConfig
from packtrain_models.errors import ModelError
from packtrain_models.files.peft_settings import PeftSettings
from packtrain_models.parameters import Shape, is_adapter, lora_names
from packtrain_models.stored.tensors import ReadableTensor, StoredTensor

if TYPE_CHECKING:
    from torch import Tensor

# Under Transformers 4 each expert had a linear layer of these names for each part of a stack.
_LAYERS_OF_AN_EXPERT = {
    "gate_up_proj": (("gate_proj", "up_proj"), ("w1", "w3")),
    "down_proj": (("down_proj",), ("w2",)),
}


@dataclass(frozen=True)
class ExpertPair:
    """An adapter's LoRA matrices for one stack of experts, in the shapes of the parameter table."""

    a: ReadableTensor
    b: ReadableTensor
    rank: int
    scale: float


def names_in_peft(stacks: Sequence[str]) -> dict[str, str]:
    """Name the LoRA matrices of these stacks as PEFT does, which wraps the experts' module once for each in turn."""
    names: dict[str, str] = {}
    for module, module_stacks in itertools.groupby(stacks, lambda stack: stack.rpartition(".")[0]):
        for depth, stack in enumerate(reversed(list(module_stacks))):
            names |= dict(zip(lora_names(stack), lora_names(module + ".base_layer" * depth), strict=True))
    return names


def in_peft_layout(name: str, values: Tensor) -> Tensor:
    """Reshape a tensor of the parameter table for PEFT's file.

    PEFT keeps the experts' A as [experts x rank, inputs], and their B as [outputs, rank x experts].
    """
    if values.ndim < 3 or not is_adapter(name):
        return values
    return values.permute(1, 2, 0).flatten(1) if name.endswith(lora_names("")[1]) else values.flatten(0, 1)


@dataclass(frozen=True)
class _Unflattened:
    """One of PEFT's two matrices for a whole stack, with the experts as a dimension of their own."""

    stored: StoredTensor
    experts: int
    is_pefts_b: bool
    is_swapped: bool  # PEFT took the inputs for the outputs, so its A is the transpose of B, and its B that of A

    @property
    def parts(self) -> Sequence[StoredTensor]:
        return [self.stored]

    @property
    def shape(self) -> Shape:
        rows, columns = self.stored.shape
        matrix = (rows, columns // self.experts) if self.is_pefts_b else (rows // self.experts, columns)
        return self.experts, *(matrix[::-1] if self.is_swapped else matrix)

    def read(self, start: int, stop: int) -> Tensor:
        values = self.stored.read(0, self.stored.shape[0])
        if self.is_pefts_b:
            by_expert = values.unflatten(1, (-1, self.experts)).permute(2, 0, 1)
        else:
            by_expert = values.unflatten(0, (self.experts, -1))
        return (by_expert.mT if self.is_swapped else by_expert)[start:stop]


@dataclass(frozen=True)
class _Joined:
    """A stack's A or B, put together from one stored matrix for each linear layer of each expert.

    As in PEFT, an expert's As are concatenated, and its Bs form a block-diagonal matrix.
    """

    by_expert: Sequence[Sequence[StoredTensor]]
    is_b: bool

    @property
    def parts(self) -> Sequence[StoredTensor]:
        return [part for of_expert in self.by_expert for part in of_expert]

    @property
    def shape(self) -> Shape:
        rows, columns = zip(*(part.shape for part in self.by_expert[0]), strict=True)
        return len(self.by_expert), sum(rows), sum(columns) if self.is_b else columns[0]

    def read(self, start: int, stop: int) -> Tensor:
        import torch

        matrices = ([part.read(0, part.shape[0]) for part in of_expert] for of_expert in self.by_expert[start:stop])
        return torch.stack(
            [torch.block_diag(*of_expert) if self.is_b else torch.cat(of_expert) for of_expert in matrices]
        )


def take_expert_pairs(
    stored: dict[str, StoredTensor], settings: PeftSettings, config: ModelConfig
) -> dict[str, ExpertPair]:
    """Take the tensors that adapt the experts out of `stored`, and return each stack's pair."""
    stacks = [module for module in projections(config) if is_expert_stack(config, module)]
    pairs = {stack: pair for stack in stacks if (pair := _take_by_expert(stack, stored, settings, config))}
    targeted = [stack for stack in stacks if stack not in pairs and settings.targets_parameter(stack)]
    in_peft = names_in_peft(targeted)
    found = {}
    for stack in targeted:
        names = [in_peft[name] for name in lora_names(stack)]
        if all(name in stored and len(stored[name].shape) == 2 for name in names):
            found[stack] = [stored.pop(name) for name in names]
    swapped = _swapped_stacks(found, settings, config)
    for stack, (a, b) in found.items():
        experts = weight_of(config, stack).shape[0]
        first, second = (_Unflattened(matrix, experts, matrix is b, stack in swapped) for matrix in (a, b))
        first, second = (second, first) if stack in swapped else (first, second)
        pairs[stack] = ExpertPair(first, second, settings.rank_of(stack), settings.scale_of(stack))
    return pairs


def _swapped_stacks(found: dict[str, list[StoredTensor]], settings: PeftSettings, config: ModelConfig) -> set[str]:
    """Return the stacks whose inputs PEFT took for their outputs.

    Up to 0.18 it read every stack as [experts, inputs, outputs], and 0.19.0 read every one the wrong way round. The
    shapes of any stack that is not square show what was done, and otherwise the adapter's `peft_version` does.
    """
    by_shape = {
        is_transposed(config, stack): a.shape[1] == outputs
        for stack, (a, _) in found.items()
        for outputs, inputs in [projection_shape(config, stack)]
        if outputs != inputs
    }
    version = settings.version or (1,)
    by_version = {False: version < (0, 19, 1), True: version == (0, 19, 0)}
    return {stack for stack in found if (by_version | by_shape)[is_transposed(config, stack)]}


def _take_by_expert(
    stack: str, stored: dict[str, StoredTensor], settings: PeftSettings, config: ModelConfig
) -> ExpertPair | None:
    """Take the pairs that PEFT saved for each expert's linear layers under Transformers 4, if there are such."""
    owner = stack.rpartition(".")[0]
    for kinds in _LAYERS_OF_AN_EXPERT.get(kind_of(stack), ()):
        layers = [[f"{owner}.{expert}.{kind}" for kind in kinds] for expert in range(weight_of(config, stack).shape[0])]
        if not any(lora_names(layer)[0] in stored for expert_layers in layers for layer in expert_layers):
            continue
        for expert_layers in layers:
            for layer, like in zip(expert_layers, layers[0], strict=True):
                shapes = [
                    [getattr(stored.get(name), "shape", None) for name in lora_names(module)]
                    for module in (layer, like)
                ]
                if (
                    None in shapes[0]
                    or shapes[0] != shapes[1]
                    or settings.scale_of(layer) != settings.scale_of(layers[0][0])
                ):
                    raise ModelError(
                        f"{settings.path.parent} has LoRA for some of {owner}, but none of that shape and scale for "
                        f"{layer}. The experts are one stack here, as in today's PEFT; merge the adapter under "
                        "Transformers 4, and start a new one from that"
                    )
        a, b = (
            [[stored.pop(lora_names(layer)[side]) for layer in expert_layers] for expert_layers in layers]
            for side in (0, 1)
        )
        rank = sum(map(settings.rank_of, layers[0]))
        return ExpertPair(_Joined(a, False), _Joined(b, True), rank, settings.scale_of(layers[0][0]))
    return None
