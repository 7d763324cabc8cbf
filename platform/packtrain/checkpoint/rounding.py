"""Measuring what rounding to 16 bits does to a small change of the weights, such as a merged LoRA's."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from packtrain.checkpoint.export import DTYPES
from packtrain_models.boxes import Box
from packtrain_models.config import ModelConfig
from packtrain_models.stored.tensors import ReadRows

NOTABLE_ERROR = 0.05  # of the change's norm
_SAMPLED_TENSORS = 32
_SAMPLED_ELEMENTS = 1 << 16


@dataclass(frozen=True)
class Rounded:
    error: float = 0.0  # the norm of the rounding error, as a share of the change's
    kept: float = 1.0  # the share of the change that is left, measured along its own direction


@dataclass(frozen=True)
class WeightUpdate:
    """A change to the named tensors, given as the difference between two readers of the weights."""

    config: ModelConfig
    names: Sequence[str]
    before: ReadRows
    after: ReadRows

    def rounded_to(self, precision: str) -> Rounded:
        """Compare the change with what is left of it in this precision, on the first rows of some of the tensors."""
        import torch

        dtype = getattr(torch, DTYPES[precision][1])
        size = error = kept = 0.0
        step = -(-len(self.names) // _SAMPLED_TENSORS) | 1  # odd, or it could hit the same projection in each layer
        for name in self.names[::step] if precision != "fp32" else ():
            whole = Box.whole(self.config.parameters.get(name, self.config.parameters[self.config.output]).shape)
            box = whole._replace(bottom=min(whole.bottom, max(_SAMPLED_ELEMENTS // whole.right, 1)))
            before, after = self.before(name, box), self.after(name, box)
            change = (after - before).double()
            left = after.to(dtype).double() - before.to(dtype).double()
            size += change.square().sum().item()
            error += (left - change).square().sum().item()
            kept += (left * change).sum().item()
        return Rounded((error / size) ** 0.5, kept / size) if size else Rounded()
