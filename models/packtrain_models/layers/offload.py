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
class _Kept:
    """One layer's input. Autograd holds it until the backward pass takes it back."""

    buffer: Tensor  # of bytes
    on_host: Tensor  # within it
    on_device: Tensor | None
    copied: Any  # the event at the end of its last copy
    previous: _Kept | None  # the input of the layer before


class Offloader:
    """`allocate` gives pinned bytes. Pinning is slow, so each buffer is used again, and has at least `usual_bytes`."""

    def __init__(self, device: torch.device, allocate: Callable[[int], Tensor], usual_bytes: int) -> None:
        self._device = device
        self._streams: Any = torch.cpu if device.type == "cpu" else torch.cuda
        self._stream = self._streams.Stream()
        self._allocate = allocate
        self._usual_bytes = usual_bytes
        self._free: list[Tensor] = []
        # It owns every input that has not come back, so none is freed while a copy runs or while it is pinned.
        self._outstanding: set[_Kept] = set()
        self._last: _Kept | None = None

    def begin_pass(self) -> None:
        self._let_go(self._last)
        self._last = None

    def end_iteration(self) -> None:
        """Reclaim the inputs that no backward pass has asked for, as that of a layer whose output is not used."""
        self.begin_pass()
        for kept in list(self._outstanding):
            self._let_go(kept)
            self._release(kept)

    @contextlib.contextmanager
    def keeping(self, x: Tensor, layer: nn.Module) -> Iterator[None]:
        """Enter this around a recomputed layer, which saves nothing of the shape of its input `x` but that input.

        A frozen layer below all that trains has no backward pass, so nothing of it is offloaded.
        """
        shape = x.shape

        def pack(saved: Tensor) -> _Kept | Tensor:
            return self._put(saved.detach()) if saved.shape == shape else saved.detach()

        has_backward = x.requires_grad or any(each.requires_grad for each in layer.parameters())
        with torch.autograd.graph.saved_tensors_hooks(pack, self._take) if has_backward else contextlib.nullcontext():
            yield

    def _copy(self, target: Tensor, source: Tensor) -> Any:
        self._stream.wait_stream(self._streams.current_stream())
        with self._streams.stream(self._stream):
            target.copy_(source, non_blocking=True)
            copied = self._streams.Event()
            copied.record(self._stream)
        return copied

    def _let_go(self, kept: _Kept | None) -> None:
        """Free its memory on the device, once the copy from or to that has ended."""
        if kept is not None and kept.on_device is not None:
            self._streams.current_stream().wait_event(kept.copied)
            kept.on_device = None

    def _release(self, kept: _Kept) -> None:
        kept.on_device = kept.previous = None
        self._outstanding.remove(kept)
        self._free.append(kept.buffer)

    def _put(self, x: Tensor) -> _Kept:
        self._let_go(self._last)
        fits = next((n for n, each in enumerate(self._free) if len(each) >= x.nbytes), None)
        buffer = self._allocate(max(x.nbytes, self._usual_bytes)) if fits is None else self._free.pop(fits)
        on_host = buffer[: x.nbytes].view(x.dtype).view(x.shape)
        self._last = _Kept(buffer, on_host, x, self._copy(on_host, x), self._last)
        self._outstanding.add(self._last)
        return self._last

    def _fetch(self, kept: _Kept | None) -> None:
        if kept in self._outstanding and kept.on_device is None:
            kept.on_device = torch.empty(kept.on_host.shape, dtype=kept.on_host.dtype, device=self._device)
            kept.copied = self._copy(kept.on_device, kept.on_host)

    def _take(self, kept: _Kept | Tensor) -> Tensor:
        if isinstance(kept, Tensor):
            return kept
        self._fetch(kept)
        self._streams.current_stream().wait_event(kept.copied)
        self._fetch(kept.previous)
        x = kept.on_device
        assert x is not None
        self._release(kept)
        return x
