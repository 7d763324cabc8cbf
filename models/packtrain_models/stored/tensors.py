"""A tensor that can be read from a model's files, and one that an export will write."""

from __future__ import annotations

import json
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np
from safetensors import safe_open

from packtrain_models.boxes import Box
from packtrain_models.parameters import Shape, TensorSpec

if TYPE_CHECKING:
    import torch
    from torch import Tensor

FLOAT_TYPES = ("F64", "F32", "BF16", "F16")
# By its name in safetensors, each type's name in torch and its bytes.
TYPES = {
    "F64": ("float64", 8), "F32": ("float32", 4), "BF16": ("bfloat16", 2), "F16": ("float16", 2),
    "U64": ("uint64", 8), "I64": ("int64", 8), "I32": ("int32", 4), "I16": ("int16", 2), "I8": ("int8", 1),
    "U32": ("uint32", 4), "U16": ("uint16", 2), "U8": ("uint8", 1), "BOOL": ("bool", 1), "C64": ("complex64", 8),
    "F8_E4M3": ("float8_e4m3fn", 1), "F8_E4M3FNUZ": ("float8_e4m3fnuz", 1), "F8_E5M2": ("float8_e5m2", 1),
    "F8_E5M2FNUZ": ("float8_e5m2fnuz", 1), "F8_E8M0": ("float8_e8m0fnu", 1),
}  # fmt: skip
_ELEMENTS_AT_ONCE = 1 << 24  # the most that an export holds in memory

ReadRows = Callable[[str, Box], "Tensor"]  # gives some whole rows of a tensor of the parameter table, in fp32


class ReadableTensor(Protocol):
    """A tensor of the parameter table, which may be put together from several in the files."""

    @property
    def shape(self) -> Shape: ...

    @property
    def parts(self) -> Sequence[StoredTensor]:
        """The stored tensors that this tensor is made of."""

    def read(self, start: int, stop: int) -> Tensor:
        """Return this range of its first dimension. A scalar counts as a vector of one element."""


class TensorEncoding(Protocol):
    """How a quantised checkpoint stores one tensor, together with the further tensors that decoding it needs."""

    def decode(self, stored: StoredTensor, start: int, stop: int) -> Tensor:
        """Return this range of the decoded tensor's first dimension, in fp32."""


@dataclass(frozen=True)
class StoredTensor:
    """One tensor of a safetensors file. A quantised one has the name and the shape of its decoded values."""

    path: Path
    key: str  # its name in the file
    name: str
    shape: Shape
    dtype: str  # in the file
    shape_in_file: Shape
    offset: int  # of its first byte in the file
    encoding: TensorEncoding | None = None

    @property
    def parts(self) -> Sequence[StoredTensor]:
        return [self]

    def read(self, start: int, stop: int) -> Tensor:
        stop = min(stop, self.shape[0] if self.shape else 1)
        return self.encoding.decode(self, start, stop) if self.encoding else self.read_raw(start, stop)

    def read_raw(self, start: int = 0, stop: int | None = None) -> Tensor:
        """Return the values as the file has them, without decoding."""
        import torch

        length, *inner = self.shape_in_file or (1,)
        rows = range(length)[start:stop]
        width = TYPES[self.dtype][1]
        row_size = math.prod(inner)
        if not len(rows) * row_size:
            return torch.empty(len(rows), *inner, dtype=torch_type(self.dtype), device="cpu")
        # Only these rows are mapped, and their pages leave this process with the tensor. The library's own reader
        # would either keep all pages of the file, or parse its whole header again for each read.
        offset = self.offset + rows.start * row_size * width
        mapped = np.memmap(os.fspath(self.path), f"i{width}", "c", offset, (len(rows), *inner))
        return torch.from_numpy(np.require(mapped, requirements=["ALIGNED"])).view(torch_type(self.dtype))


def tensors_in_file(path: Path) -> dict[str, StoredTensor]:
    """Return the tensors of a safetensors file by their names, in the order of those."""
    with safe_open(path, "numpy"), open(path, "rb") as file:  # the library checks the header, but gives no offsets
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        first_byte = file.tell()
    header.pop("__metadata__", None)
    tensors = {}
    for key, stated in sorted(header.items()):
        shape = tuple(stated["shape"])
        offset = first_byte + stated["data_offsets"][0]
        tensors[key] = StoredTensor(path, key, key, shape, stated["dtype"], shape, offset)
    return tensors


class ExportedTensor(NamedTuple):
    """A tensor of an export, whose values are produced only as they are written."""

    shape: Shape
    values: Callable[[], Iterable[Tensor]]  # gives its elements in order, some at a time
    dtype: str | None = None  # None for the export's precision

    @classmethod
    def from_table(cls, name: str, spec: TensorSpec, read: ReadRows) -> ExportedTensor:
        """Write a tensor of the parameter table unchanged."""
        box = Box.whole(spec.shape)

        def values() -> Iterator[Tensor]:
            return (read(name, rows) for rows in box.run(0, box.size, _ELEMENTS_AT_ONCE))

        return cls(spec.shape, values, spec.buffer)

    @classmethod
    def copy_of(cls, stored: StoredTensor) -> ExportedTensor:
        """Copy a stored tensor in its own type. A quantised one is decoded, and gets the export's precision."""
        length = stored.shape[0] if stored.shape else 1
        step = max(_ELEMENTS_AT_ONCE * length // max(Box.whole(stored.shape).size, 1), 1)

        def values() -> Iterator[Tensor]:
            return (stored.read(start, start + step) for start in range(0, length, step))

        return cls(stored.shape, values, None if stored.encoding else stored.dtype)


def torch_type(dtype: str) -> torch.dtype:
    """Return torch's type for a type's name in safetensors."""
    import torch

    return getattr(torch, TYPES[dtype][0])


def as_bytes(values: Tensor, dtype: str) -> memoryview:
    """Return the values as a safetensors file holds them in this type."""
    return values.to(torch_type(dtype)).reshape(-1).contiguous().view(torch_type("U8")).numpy().data


def is_in_an_inner_text_model(name: str) -> bool:
    """Whether this name lies within the text model of a multimodal model."""
    return "language_model." in name or name.startswith("model.text_model.")


def text_name(name: str) -> str:
    """Return the name that a tensor of a multimodal checkpoint would have in its text model alone.

    Transformers 4 wrote `language_model.model.layers`, and 5 writes `model.language_model.layers`. SmolVLM
    has `model.text_model.layers`.
    """
    return re.sub(r"^(?:(?:model\.)?language_model|model\.text_model)\.(model\.)?", "model.", name).replace(
        "model.lm_head.", "lm_head.", 1
    )
