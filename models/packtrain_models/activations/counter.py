"""Counting the bytes of the tensors that are alive while layers run on torch's meta device."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from packtrain_models.activations.profile import Bytes, peaks_of
from packtrain_models.devices.grouped import empty_grouped_product

_aten = torch.ops.aten
# Working out a result's shape is slow on the meta device, and the layers repeat their operations.
_known_layouts: dict[Hashable, Any] = {}
_MOST_LAYOUTS = 1 << 16


class MemoryCounter(TorchDispatchMode):
    """A tensor counts as fixed if it was made from the parameters alone, or has one's shape as a gradient does.

    Any other is taken to grow with the `tokens` of the micro-batch.
    """

    def __init__(self) -> None:
        super().__init__()
        self.tokens = 1
        self._parameter_shapes: set[tuple[int, ...]] = set()
        self._is_fixed: weakref.WeakKeyDictionary[torch.UntypedStorage, bool] = weakref.WeakKeyDictionary()
        self._is_in_a_kernel = False
        self._live = [0, 0]  # the bytes that grow with the tokens, and the fixed ones
        self._seen: set[tuple[int, int]] = set()

    def know_parameters(self, parameters: Iterable[Tensor]) -> None:
        for parameter in parameters:
            self._is_fixed[parameter.untyped_storage()] = True
            self._parameter_shapes.add(tuple(sorted(parameter.shape)))

    @property
    def live(self) -> Bytes:
        return Bytes(self._live[0] / self.tokens, self._live[1])

    def take_peaks(self) -> list[Bytes]:
        """Return the most that has been alive since the last call."""
        peaks = peaks_of([self.live, *(Bytes(growing / self.tokens, fixed) for growing, fixed in self._seen)])
        self._seen.clear()
        return peaks

    def run_fused(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Run a function as a compiled kernel, which keeps its temporaries in registers."""
        self._is_in_a_kernel = True
        try:
            result = function(*arguments)
        finally:
            self._is_in_a_kernel = False
        self._count(result, arguments)
        return result

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is _aten._local_scalar_dense.default and args[0].is_meta:
            return 1.0 if args[0].is_floating_point() else 1
        if func.is_view or func is _aten._unsafe_view.default:
            return func(*args, **kwargs)
        if func._schema.is_mutable:
            target = kwargs.get("out", args[0])
            changes_only_values = torch.Tag.inplace_view not in func.tags and len(func._schema.returns) == 1
            return target if changes_only_values and target.is_meta else func(*args, **kwargs)
        key = func, _outline(args), _outline(tuple(kwargs.items()))
        if key in _known_layouts:
            shape, stride, dtype = _known_layouts[key]
            result = torch.empty_strided(shape, stride, dtype=dtype, device="meta")
        else:
            result = (empty_grouped_product if func is _aten._grouped_mm.default else func)(*args, **kwargs)
            if isinstance(result, Tensor) and result.is_meta and len(_known_layouts) < _MOST_LAYOUTS:
                _known_layouts[key] = result.shape, result.stride(), result.dtype
        if not self._is_in_a_kernel:
            self._count(result, args)
        return result

    def _count(self, result: Any, arguments: Any) -> None:
        inputs = [self._is_fixed.get(tensor.untyped_storage(), False) for tensor in _tensors_in(arguments)]
        for tensor in _tensors_in(result):
            if (storage := tensor.untyped_storage()) not in self._is_fixed:
                is_fixed = (bool(inputs) and all(inputs)) or tuple(sorted(tensor.shape)) in self._parameter_shapes
                self._is_fixed[storage] = is_fixed
                self._add(is_fixed, storage.nbytes())
                weakref.finalize(storage, self._add, is_fixed, -storage.nbytes()).atexit = False
        self._seen.add((self._live[0], self._live[1]))

    def _add(self, is_fixed: bool, size: int) -> None:
        self._live[is_fixed] += size


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        if value.is_meta:
            yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors_in(item)


def _outline(value: Any) -> tuple[Any, ...]:
    """Return all of an argument that can decide the layout of a result."""
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.is_meta
    return tuple(map(_outline, value)) if isinstance(value, list | tuple) else (type(value), value)
