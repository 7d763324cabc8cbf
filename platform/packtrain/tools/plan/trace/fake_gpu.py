"""A stand-in for a GPU. It changes torch and DeepSpeed for good, so it is only for a process that ends afterwards.

A CPU build of torch cannot make even fake CUDA tensors, so the "meta" device plays that part. Packtrain asks only
whether a tensor is on the CPU, and so takes its CUDA branches.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from deepspeed.accelerator import get_accelerator
from torch import Tensor

from packtrain.layout.gpus import Gpu
from packtrain.tools.plan.trace.observer import Observer

DEVICE = torch.device("meta")


def install(gpu: Gpu, observer: Observer) -> None:
    class Queue:
        """A stream or an event. The device is taken to be behind the host, as it is when all goes well."""

        def __init__(self, *_: Any, **__: Any) -> None:
            pass

        record = wait = wait_stream = wait_event = __init__

        def synchronize(self) -> None:
            observer.host_waits()

        def query(self) -> bool:
            return False

        def elapsed_time(self, _: Queue) -> float:
            return 1.0

    streams: dict[str, Any] = {
        "Stream": Queue,
        "Event": Queue,
        "current_stream": Queue,
        "default_stream": Queue,
        "stream": lambda _: contextlib.nullcontext(),
        "synchronize": lambda *_: observer.host_waits(),
        "set_device": lambda _: None,
    }
    vars(torch.cuda).update(
        streams,
        get_device_capability=lambda _=None: (gpu.capability, 0),
        get_device_name=lambda _=None: gpu.name,
        max_memory_allocated=lambda _=None: observer.peak_bytes,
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
    vars(F)["scaled_dot_product_attention"] = _fused_attention
    vars(dist)["batch_isend_irecv"] = lambda batch: [each.op(each.tensor, each.peer, each.group) for each in batch]


def _fused_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, **_: Any) -> Tensor:
    """Off CUDA, torch would spell attention out and keep its scores. Every CUDA kernel keeps what this one does."""
    return torch.ops.aten._scaled_dot_product_flash_attention(q, k, v, is_causal=True)[0]


def fuse(function: Callable[..., Any], observer: Observer) -> Callable[..., Any]:
    """In place of a compiled kernel."""

    @functools.wraps(function)
    def kernel(*arguments: Any) -> Any:
        with observer.one_kernel() as results:
            results.append(function(*arguments))
        return results[0]

    return kernel
