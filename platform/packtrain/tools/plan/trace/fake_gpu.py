"""A stand-in for a GPU. It changes torch and DeepSpeed for good, so it is only for a process that ends afterwards.

A CPU build of torch cannot make even fake CUDA tensors, so the "meta" device plays that part. Packtrain asks only
whether a tensor is on the CPU, and so takes its CUDA branches.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from deepspeed.accelerator import get_accelerator
from torch import Tensor
from torch._subclasses import FakeTensor

from packtrain.layout.gpus import Gpu
from packtrain.tools.plan.trace.observer import Observer
from packtrain.tools.plan.trace.streams import WorkQueue
from packtrain.trainer.communication.mesh import Mesh

DEVICE = torch.device("meta")


class _Address(int):
    """What a fake tensor's `data_ptr` returns. It remembers its tensor, so that pinning can be followed."""

    tensor: Callable[[], Any]

    @classmethod
    def of(cls, tensor: Tensor) -> _Address:
        address = cls(0 if isinstance(tensor, FakeTensor) else torch._C.TensorBase.data_ptr(tensor))
        address.tensor = weakref.ref(tensor)
        return address


def install(gpu: Gpu, observer: Observer) -> None:
    def register_host_memory(address: _Address, size: int, flags: int) -> int:
        observer.pinned_bytes += size
        observer.streams.must_stay_allocated(address.tensor())
        return 0

    streams = _stream_functions(observer)
    vars(torch.cuda).update(
        streams,
        get_device_capability=lambda _=None: (gpu.capability, 0),
        get_device_name=lambda _=None: gpu.name,
        max_memory_allocated=lambda _=None: observer.peak_bytes,
        cudart=lambda: SimpleNamespace(cudaHostRegister=register_host_memory),
    )
    answers = {
        "is_synchronized_device": False,
        "device_name": DEVICE.type,
        "current_device_name": DEVICE.type,
        "available_memory": 1 << 60,
        "is_fp16_supported": True,
    }
    methods = streams | {name: mock.Mock(return_value=answer) for name, answer in answers.items()}
    methods["on_accelerator"] = lambda tensor: tensor.device == DEVICE
    accelerator = get_accelerator()
    members = {name: staticmethod(method) for name, method in methods.items()}
    accelerator.__class__ = type("FakeGpu", (type(accelerator),), members)
    for name in ("pin_memory", "record_stream"):
        setattr(Tensor, name, lambda self, *_: self)
    mock.patch.object(Tensor, "data_ptr", lambda self: _Address.of(self), create=True).start()
    mock.patch.object(Mesh, "helper_thread", lambda _: _HelperThread(observer)).start()


def _stream_functions(observer: Observer) -> dict[str, Any]:
    """Return stand-ins for the stream and event functions of `torch.cuda`.

    The device is taken to be behind the host, as it is when all goes well.
    """
    streams = observer.streams

    class Event:
        def __init__(self, *_: Any, **__: Any) -> None:
            self.clock: dict[WorkQueue, int] = {}

        def record(self, stream: Stream | None = None) -> None:
            self.clock = dict((stream.timeline if stream else streams.current).clock)

        def wait(self, stream: Stream | None = None) -> None:
            (stream.timeline if stream else streams.current).wait_for(self.clock)

        def synchronize(self) -> None:
            observer.host_waits(self.clock)

        def query(self) -> bool:
            return False

        def elapsed_time(self, _: Event) -> float:
            return 1.0

    class Stream:
        def __init__(self, *_: Any, timeline: WorkQueue | None = None) -> None:
            self.timeline = timeline or WorkQueue(f"the stream from {observer.place()}")

        def wait_stream(self, other: Stream) -> None:
            self.timeline.wait_for(other.timeline.clock)

        def wait_event(self, event: Event) -> None:
            event.wait(self)

        def synchronize(self) -> None:
            observer.host_waits(self.timeline.clock)

    default = Stream(timeline=streams.current)
    return {
        "Stream": Stream,
        "Event": Event,
        "current_stream": lambda *_: Stream(timeline=streams.current),
        "default_stream": lambda *_: default,
        "stream": lambda stream: streams.on_stream(stream.timeline) if stream else contextlib.nullcontext(),
        "synchronize": lambda *_: default.synchronize(),
        "set_device": lambda _: None,
    }


class _HelperThread:
    """Runs each task at once, since torch's modes belong to one thread, but orders it as a thread of its own would."""

    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._timeline = WorkQueue("a helper thread")

    def submit(self, task: Callable[..., Any], *arguments: Any) -> Any:
        with self._observer.streams.on_thread(self._timeline):
            value = task(*arguments)
        end = dict(self._timeline.clock)

        def result() -> Any:
            self._observer.host_waits(end)
            return value

        return SimpleNamespace(result=result)
