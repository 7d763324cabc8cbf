"""Keeping the layers' inputs in host memory between the passes.

A layer's input is copied out while that layer computes, and back while the layer after it makes its backward pass. Both
copies run on a stream of their own. Device memory is only ever allocated and freed on the compute stream.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn


@dataclass(eq=False)
class _OffloadedInput:
    """One layer's input. Autograd holds it until the backward pass takes it back."""

    buffer: Tensor  # pinned bytes
    on_host: Tensor  # a view of `buffer`
    on_device: Tensor | None
    copied: Any  # the event at the end of its last copy
    previous: _OffloadedInput | None  # the input of the layer before


class Offloader:
    """Moves the inputs of recomputed layers to pinned host memory, and back for the backward pass.

    `allocate` returns pinned bytes. Pinning is slow, so each buffer is used again, and has at least `usual_bytes`.
    """

    def __init__(self, device: torch.device, allocate: Callable[[int], Tensor], usual_bytes: int) -> None:
        self._device = device
        self._streams: Any = torch.cpu if device.type == "cpu" else torch.cuda
        self._stream = self._streams.Stream()
        self._allocate = allocate
        self._usual_bytes = usual_bytes
        self._free: list[Tensor] = []
        # It owns every input that has not come back, so none is freed while a copy runs or while it is pinned.
        self._outstanding: set[_OffloadedInput] = set()
        self._last: _OffloadedInput | None = None

    def begin_pass(self) -> None:
        """Start a forward pass, whose first layer has no layer before it to prefetch for."""
        self._free_on_device(self._last)
        self._last = None

    def end_iteration(self) -> None:
        """Reclaim the inputs that no backward pass has asked for, as that of a layer whose output is not used."""
        self.begin_pass()
        for offloaded in list(self._outstanding):
            self._free_on_device(offloaded)
            self._release(offloaded)

    @contextlib.contextmanager
    def keeping(self, x: Tensor, layer: nn.Module) -> Iterator[None]:
        """Offload the input `x` of the recomputed layer that runs within this context.

        The layer must save no other tensor of the shape of `x`. A frozen layer below all that trains has no backward
        pass, so nothing of it is offloaded.
        """
        shape = x.shape

        def pack(saved: Tensor) -> _OffloadedInput | Tensor:
            return self._offload(saved.detach()) if saved.shape == shape else saved.detach()

        has_backward = x.requires_grad or any(parameter.requires_grad for parameter in layer.parameters())
        with (
            torch.autograd.graph.saved_tensors_hooks(pack, self._restore) if has_backward else contextlib.nullcontext()
        ):
            yield

    def _copy(self, target: Tensor, source: Tensor) -> Any:
        self._stream.wait_stream(self._streams.current_stream())
        with self._streams.stream(self._stream):
            target.copy_(source, non_blocking=True)
            copied = self._streams.Event()
            copied.record(self._stream)
        return copied

    def _free_on_device(self, offloaded: _OffloadedInput | None) -> None:
        """Free the input's memory on the device, once the copy from or to that memory has ended."""
        if offloaded is not None and offloaded.on_device is not None:
            self._streams.current_stream().wait_event(offloaded.copied)
            offloaded.on_device = None

    def _release(self, offloaded: _OffloadedInput) -> None:
        """Return the input's host buffer to the pool."""
        offloaded.on_device = offloaded.previous = None
        self._outstanding.remove(offloaded)
        self._free.append(offloaded.buffer)

    def _offload(self, x: Tensor) -> _OffloadedInput:
        self._free_on_device(self._last)
        fits = next((n for n, free in enumerate(self._free) if len(free) >= x.nbytes), None)
        buffer = self._allocate(max(x.nbytes, self._usual_bytes)) if fits is None else self._free.pop(fits)
        on_host = buffer[: x.nbytes].view(x.dtype).view(x.shape)
        self._last = _OffloadedInput(buffer, on_host, x, self._copy(on_host, x), self._last)
        self._outstanding.add(self._last)
        return self._last

    def _fetch(self, offloaded: _OffloadedInput | None) -> None:
        if offloaded in self._outstanding and offloaded.on_device is None:
            offloaded.on_device = torch.empty(
                offloaded.on_host.shape, dtype=offloaded.on_host.dtype, device=self._device
            )
            offloaded.copied = self._copy(offloaded.on_device, offloaded.on_host)

    def _restore(self, offloaded: _OffloadedInput | Tensor) -> Tensor:
        if isinstance(offloaded, Tensor):
            return offloaded
        self._fetch(offloaded)
        self._streams.current_stream().wait_event(offloaded.copied)
        self._fetch(offloaded.previous)
        x = offloaded.on_device
        assert x is not None
        self._release(offloaded)
        return x
