"""What a node is like, as a rank will find it. Runs in a child of the fork server."""

from __future__ import annotations

import os
import platform
import re
import shutil
import time
from importlib import metadata
from multiprocessing.connection import Connection
from typing import Any

import torch

from packtrain.node import host
from packtrain.node.optional_kernels import installed_packages
from packtrain_models.devices.backend import matmul
from packtrain_models.devices.cpu.products import onednn_is_faster, uses_onednn

_PACKAGES = ("packtrain", "torch", "deepspeed", "ray", "transformers", "tokenizers", "datasets", "numpy")
# Variables that hold torch, its BLAS or NCCL back, each with the values that do not.
_LIMITS = {
    "ATEN_CPU_CAPABILITY": ("AVX512",),
    "MKL_ENABLE_INSTRUCTIONS": ("AVX512", "AVX512_E1", "AVX512_E2", "AVX512_E3", "AVX512_E4", "AVX512_E5"),
    "MKL_CBWR": ("AUTO", "BRANCH_OFF"),
    "ONEDNN_MAX_CPU_ISA": ("ALL", "DEFAULT"),
    "DNNL_MAX_CPU_ISA": ("ALL", "DEFAULT"),
    "OPENBLAS_CORETYPE": (),
    **dict.fromkeys(("NCCL_P2P_DISABLE", "NCCL_SHM_DISABLE", "NCCL_IB_DISABLE", "CUDA_LAUNCH_BLOCKING"), ("0",)),
}


def core_flops() -> float:
    """Measure one core's fp32 matmul rate in CPU time, so that other work on the core does not lower it."""
    torch.set_num_threads(1)
    host.keep_freed_memory()
    a = torch.ones(1024, 512)
    b = torch.ones(512, 1024)
    best = 0.0
    for _ in range(8):
        start = time.thread_time()
        count = 0
        while (spent := time.thread_time() - start) < 0.02:
            matmul(a, b)
            count += 1
        best = max(best, count * 2 * 1024 * 512 * 1024 / spent)
    return best


def _gpus() -> tuple[list[dict[str, Any]], str | None]:
    """Return the GPUs that torch can use, or else CUDA's reason that there are none."""
    if not (torch.version.cuda or torch.version.hip):
        return [], None
    try:
        torch.cuda.init()
        cards = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    except RuntimeError as error:
        return [], " ".join(str(error).split())[:600]
    return [{"name": c.name, "memory": c.total_memory, "capability": [c.major, c.minor]} for c in cards], None


def describe(link: Connection, _: list[int], device: str) -> None:
    """Send the node's facts over the link, or the text of an error."""
    try:
        link.send(_facts(device))
    except Exception as error:
        link.send(f"{type(error).__name__}: {error}")


def _facts(device: str) -> dict[str, Any]:
    gpus, gpu_error = _gpus() if device == "cuda" else ([], None)
    installed = {each.name.lower(): each.version for name in _PACKAGES for each in metadata.distributions(name=name)}
    return {
        "host": platform.node(),
        "system": platform.platform(),
        "python": platform.python_version(),
        "packages": installed,
        "cuda": torch.version.cuda,
        "cpu_capability": torch.backends.cpu.get_cpu_capability(),
        **host.describe_cpu(),
        "blas": blas[1] if (blas := re.search(r"BLAS_INFO=(\w+)", torch.__config__.show())) else "unknown",
        "limits": {
            name: os.environ[name]
            for name, harmless in _LIMITS.items()
            if os.environ.get(name, "").upper() not in ("", *harmless)
        },
        "cores": host.usable_cores(),
        "allowed_threads": host.allowed_threads(),
        "cpu_quota": host.cpu_quota(),
        "memory_bytes": host.total_memory(),
        "shared_memory": shutil.disk_usage("/dev/shm").total if os.path.isdir("/dev/shm") else 0,
        "core_flops": core_flops() if device == "cpu" else None,
        "gpus": gpus,
        "gpu_error": gpu_error,
        "kernel_packages": installed_packages() if gpus else [],
        "onednn_is_switched_off": not uses_onednn() and onednn_is_faster(),
    }
