"""Between a file's number formats and torch's. What is stored quantised is widened as it is read."""

from __future__ import annotations

import torch
from safetensors import safe_open
from torch import Tensor

from packtrain_models.errors import ModelError
from packtrain_models.files.bitsandbytes_files import from_four_bits
from packtrain_models.files.stored import Stored

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # the magnitudes of MXFP4's values; the fourth bit is the sign
_EXPONENT_BIAS = 127
TORCH_TYPES = {
    "F64": torch.float64, "F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16, "I64": torch.int64,
    "I32": torch.int32, "I16": torch.int16, "I8": torch.int8, "U8": torch.uint8, "BOOL": torch.bool,
}  # fmt: skip


def as_bytes(values: Tensor, dtype: str) -> memoryview:
    return values.to(TORCH_TYPES[dtype]).reshape(-1).contiguous().view(torch.uint8).numpy().data


def read_stored(stored: Stored, start: int, stop: int) -> Tensor:
    if stored.four_bit:
        return from_four_bits(stored, start, stop)
    values = _as_stored(stored, start, stop)
    if stored.scales is None:
        return values
    if stored.dtype == "U8":
        return _from_mxfp4(values, _factors(_as_stored(stored.scales, start, stop)))
    return _from_fp8(values, _factors(_as_stored(stored.scales, 0, None)), stored, start)


def _as_stored(stored: Stored, start: int, stop: int | None) -> Tensor:
    with safe_open(stored.path, "pt") as file:  # opened each time, so that its pages leave this process again
        return file.get_slice(stored.key)[start:stop] if stored.shape else file.get_tensor(stored.key)[None]


def _factors(scales: Tensor) -> Tensor:
    """A scale of one byte is an exponent."""
    return (scales.float() - _EXPONENT_BIAS).exp2() if scales.dtype == torch.uint8 else scales.float()


def _from_mxfp4(blocks: Tensor, factors: Tensor) -> Tensor:
    """From [experts, outputs, groups, 16] to [experts, inputs, outputs]. A byte's low half is its first value."""
    table = torch.tensor([*_E2M1, *(-each for each in _E2M1)], device="cpu")
    values = table[torch.stack((blocks & 15, blocks >> 4), -1).flatten(-2).int()]
    return values.mul_(factors[..., None]).flatten(2).mT


def _from_fp8(values: Tensor, factors: Tensor, stored: Stored, start: int) -> Tensor:
    """The scales form a grid over the tensor: one for all of it, for each expert, for each row or for each block."""
    factors = factors.view(*factors.shape, *[1] * (values.ndim - factors.ndim))
    blocks = (*[1] * values.ndim, *stored.block)[-values.ndim :]
    for dim, (size, block) in enumerate(zip(stored.shape, blocks, strict=True)):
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
