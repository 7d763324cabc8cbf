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
from torch import Tensor


@dataclass(eq=False)
class _Kept:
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
        self._last: _Kept | None = None

    def begin_pass(self) -> None:
        self._let_go()
        self._last = None

    @contextlib.contextmanager
    def keeping(self, x: Tensor) -> Iterator[None]:
        """Around a recomputed layer, which saves nothing of the shape of its input `x` but that."""
        shape = x.shape

        def pack(saved: Tensor) -> _Kept | Tensor:
            return self._put(saved.detach()) if saved.shape == shape else saved.detach()

        with torch.autograd.graph.saved_tensors_hooks(pack, self._take):
            yield

    def _copy(self, target: Tensor, source: Tensor) -> Any:
        self._stream.wait_stream(self._streams.current_stream())
        with self._streams.stream(self._stream):
            target.copy_(source, non_blocking=True)
            copied = self._streams.Event()
            copied.record(self._stream)
        return copied

    def _let_go(self) -> None:
        if self._last is not None and self._last.on_device is not None:
            self._streams.current_stream().wait_event(self._last.copied)
            self._last.on_device = None

    def _put(self, x: Tensor) -> _Kept:
        self._let_go()
        fits = next((n for n, each in enumerate(self._free) if len(each) >= x.nbytes), None)
        buffer = self._allocate(max(x.nbytes, self._usual_bytes)) if fits is None else self._free.pop(fits)
        on_host = buffer[: x.nbytes].view(x.dtype).view(x.shape)
        self._last = _Kept(buffer, on_host, x, self._copy(on_host, x), self._last)
        return self._last

    def _fetch(self, kept: _Kept | None) -> None:
        if kept is not None and kept.on_device is None:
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
        kept.on_device = kept.previous = None
        self._free.append(kept.buffer)
        return x
