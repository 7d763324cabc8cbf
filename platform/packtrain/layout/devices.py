"""The settings that follow from the nodes' hardware: the precision and the number of threads."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from packtrain.errors import InputError


def auto_precision(capability: int | None) -> str:
    """Return bf16 from Ampere on, fp16 for older GPUs, and fp32 for a CPU, which has no compute capability."""
    if capability is None:
        return "fp32"
    return "bf16" if capability >= 8 else "fp16"


def why_no_gpu(node: Mapping[str, Any]) -> tuple[str, str]:
    """Return why torch finds no GPU on the node, in CUDA's own words if it gave any, and how to fix that."""
    problem = f"torch {node['packages'].get('torch')} finds no GPU"
    if not node.get("gpu_error"):
        return problem, "install a CUDA build of torch that fits the driver"
    fix = f"install an NVIDIA driver for CUDA {node['cuda']}, or a build of torch for the CUDA that `nvidia-smi` shows"
    return f"{problem} ({node['gpu_error']})", fix


def unfit_reason(node: dict[str, Any], device: str, precision: str, tensor_bytes: int = 0) -> str | None:
    """Return why this node cannot host ranks, or None if it can. A rank needs at least `tensor_bytes`."""
    if device == "cpu":
        return None
    if not node["gpus"]:
        problem, fix = why_no_gpu(node)
        return f"on {node['host']}, {problem}; {fix}, or set train.device=cpu"
    for gpu in node["gpus"]:
        if precision == "bf16" != auto_precision(gpu["capability"][0]):
            return f"train.precision is bf16, which {gpu['name']} lacks; use fp16"
        if tensor_bytes and tensor_bytes > gpu["memory"]:
            return (
                f"a rank needs at least {tensor_bytes / 2**30:.1f} GiB and its {gpu['name']} has "
                f"{gpu['memory'] / 2**30:.1f}; `packtrain plan` lists the layouts that fit"
            )
    return None


def choose_precision(stated: str, device: str, nodes: Sequence[dict[str, Any]]) -> str:
    """Check that every node supports the stated precision, and resolve `auto` to what the oldest GPU is fast at."""
    for node in nodes:
        if reason := unfit_reason(node, device, stated):
            raise InputError(reason)
    if stated != "auto":
        return stated
    return auto_precision(oldest_capability(device, nodes))


def oldest_capability(device: str, nodes: Sequence[dict[str, Any]]) -> int | None:
    """Return the lowest major compute capability among the nodes' GPUs, or None for a run on CPUs."""
    return None if device == "cpu" else min(gpu["capability"][0] for node in nodes for gpu in node["gpus"])


def cpu_share(node: dict[str, Any], granted: float, ranks: int, threads: int | None) -> tuple[int, float | None]:
    """Return the threads of each of the node's ranks, and the matmul rate of the cores that each can count on."""
    threads = threads or max(1, int(min(node["cores"], granted)) // ranks)
    return threads, node["core_flops"] and node["core_flops"] * min(threads, node["cores"] / ranks)
