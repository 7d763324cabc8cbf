"""Watching every operator that a rank calls: what it allocates, what it sends, and where the host would wait."""

from __future__ import annotations

import contextlib
import os
import sys
import weakref
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from packtrain.trainer.clock import Clock

aten = torch.ops.aten
# For each collective: its name, the argument that holds its whole message, and how many times a ring passes that on.
_COLLECTIVES = {
    "allreduce_": ("all-reduce", 0, 2),
    "_allgather_base_": ("all-gather", 0, 1),
    "_reduce_scatter_base_": ("reduce-scatter", 1, 1),
    "broadcast_": ("broadcast", 0, 1),
}
_SENDING_NOTHING = ("recv_", "barrier")
_READS_VALUES = (aten.nonzero.default, aten.masked_select.default, aten.equal.default, aten.is_nonzero.default)
_NOT_A_CALLER = (os.path.dirname(torch.__file__), os.path.dirname(__file__), "<frozen")


class Observer(TorchDispatchMode):
    """Counts the tensors on `device`. `axes` gives the axis of each process group, by the group's name."""

    def __init__(self, device: torch.device, axes: Mapping[str, str]) -> None:
        super().__init__()
        self._device, self._axes = device, axes
        self._storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._inside_kernel, self.live_bytes = False, 0
        self.reset()

    def reset(self) -> None:
        self.peak_bytes = self.live_bytes
        self.calls: Counter[tuple[str, str]] = Counter()  # by axis and collective
        self.sent: Counter[tuple[str, str]] = Counter()
        self.waits: Counter[str] = Counter()  # by place in the code

    def host_waits(self) -> None:
        frame: Any = sys._getframe(1)
        while frame.f_code.co_filename.startswith(_NOT_A_CALLER) or frame.f_code is Clock.read.__code__:
            frame = frame.f_back
        self.waits[f"{frame.f_code.co_qualname} ({os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno})"] += 1

    @contextlib.contextmanager
    def one_kernel(self) -> Iterator[list[Any]]:
        """A fused kernel keeps its temporaries in registers. Only the results that are put in the list count."""
        self._inside_kernel, results = True, list[Any]()
        try:
            yield results
        finally:
            self._inside_kernel = False
        self._count(results)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "prim":
            return func(*args, **(kwargs or {}))
        if func.namespace == "c10d":
            self._collective(func._opname, args)
        elif self._device.type != "cpu" and self._blocks_the_host(func, args, kwargs or {}):
            self.host_waits()
        if func is aten._local_scalar_dense.default:
            return 1.0 if args[0].is_floating_point() else 1  # any finite value takes the path of a healthy iteration
        result = func(*args, **(kwargs or {}))
        if not self._inside_kernel:
            self._count(result)
        return result

    def _blocks_the_host(self, func: Any, args: Any, kwargs: Any) -> bool:
        if func is aten._local_scalar_dense.default or func in _READS_VALUES:
            return args[0].device == self._device
        if func is aten._to_copy.default:
            crosses = (kwargs.get("device") or args[0].device).type != args[0].device.type
            return crosses and not kwargs.get("non_blocking")
        if func is aten.copy_.default:
            return args[0].device.type != args[1].device.type and not (args[2:] and args[2])
        return False

    def _collective(self, operator: str, args: Any) -> None:
        if operator in _SENDING_NOTHING:
            return
        group = dist.ProcessGroup.unbox(next(each for each in args if isinstance(each, torch.ScriptObject)))
        name, position, passes = ("send", 0, None) if operator == "send" else _COLLECTIVES[operator]
        size = sum(each.nbytes for each in tree_leaves(args[position]))
        if group.size() > 1:
            key = self._axes[group.group_name], name
            self.calls[key] += 1
            self.sent[key] += size if passes is None else passes * size * (group.size() - 1) // group.size()

    def _count(self, result: Any) -> None:
        for each in (result,) if isinstance(result, Tensor) else tree_leaves(result):
            if isinstance(each, Tensor) and each.device == self._device:
                storage = each.untyped_storage()
                if storage not in self._storages:
                    self._storages.add(storage)
                    self.live_bytes += storage.nbytes()
                    weakref.finalize(storage, self._free, storage.nbytes())
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)

    def _free(self, size: int) -> None:
        self.live_bytes -= size
