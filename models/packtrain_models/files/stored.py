"""The tensors of a Hugging Face folder as the text model sees them, and those that an export writes. Imports no torch.

A multimodal checkpoint's text model appears under the names that it would have alone. A weight in FP8, MXFP4 or
bitsandbytes' four bits appears as one tensor, which is widened as it is read.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from packtrain_models.errors import ModelError
from packtrain_models.four_bit import BLOCK
from packtrain_models.parameters import Shape, TensorSpec
from packtrain_models.sharding import Box

if TYPE_CHECKING:
    from torch import Tensor

FLOAT_TYPES = ("F64", "F32", "BF16", "F16")
FOUR_BIT_STATE = ".quant_state.bitsandbytes__"
_FP8_SCALES = ("_scale_inv", "_scale")
_ACTIVATION_SCALES = re.compile(r"[._](activation_scale|input_scale|input_scale_ub|[kv]_scale)$")  # for serving only
_SLICE = 1 << 24  # elements that an export holds at a time

ReadRows = Callable[[str, Box], "Tensor"]  # some whole rows of a tensor of the parameter table, in fp32


class Readable(Protocol):
    @property
    def shape(self) -> Shape: ...

    @property
    def parts(self) -> Sequence[Stored]:
        """What it is made of."""

    def read(self, start: int, stop: int) -> Tensor:
        """This stretch of its first dimension. A scalar counts as a vector of one."""


class FourBitState(NamedTuple):
    """What bitsandbytes stores beside a matrix's codes and scales."""

    is_nf4: bool  # in blocks that a rank's own divide
    block: int
    levels: Stored
    nested: tuple[Stored, Stored] | None  # with double quantisation, the scales' own levels and scales
    nested_block: int
    nested_offset: float


@dataclass(frozen=True)
class Stored:
    path: Path
    key: str  # its name in the file
    name: str  # the same once it is widened
    shape: Shape  # once it is widened
    dtype: str
    scales: Stored | None = None
    block: tuple[int, ...] = ()  # of FP8 values that share a scale, if the config states it
    four_bit: FourBitState | None = None

    @property
    def parts(self) -> Sequence[Stored]:
        return [self]

    def read(self, start: int, stop: int) -> Tensor:
        from packtrain_models.files.widening import read_stored

        return read_stored(self, start, min(stop, self.shape[0] if self.shape else 1))


class Written(NamedTuple):
    """A tensor of an export."""

    shape: Shape
    values: Callable[[], Iterable[Tensor]]  # its elements in order, some at a time
    dtype: str | None = None  # None for the export's precision

    @classmethod
    def as_it_is(cls, name: str, spec: TensorSpec, read: ReadRows) -> Written:
        whole = Box.whole(spec.shape)
        return cls(spec.shape, lambda: (read(name, box) for box in whole.run(0, whole.size, _SLICE)), spec.buffer)

    @classmethod
    def copy_of(cls, stored: Stored) -> Written:
        """In the type that it has, unless that is quantised."""
        whole = Box.whole(stored.shape)
        length = stored.shape[0] if stored.shape else 1
        step = max(_SLICE * length // max(whole.size, 1), 1)

        def values() -> Iterator[Tensor]:
            return (stored.read(start, start + step) for start in range(0, length, step))

        return cls(stored.shape, values, None if stored.scales else stored.dtype)


def text_name(name: str) -> str:
    """Transformers 4 wrote `language_model.model.layers`, and 5 writes `model.language_model.layers`."""
    return re.sub(r"^(model\.)?language_model\.(model\.)?", "model.", name).replace("model.lm_head.", "lm_head.", 1)


def with_four_bits_joined(in_files: Mapping[str, Stored], states: Mapping[str, Mapping[str, Any]]) -> dict[str, Stored]:
    """`states` has the JSON that each tensor with `FOUR_BIT_STATE` in its name holds."""
    seen = dict(in_files)
    for key, state in states.items():
        name = key.partition(FOUR_BIT_STATE)[0]
        try:
            del seen[key]
            scales = seen.pop(f"{name}.absmax")
            is_nested = "nested_offset" in state
            four_bit = FourBitState(
                is_nf4=state["quant_type"] == "nf4" and state["blocksize"] % BLOCK == 0,
                block=state["blocksize"],
                levels=seen.pop(f"{name}.quant_map"),
                nested=(seen.pop(f"{name}.nested_quant_map"), seen.pop(f"{name}.nested_absmax")) if is_nested else None,
                nested_block=state["nested_blocksize"] if is_nested else 1,
                nested_offset=state.get("nested_offset", 0.0),
            )
            seen[name] = replace(seen[name], shape=tuple(state["shape"]), scales=scales, four_bit=four_bit)
        except KeyError as error:
            folder = in_files[key].path.parent
            raise ModelError(f"{folder} has {name} in four bits but lacks {error}; download or save it again") from None
    return seen


def as_the_text_model_sees(in_files: Mapping[str, Stored], block: Sequence[int]) -> dict[str, Stored]:
    """`block` is the config's `weight_block_size`."""
    has_fp8 = any(each.dtype.startswith("F8_E") for each in in_files.values())
    seen = {name: each for name, each in in_files.items() if not (has_fp8 and _ACTIVATION_SCALES.search(name))}
    for name, each in in_files.items():
        keys = [name + end for end in _FP8_SCALES if name + end in seen]
        if each.dtype.startswith("F8_E") and keys:
            seen[name] = replace(each, scales=seen.pop(keys[0]), block=tuple(block))
        elif name.endswith("_blocks") and each.dtype == "U8" and len(each.shape) == 4:
            stem = name.removesuffix("_blocks")
            experts, outputs, groups, pairs = each.shape
            if scales := seen.pop(f"{stem}_scales", None):
                seen[stem] = replace(
                    seen.pop(name), name=stem, shape=(experts, 2 * groups * pairs, outputs), scales=scales
                )
    return {text_name(name) if "language_model." in name else name: each for name, each in seen.items()}
