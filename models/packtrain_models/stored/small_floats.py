"""Matrices that a checkpoint stores in FP8 or MXFP4, beside their scales."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from packtrain_models.errors import ModelError
from packtrain_models.stored.tensors import StoredTensor, torch_type

if TYPE_CHECKING:
    from torch import Tensor

_FP8_SCALES = ("_scale_inv", "_scale")
_ACTIVATION_SCALES = re.compile(r"[._](activation_scale|input_scale|input_scale_ub|[kv]_scale)$")  # for serving only
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # the magnitudes of MXFP4's values; the fourth bit is the sign
_EXPONENT_BIAS = 127


def with_small_floats_joined(in_files: Mapping[str, StoredTensor], block: Sequence[int]) -> dict[str, StoredTensor]:
    """Make one tensor of each such matrix and its scales. `block` is the config's `weight_block_size`."""
    has_fp8 = any(stored.dtype.startswith("F8_E") for stored in in_files.values())
    joined = {name: stored for name, stored in in_files.items() if not (has_fp8 and _ACTIVATION_SCALES.search(name))}
    for name, stored in in_files.items():
        scale_names = [name + ending for ending in _FP8_SCALES if name + ending in joined]
        if stored.dtype.startswith("F8_E") and scale_names:
            joined[name] = replace(stored, encoding=_Fp8(joined.pop(scale_names[0]), tuple(block)))
        elif name.endswith("_blocks") and stored.dtype == "U8" and len(stored.shape) == 4:
            stem = name.removesuffix("_blocks")
            experts, outputs, groups, pairs = stored.shape
            if scales := joined.pop(f"{stem}_scales", None):
                shape = experts, 2 * groups * pairs, outputs
                joined[stem] = replace(joined.pop(name), name=stem, shape=shape, encoding=_Mxfp4(scales))
    return joined


def _factors(scales: Tensor) -> Tensor:
    """Return the scales in fp32. A scale of one byte is an exponent."""
    return (scales.float() - _EXPONENT_BIAS).exp2() if scales.dtype == torch_type("U8") else scales.float()


class _Mxfp4(NamedTuple):
    """The `Encoding` of MXFP4.

    The file has [experts, outputs, groups, 16] bytes, each with its first value in its low half.
    """

    scales: StoredTensor

    def decode(self, stored: StoredTensor, start: int, stop: int) -> Tensor:
        """Return the experts from `start` to `stop`, as [experts, inputs, outputs]."""
        import torch

        codes = stored.read_raw(start, stop)
        levels = torch.tensor([*_E2M1, *(-level for level in _E2M1)], device="cpu")
        values = levels[torch.stack((codes & 15, codes >> 4), -1).flatten(-2).int()]
        return values.mul_(_factors(self.scales.read_raw(start, stop))[..., None]).flatten(2).mT


class _Fp8(NamedTuple):
    """The `Encoding` of FP8.

    The scales form a grid over the tensor: one for all of it, for each expert, for each row or for each block.
    """

    scales: StoredTensor
    block: tuple[int, ...]  # the shape of the values that share a scale, if the config states it

    def decode(self, stored: StoredTensor, start: int, stop: int) -> Tensor:
        import torch

        values = stored.read_raw(start, stop)
        factors = _factors(self.scales.read_raw())
        factors = factors.view(*factors.shape, *[1] * (values.ndim - factors.ndim))
        block_shape = (*[1] * values.ndim, *self.block)[-values.ndim :]
        for dim, (size, block) in enumerate(zip(stored.shape, block_shape, strict=True)):
            count = factors.shape[dim]
            if count == 1:
                continue
            if -(-size // block) != count:  # the last of the config's blocks may be short; others must be even
                if size % count:
                    raise ModelError(
                        f"{stored.name} in {stored.path} has {count} scales along {size} values; state their "
                        "weight_block_size in the quantization_config"
                    )
                block = size // count
            indices = torch.arange(values.shape[dim], device="cpu") + (start if dim == 0 else 0)
            factors = factors.index_select(dim, indices // block)
        return values.float().mul_(factors)
