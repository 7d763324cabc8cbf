"""Watching every operator that a rank calls: what it allocates, on which stream it runs, and where the host waits."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode

from packtrain.tools.plan.trace.device_work import DeviceWork, distinct_bytes, work_of
from packtrain.tools.plan.trace.matching import CollectiveCall
from packtrain.tools.plan.trace.streams import Streams, WorkQueue
from packtrain.trainer.communication.clock import Clock
from packtrain_models.devices.grouped import empty_grouped_product

aten = torch.ops.aten
_READS_VALUES = (aten.nonzero.default, aten.masked_select.default, aten.equal.default, aten.is_nonzero.default)
_COPIES = (aten._to_copy.default, aten.copy_.default)
_PRODUCTS = ("mm", "addmm", "addmm_")
_ALIGNMENT = 16  # bytes, on which each row of a matrix must begin for the fast kernels
_NOT_A_CALLER = (os.path.dirname(torch.__file__), os.path.dirname(__file__), "<frozen", contextlib.__file__)


class Observer(TorchDispatchMode):
    """Counts the tensors on `device`."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self._storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._inside_kernel = False
        self._fused_results: dict[Any, list[Any]] = {}
        self._new_results: dict[Any, tuple[Any, ...]] = {}
        self._checked_in_place: set[Any] = set()
        self.live_bytes = self.peak_bytes = self.pinned_bytes = 0
        self.streams = Streams(self.place, device)
        self._training_thread = self.streams.thread
        self.program: list[CollectiveCall] = []
        self.flops = self.misaligned_flops = 0  # of matrix products
        self.reset_counts()

    def reset_counts(self) -> None:
        self.calls: Counter[tuple[str, str]] = Counter()  # by axis and collective
        self.sent: Counter[tuple[str, str]] = Counter()
        self.waits: Counter[str] = Counter()  # by place in the code
        self.work: Counter[tuple[str, str]] = Counter()  # by the calling function, and the field of `DeviceWork`

    @property
    def counts(self) -> tuple[Counter[Any], ...]:
        return self.calls, self.sent, self.waits, self.work

    def count_work(self, work: DeviceWork, function: str | None = None) -> None:
        if work.launches and self.streams.thread is self._training_thread:
            function = function or self._caller().f_code.co_qualname
            self.work.update({(function, field): amount for field, amount in work._asdict().items()})

    def _caller(self) -> Any:
        frame: Any = sys._getframe(1)
        while frame.f_code.co_filename.startswith(_NOT_A_CALLER) or frame.f_code is Clock.read.__code__:
            frame = frame.f_back
        return frame

    def place(self) -> str:
        frame = self._caller()
        return f"{frame.f_code.co_qualname} ({os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno})"

    def host_waits(self, clock: Mapping[WorkQueue, int]) -> None:
        """Have the current thread wait for all that this clock has seen. Only the training thread's waits count."""
        self.streams.thread.wait_for(clock)
        if self.streams.thread is self._training_thread:
            self.waits[self.place()] += 1

    def count_call(self, axis: str, collective: str, sent_bytes: int) -> None:
        key = {"embedding": "pipeline", "expert_data": "data"}.get(axis, axis), collective
        self.calls[key] += 1
        self.sent[key] += sent_bytes

    def run_fused(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Run the function as one kernel, which keeps its temporaries in registers.

        It is worked through once for each kind of input.
        """
        key = function, _signature(arguments)
        if key not in self._fused_results:
            self._inside_kernel = True
            try:
                result = function(*arguments)
            finally:
                self._inside_kernel = False
            self._fused_results[key] = [(each.shape, each.stride(), each.dtype) for each in _tensors([result])]
        layouts = self._fused_results[key]
        results = [
            torch.empty_strided(shape, stride, dtype=dtype, device=self._device) for shape, stride, dtype in layouts
        ]
        reads = _tensors(arguments)
        writes = results or reads[:1]  # a kernel without results works in place
        self.streams.run(self.streams.current, reads, writes)
        self.count_work(DeviceWork(1, distinct_bytes([*reads, *writes])), function.__name__)
        return results[0] if len(results) == 1 else tuple(results)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "prim" or self._inside_kernel:
            return func(*args, **kwargs)
        if func is aten.zeros_like.default and kwargs.get("device") == torch.device("meta"):
            return func(*args, **kwargs)  # DeepSpeed's note of a shape, which is on no device
        if func is aten._local_scalar_dense.default:
            result: Any = 1.0 if args[0].is_floating_point() else 1  # any finite value takes a healthy iteration's path
        elif func is aten.addmm.dtype_out:  # torch 2.11's fake tensors fail on it
            result = kwargs["out"]
        elif func is aten._grouped_mm.default:
            result = empty_grouped_product(*args, **kwargs)
        elif _is_in_place(func):  # fake tensors are slow at these, and need only check each kind once
            key = func, _signature(args), _signature(list(kwargs.values()))
            result = args[0] if key in self._checked_in_place else func(*args, **kwargs)
            self._checked_in_place.add(key)
        elif func.is_view or func._schema.is_mutable:
            result = func(*args, **kwargs)
        else:
            result = self._new_result(func, args, kwargs)
        if self._device.type != "cpu" and not func.is_view:
            self._order(func, args, kwargs, result)
        if func._opname in _PRODUCTS:
            *_, a, b = _tensors(args)
            self._count_product(a, b, result)
        if not func.is_view:
            self._count(result)
        return result

    def _new_result(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Make an operator's result, from the form that it had for the same arguments before, if that is known.

        The layers repeat, and fake tensors take far longer to work out a result's form than to make one.
        """
        key = func, _signature(args), _signature(list(kwargs.items()))
        if known := self._new_results.get(key):
            mode, shape, stride, dtype = known
            with no_dispatch():
                return FakeTensor(mode, torch.empty_strided(shape, stride, dtype=dtype, device="meta"), self._device)
        result = func(*args, **kwargs)
        if isinstance(result, FakeTensor) and result.device == self._device != torch.device("cpu"):
            is_new = all(result.untyped_storage() is not each.untyped_storage() for each in _tensors(args))
            if is_new and result.constant is None:
                self._new_results[key] = result.fake_mode, result.shape, result.stride(), result.dtype
        return result

    def _order(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        """Put the operator on its stream, or on its thread if it touches only the host's memory."""
        streams = self.streams
        given = dict(zip(_argument_names(func), args, strict=False)) | kwargs
        reads = _tensors(list(given.values()))
        writes = _tensors([result, *(given.get(name) for name in _written_arguments(func))])
        if func._opname.startswith(("empty", "new_empty")) or not (reads or writes):
            return
        on_host = [tensor.is_cpu for tensor in (*reads, *writes)]
        streams.run(streams.thread if all(on_host) else streams.current, reads, writes)
        if not all(on_host):
            self.count_work(work_of(func._opname, given, reads, writes))
        reads_values = func is aten._local_scalar_dense.default or func in _READS_VALUES
        blocking_copy = func in _COPIES and any(on_host) and not given.get("non_blocking")
        if (reads_values or blocking_copy) and not all(on_host):
            self.host_waits(streams.current.clock)

    def _count_product(self, a: Tensor, b: Tensor, result: Tensor) -> None:
        flops = 2 * a.numel() * b.shape[1]
        self.flops += flops
        steps = (
            step * each.element_size()
            for each in (a, b, result)
            for step in (max(each.stride()), each.storage_offset())
        )
        if any(step % _ALIGNMENT for step in steps):
            self.misaligned_flops += flops

    def _count(self, result: Any) -> None:
        for each in _tensors([result]):
            if each.device == self._device and (storage := each.untyped_storage()) not in self._storages:
                self._storages.add(storage)
                self.live_bytes += storage.nbytes()
                weakref.finalize(storage, self._free, storage.nbytes())
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)

    def _free(self, size: int) -> None:
        self.live_bytes -= size


def _tensors(values: Any) -> list[Tensor]:
    found = []
    for each in values:
        if isinstance(each, Tensor):
            found.append(each)
        elif isinstance(each, list | tuple):
            found += _tensors(each)
    return found


@functools.cache
def _argument_names(func: Any) -> list[str]:
    return [argument.name for argument in func._schema.arguments]


@functools.cache
def _written_arguments(func: Any) -> list[str]:
    return [each.name for each in func._schema.arguments if each.alias_info and each.alias_info.is_write]


@functools.cache
def _is_in_place(func: Any) -> bool:
    """Return whether the operator only changes its first argument's values, and returns that argument."""
    is_elementary = _written_arguments(func) == ["self"] and len(func._schema.returns) == 1
    return is_elementary and torch.Tag.inplace_view not in func.tags


def _signature(values: Any) -> tuple[Any, ...]:
    return tuple(
        (each.shape, each.stride(), each.dtype, each.is_cpu)
        if isinstance(each, Tensor)
        else _signature(each)
        if isinstance(each, list | tuple)
        else (type(each), each)
        for each in values
    )
