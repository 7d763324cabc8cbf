"""The measurements of `packtrain doctor` that take seconds. They run in children of the fork server."""

from __future__ import annotations

import contextlib
import os
import re
import subprocess
import tempfile
import time
from collections.abc import Callable
from datetime import timedelta
from multiprocessing.connection import Connection

import torch
import torch.distributed as dist

from packtrain.node.host import interface_variables, use_environment
from packtrain_models.devices.backend import matmul

_MESSAGE_BYTES = {"cpu": 1 << 23, "cuda": 1 << 28}
_PATIENCE = timedelta(seconds=60)


def _best_seconds(action: Callable[[], object], device: torch.device) -> float:
    """Return the seconds that the action takes at best, in five tries after one to warm up."""
    times = []
    for _ in range(6):
        started = time.perf_counter()
        action()
        torch.get_device_module(device).synchronize()
        times.append(time.perf_counter() - started)
    return min(times[1:])


def _matmul_flops(device: torch.device) -> float:
    size, dtype = (8192, torch.float16) if device.type == "cuda" else (1024, torch.float32)
    a = torch.randn(size, size, device=device, dtype=dtype)
    return 2 * size**3 / _best_seconds(lambda: matmul(a, a), device)


def _gpu_links() -> str:
    pairs = [(a, b) for a in range(torch.cuda.device_count()) for b in range(a)]
    if not all(torch.cuda.can_device_access_peer(*pair) for pair in pairs):
        return "none"
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        matrix = subprocess.run(["nvidia-smi", "topo", "-m"], capture_output=True, text=True, timeout=30, check=True)
        return "NVLink" if re.search(r"\bNV\d", matrix.stdout) else "PCIe"
    return "unknown"


def devices(link: Connection, _: list[int], device: str) -> None:
    """Send each device's matmul rate. It is timed by the wall clock, so that other work on a core or a card shows."""
    if device == "cpu":
        link.send({"matmul_flops": _matmul_flops(torch.device("cpu"))})
        return
    rates = []
    for index in range(torch.cuda.device_count()):
        torch.cuda.set_device(index)
        rates.append(_matmul_flops(torch.device("cuda", index)))
    link.send({"matmul_flops": min(rates), "gpu_flops": rates, "gpu_links": _gpu_links()})


def nccl_transport(log: str) -> str:
    """Describe what carries NCCL's channels, and over which network devices, from the log of NCCL_DEBUG=INFO."""
    kinds = sorted({re.sub(r"/\d+", "", kind) for kind in re.findall(r" via (\S+)", log)})
    devices = dict.fromkeys(re.findall(r"\[\d+\]([\w.-]+):", " ".join(re.findall(r"NET/\w+ : Using (.*)", log))))
    over = f" on {', '.join(devices)}" if devices and any(kind.startswith("NET") for kind in kinds) else ""
    return f"NCCL {', '.join(kinds) or 'unknown'}{over}"


def all_reduce(
    link: Connection,
    descriptors: list[int],
    kind: str,
    store: tuple[str, int],
    rank: int,
    size: int,
    index: int,
    interface: str | None,
) -> None:
    """Time an all-reduce, and send the bytes/s that each link carried with the transport, or else the error."""
    use_environment(interface_variables(interface))
    device = torch.device(kind, index) if kind == "cuda" else torch.device(kind)
    try:
        with tempfile.NamedTemporaryFile("r") as log:
            if kind == "cuda":
                os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_FILE=log.name)
                torch.cuda.set_device(device)
            meeting = dist.TCPStore(*store, size, rank == 0, _PATIENCE, master_listen_fd=next(iter(descriptors), None))
            backend = "nccl" if kind == "cuda" else "gloo"
            dist.init_process_group(backend, store=meeting, rank=rank, world_size=size, timeout=_PATIENCE)
            values = torch.zeros(_MESSAGE_BYTES[kind] // 4, device=device)
            seconds = _best_seconds(lambda: dist.all_reduce(values), device)
            dist.all_reduce(values[:1])
            gloo = f"gloo TCP on {os.environ.get('GLOO_SOCKET_IFNAME') or 'the default interface'}"
            transport = nccl_transport(log.read()) if kind == "cuda" else gloo
        link.send((2 * (size - 1) / size * _MESSAGE_BYTES[kind] / seconds, transport))
    except RuntimeError as error:
        link.send(str(error).strip().splitlines()[0][:300])
    with contextlib.suppress(EOFError):
        link.recv()  # the others may still need this end
