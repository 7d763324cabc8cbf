"""Matrices that a checkpoint stores in bitsandbytes' four-bit form, with or without double quantisation."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from packtrain_models.errors import ModelError
from packtrain_models.nf4 import NF4
from packtrain_models.quantization import Quantization
from packtrain_models.stored.experts import StackedExperts
from packtrain_models.stored.tensors import ReadableTensor, StoredTensor

if TYPE_CHECKING:
    from torch import Tensor

QUANT_STATE = ".quant_state.bitsandbytes__"  # in the name of the tensor that holds a matrix's settings as JSON


class _Bitsandbytes(NamedTuple):
    """What bitsandbytes stores beside a matrix's codes."""

    quantization: Quantization | None  # the format whose blocks can be taken from these without rounding again
    block_size: int
    scales: StoredTensor
    levels: StoredTensor
    nested: tuple[StoredTensor, StoredTensor] | None  # with double quantisation, the scales' own levels and scales
    nested_block_size: int
    nested_offset: float

    def blocks(self, stored: StoredTensor, first: int, last: int) -> tuple[Tensor, Tensor]:
        """Return the codes and the scales of the file's blocks from `first` to `last`."""
        import torch

        size = self.block_size // 2
        # For FSDP, the bytes may be stored as a wider type.
        codes = stored.read_raw().flatten().view(torch.uint8)[first * size : last * size]
        scales = self.scales.read_raw(first, last)
        if self.nested:
            levels, factors = (tensor.read_raw() for tensor in self.nested)
            numbers = torch.arange(first, last, device="cpu") // self.nested_block_size
            scales = levels[scales.int()] * factors[numbers] + self.nested_offset
        return torch.nn.functional.pad(codes, (0, -len(codes) % size)).view(-1, size), scales.float()

    def decode(self, stored: StoredTensor, start: int, stop: int) -> Tensor:
        import torch

        width = math.prod(stored.shape[1:])
        codes, scales = self.blocks(stored, start * width // self.block_size, -(-stop * width // self.block_size))
        values = self.levels.read_raw()[torch.stack((codes >> 4, codes & 15), -1).flatten(1).int()] * scales[:, None]
        return values.flatten()[start * width % self.block_size :][: (stop - start) * width].view(-1, *stored.shape[1:])


def with_bitsandbytes_joined(
    in_files: Mapping[str, StoredTensor], states: Mapping[str, Mapping[str, Any]]
) -> dict[str, StoredTensor]:
    """Make one tensor of each such matrix and its scales. `states` has the JSON of each `QUANT_STATE` tensor."""
    joined = dict(in_files)
    for key, state in states.items():
        name = key.partition(QUANT_STATE)[0]
        try:
            del joined[key]
            is_nested = "nested_offset" in state
            is_nf4 = state["quant_type"] == "nf4" and state["blocksize"] % NF4.block_size == 0
            encoding = _Bitsandbytes(
                quantization=NF4 if is_nf4 else None,
                block_size=state["blocksize"],
                scales=joined.pop(f"{name}.absmax"),
                levels=joined.pop(f"{name}.quant_map"),
                nested=(joined.pop(f"{name}.nested_quant_map"), joined.pop(f"{name}.nested_absmax"))
                if is_nested
                else None,
                nested_block_size=state["nested_blocksize"] if is_nested else 1,
                nested_offset=state.get("nested_offset", 0.0),
            )
            joined[name] = replace(joined[name], shape=tuple(state["shape"]), encoding=encoding)
        except KeyError as error:
            folder = in_files[key].path.parent
            raise ModelError(f"{folder} has {name} in four bits but lacks {error}; download or save it again") from None
    return joined


def published_blocks(
    tensor: ReadableTensor, quantization: Quantization, start: int, stop: int
) -> tuple[Tensor, Tensor] | None:
    """Return the codes and the scales of these values of the flattened tensor, if its files are in this format."""
    import torch

    parts = tensor.parts
    part_size = math.prod(parts[0].shape)
    block_size = quantization.block_size
    encodings = [part.encoding for part in parts if isinstance(part.encoding, _Bitsandbytes)]
    is_in_order = isinstance(tensor, StoredTensor) or (
        isinstance(tensor, StackedExperts) and part_size % block_size == 0
    )
    if not is_in_order or [encoding.quantization for encoding in encodings] != [quantization] * len(parts):
        return None
    codes = []
    scales = []
    for number in range(start // part_size, -(-stop // part_size)):
        ratio = encodings[number].block_size // block_size
        first = max(start - number * part_size, 0) // block_size
        last = -(-min(stop - number * part_size, part_size) // block_size)
        part_codes, part_scales = encodings[number].blocks(parts[number], first // ratio, -(-last // ratio))
        wanted = slice(first % ratio, first % ratio + last - first)
        codes.append(part_codes.view(-1, quantization.code_bytes)[wanted])
        scales.append(part_scales.repeat_interleave(ratio)[wanted])
    return torch.cat(codes), torch.cat(scales)
