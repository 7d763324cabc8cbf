"""The settings that follow from what the nodes are like."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from packtrain.errors import InputError


def auto_precision(capability: int | None) -> str:
    """bf16 from Ampere on, fp16 on older GPUs, and fp32 on a CPU, which has no compute capability."""
    if capability is None:
        return "fp32"
    return "bf16" if capability >= 8 else "fp16"


def choose_precision(stated: str, device: str, nodes: Sequence[dict[str, Any]]) -> str:
    """`auto` is what the oldest GPU is fast at."""
    if device == "cpu":
        return auto_precision(None) if stated == "auto" else stated
    for node in nodes:
        if not node["gpus"]:
            raise InputError(
                f"torch {node['packages'].get('torch')} on {node['host']} finds no GPU; "
                "install a CUDA build that fits the driver, or set train.device=cpu"
            )
    oldest = min((gpu for node in nodes for gpu in node["gpus"]), key=lambda gpu: gpu["capability"])
    best = auto_precision(oldest["capability"][0])
    if stated == "bf16" != best:
        raise InputError(f"train.precision is bf16, which {oldest['name']} lacks; use fp16")
    return best if stated == "auto" else stated


def cpu_share(node: dict[str, Any], granted: float, ranks: int, threads: int | None) -> tuple[int, float | None]:
    """For each of the node's ranks: its threads, and the matmul rate of the cores that it can count on."""
    threads = threads or max(1, int(min(node["cores"], granted)) // ranks)
    return threads, node["core_flops"] and node["core_flops"] * min(threads, node["cores"] / ranks)
