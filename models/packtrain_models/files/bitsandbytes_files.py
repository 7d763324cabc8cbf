"""Matrices that a checkpoint stores in bitsandbytes' four-bit form, with or without double quantisation."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from safetensors import safe_open
from torch import Tensor

from packtrain_models.files.expert_files import StackedExperts
from packtrain_models.files.stored import Readable, Stored
from packtrain_models.four_bit import BLOCK, CODE_BYTES


def _whole(stored: Stored) -> Tensor:
    with safe_open(stored.path, "pt") as file:
        return file.get_tensor(stored.key)


def _blocks(stored: Stored, first: int, last: int) -> tuple[Tensor, Tensor]:
    """The codes and the scales of these of its own blocks."""
    state = stored.four_bit
    assert state is not None and stored.scales is not None
    size = state.block // 2
    # For FSDP, the bytes may be stored as a wider type.
    codes = _whole(stored).flatten().view(torch.uint8)[first * size : last * size]
    scales = _whole(stored.scales)[first:last]
    if state.nested:
        levels, factors = map(_whole, state.nested)
        numbers = torch.arange(first, last, device="cpu") // state.nested_block
        scales = levels[scales.int()] * factors[numbers] + state.nested_offset
    return F.pad(codes, (0, -len(codes) % size)).view(-1, size), scales.float()


def from_four_bits(stored: Stored, start: int, stop: int) -> Tensor:
    """These rows, in fp32."""
    assert stored.four_bit is not None
    block = stored.four_bit.block
    width = math.prod(stored.shape[1:])
    codes, scales = _blocks(stored, start * width // block, -(-stop * width // block))
    values = (
        _whole(stored.four_bit.levels)[torch.stack((codes >> 4, codes & 15), -1).flatten(1).int()] * scales[:, None]
    )
    return values.flatten()[start * width % block :][: (stop - start) * width].view(-1, *stored.shape[1:])


def published_blocks(tensor: Readable, start: int, stop: int) -> tuple[Tensor, Tensor] | None:
    """The codes and the scales of these values of the flattened tensor, if its files have them as a rank keeps them."""
    parts = tensor.parts
    size = math.prod(parts[0].shape)
    is_in_order = isinstance(tensor, Stored) or (isinstance(tensor, StackedExperts) and size % BLOCK == 0)
    if not is_in_order or not all(each.four_bit and each.four_bit.is_nf4 for each in parts):
        return None
    codes = []
    scales = []
    for number in range(start // size, -(-stop // size)):
        state = parts[number].four_bit
        assert state is not None
        ratio = state.block // BLOCK
        first = max(start - number * size, 0) // BLOCK
        last = -(-min(stop - number * size, size) // BLOCK)
        own_codes, own_scales = _blocks(parts[number], first // ratio, -(-last // ratio))
        wanted = slice(first % ratio, first % ratio + last - first)
        codes.append(own_codes.view(-1, CODE_BYTES)[wanted])
        scales.append(own_scales.repeat_interleave(ratio)[wanted])
    return torch.cat(codes), torch.cat(scales)
