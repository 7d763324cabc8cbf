"""Muon (Jordan et al., 2024), with the scale of Liu et al. (2025), which lets it share AdamW's rate and weight decay.

The rule and its constants are those of `torch.optim.Muon` with `adjust_lr_fn="match_rms_adamw"`. The momentum stays in
ZeRO's partitions, and only the direction travels to the rank that orthogonalises it.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from packtrain.layout.updates import NEWTON_SCHULZ_STEPS
from packtrain.plugins.optimizers import AdamW, ByMatrix, Partitioned, Stretches, Whole
from packtrain_models.parameters import TensorSpec

if TYPE_CHECKING:
    from torch import Tensor

MOMENTUM = 0.95
_COEFFICIENTS = 3.4445, -4.7750, 2.0315
_EPS = 1e-7
_ADAMW_RMS = 0.2  # of a typical update


class Muon(AdamW):
    """Updates the layers' matrices with Muon, and all other tensors with AdamW."""

    def state_of(self, name: str, spec: TensorSpec) -> Partitioned | Whole:
        is_looked_up = spec.used_share == 0  # a table of embeddings within a layer
        if isinstance(spec.layer, int) and len(spec.unstacked_shape) == 2 and not is_looked_up:
            return Partitioned(("momentum",), by_matrix=True)
        return super().state_of(name, spec)

    def update_matrices(self, stretches: Stretches, by_matrix: ByMatrix) -> None:
        """Update the momentum, orthogonalise the direction, and apply it with the weight decay.

        No product is fused with a sum, since a kernel may fuse them for some elements only, and which those are would
        depend on the partition.
        """
        for (_, gradient, slots), step in stretches:
            momentum = slots["momentum"]
            gradient.mul_((1 - MOMENTUM) / step.divisor)
            momentum.mul_(MOMENTUM).add_(gradient)
            gradient.div_(MOMENTUM).add_(momentum).mul_(MOMENTUM)  # Nesterov's direction
        by_matrix(_orthogonalised)
        for (weight, update, _), step in stretches:
            weight.mul_(1 - step.lr * step.weight_decay).sub_(update.mul_(step.lr))


def _orthogonalised(matrices: Tensor) -> Tensor:
    """Bring each matrix's singular values near 1, and then scale it to the size of AdamW's updates."""
    import torch

    from packtrain_models.devices.backend import backend_of

    product = backend_of(matrices).add_products
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if is_tall else matrices
    norms = torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True, dtype=torch.float32)
    x.div_(norms.clamp(min=_EPS))
    linear, cubic, quintic = _COEFFICIENTS
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = product(None, x, x.mT, 0.0, 1.0)
        x = product(x, product(gram, gram, gram, cubic, quintic), x, linear, 1.0)
    x.mul_(_ADAMW_RMS * math.sqrt(x.shape[2]))
    return x.mT if is_tall else x
