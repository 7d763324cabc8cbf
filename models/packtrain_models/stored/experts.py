"""Converting between a checkpoint's matrix for each expert and the parameter table's stacks. Imports no torch."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from packtrain_models.boxes import Box
from packtrain_models.errors import ModelError
from packtrain_models.parameters import ParameterTable, Shape
from packtrain_models.routing import Router
from packtrain_models.stored.tensors import ExportedTensor, ReadableTensor, ReadRows, StoredTensor

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class StackedExperts:
    """A stack of experts that is read from separate matrices.

    `parts` has each expert's matrices in turn, which are joined by rows.
    """

    shape: Shape
    parts: Sequence[StoredTensor]

    def read(self, start: int, stop: int) -> Tensor:
        import torch

        parts_per_expert = len(self.parts) // self.shape[0]
        matrices = [
            part.read(0, part.shape[0]) for part in self.parts[start * parts_per_expert : stop * parts_per_expert]
        ]
        return torch.cat(matrices).view(-1, *self.shape[1:])


@dataclass(frozen=True)
class ExpertFiles:
    """The names that a family's checkpoints give the sparse block and each expert's three matrices."""

    block: str = "mlp"
    gate: str = "gate_proj"
    up: str = "up_proj"
    down: str = "down_proj"

    def _stored_names(self, stacked: str, experts: int) -> list[str]:
        module, _, projection = stacked.rpartition(".")
        kinds = (self.down,) if projection == "down_proj" else (self.gate, self.up)
        return [f"{module}.{expert}.{kind}.weight" for expert in range(experts) for kind in kinds]

    def in_memory(self, routers: Sequence[Router], stored: Mapping[str, StoredTensor]) -> Mapping[str, ReadableTensor]:
        """Return the stored tensors under the parameter table's names, with the experts' matrices stacked.

        A folder may also hold them stacked already, as Transformers 5 can save them.
        """
        singles = {name.replace(f".{self.block}.", ".mlp."): tensor for name, tensor in stored.items()}
        stacks: dict[str, ReadableTensor] = {}
        for router in routers:
            prefix = "" if f"{router.name}.0.{self.down}.weight" in singles else "model."
            for stacked in (f"{router.name}.gate_up_proj", f"{router.name}.down_proj"):
                names = self._stored_names(stacked.removeprefix(prefix), router.experts)
                if names[0] in singles:
                    parts = _take_matrices(names, singles)
                    rows, columns = parts[0].shape
                    stacks[stacked] = StackedExperts(
                        (router.experts, rows * len(parts) // router.experts, columns), parts
                    )
        return {**singles, **stacks}

    def on_disk(self, table: ParameterTable, read: ReadRows) -> Mapping[str, ExportedTensor]:
        """Return the tensors that an export writes, with each stack split into a matrix for each expert."""

        def values(name: str, box: Box) -> Iterator[Tensor]:
            yield read(name, box)

        tensors = {}
        for name, spec in table.items():
            if not spec.is_by_expert:
                tensors[name] = ExportedTensor.from_table(name, spec, read)
                continue
            full_box = Box.whole(spec.shape)
            names = self._stored_names(name, spec.shape[0])
            for single, box in zip(names, full_box.run(0, full_box.size, full_box.size // len(names)), strict=True):
                tensors[single] = ExportedTensor(box.shape, functools.partial(values, name, box))
        return {name.replace(".mlp.", f".{self.block}."): tensor for name, tensor in tensors.items()}


def _take_matrices(names: Sequence[str], stored: dict[str, StoredTensor]) -> list[StoredTensor]:
    """Take these matrices out of `stored`, and raise `ModelError` unless all are there and have one shape."""
    first = stored[names[0]]
    for name in names:
        if name not in stored or stored[name].shape != first.shape or len(first.shape) != 2:
            raise ModelError(
                f"{first.path.parent} has no matrix {name} of the shape {first.shape}; the config does not describe "
                "these weights"
            )
    return [stored.pop(name) for name in names]
