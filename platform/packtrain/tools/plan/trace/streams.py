"""The order of work among a GPU's streams and the host's threads, and the uses of a tensor that have none.

Each stream and thread has a vector clock: how far it is known to be behind each of the others.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor


class WorkQueue:
    """A stream or a thread. Its work runs in order."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.clock: dict[WorkQueue, int] = {self: 0}

    def wait_for(self, clock: Mapping[WorkQueue, int]) -> None:
        """Order all later work of this queue after all that the clock has seen."""
        for other, tick in clock.items():
            if tick > self.clock.get(other, 0):
                self.clock[other] = tick


class _Use(NamedTuple):
    start: int  # in the storage's bytes
    stop: int
    writes: bool


class Streams:
    """Follows the work on each stream and thread, and finds races. `place` returns the running place in the code."""

    def __init__(self, place: Callable[[], str], device: torch.device) -> None:
        self._place = place
        self._device = device
        self.thread = WorkQueue("the training thread")
        self.current = self._compute = WorkQueue("the compute stream")
        self.races: dict[str, None] = {}  # each once, in the order found
        self._uses = weakref.WeakKeyDictionary[torch.UntypedStorage, dict[WorkQueue, dict[_Use, int]]]()

    @contextlib.contextmanager
    def on_stream(self, stream: WorkQueue) -> Iterator[None]:
        before = self.current
        self.current = stream
        try:
            yield
        finally:
            self.current = before

    @contextlib.contextmanager
    def on_thread(self, thread: WorkQueue) -> Iterator[None]:
        thread.wait_for(self.thread.clock)
        before = self.thread
        self.thread = thread
        try:
            yield
        finally:
            self.thread = before

    def run(self, timeline: WorkQueue, reads: Iterable[Tensor], writes: Iterable[Tensor]) -> None:
        """Put one kernel, copy or collective on a queue, as the current thread starts it."""
        timeline.wait_for(self.thread.clock)
        timeline.clock[timeline] += 1
        for tensors, is_write in ((reads, False), (writes, True)):
            for tensor in tensors:
                if tensor.numel():
                    self._use(timeline, tensor, is_write)

    def _use(self, timeline: WorkQueue, tensor: Tensor, writes: bool) -> None:
        first = int(tensor.storage_offset())
        last = first + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        use = _Use(first * tensor.element_size(), (last + 1) * tensor.element_size(), writes)
        by_timeline = self._uses.setdefault(tensor.untyped_storage(), {})
        if tensor.device == self._device and timeline is not self._compute and timeline not in by_timeline:
            weakref.finalize(tensor.untyped_storage(), self._check_free, timeline, by_timeline, self._place())
        for other, uses in by_timeline.items():
            if other is timeline:
                continue
            seen = timeline.clock.get(other, 0)
            for earlier, tick in reversed(uses.items()):
                if tick <= seen:
                    break
                if (writes or earlier.writes) and earlier.start < use.stop and use.start < earlier.stop:
                    ours = "writes" if writes else "reads"
                    theirs = "writing" if earlier.writes else "reading"
                    text = (
                        f"in {self._place()}, {timeline.name} {ours} a tensor that {other.name} may still be {theirs}"
                    )
                    self.races[text] = None
        last_ticks = by_timeline.setdefault(timeline, {})
        last_ticks.pop(use, None)  # so that they stay in the order of their ticks
        last_ticks[use] = timeline.clock[timeline]

    def _check_free(self, stream: WorkQueue, uses: Mapping[WorkQueue, Mapping[_Use, int]], place: str) -> None:
        """Report a race if a tensor is freed while another stream may still use it.

        The allocator gives freed device memory to the compute stream at once, so other streams must be done.
        """
        waited = max(each.clock.get(stream, 0) for each in (self._compute, self.thread))
        if max(uses[stream].values()) > waited:
            self.races[f"a tensor is freed while {stream.name} may still be using it, for {place}"] = None

    def must_stay_allocated(self, pinned: Tensor) -> None:
        """Report a race if this pinned tensor is freed.

        CUDA keeps host memory that was registered with it mapped, whatever the allocator then puts there.
        """
        text = f"host memory that {self._place()} has pinned is freed while it is still registered with CUDA"
        weakref.finalize(pinned.untyped_storage(), self.races.setdefault, text)
