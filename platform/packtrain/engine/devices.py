"""The settings that follow from what the nodes are like."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from packtrain.errors import InputError


def choose_precision(stated: str, device: str, nodes: Sequence[dict[str, Any]]) -> str:
    """`auto` is bf16 from Ampere on, fp16 on older GPUs, and fp32 on a CPU."""
    if device == "cpu":
        return "fp32" if stated == "auto" else stated
    for node in nodes:
        if not node["gpus"]:
            raise InputError(
                f"torch {node['packages'].get('torch')} on {node['host']} finds no GPU; "
                "install a CUDA build that fits the driver, or set train.device=cpu"
            )
    old = next((gpu["name"] for node in nodes for gpu in node["gpus"] if gpu["capability"][0] < 8), None)
    if stated == "bf16" and old:
        raise InputError(f"train.precision is bf16, which {old} lacks; use fp16")
    return ("fp16" if old else "bf16") if stated == "auto" else stated


def cpu_share(node: dict[str, Any], granted: float, ranks: int, threads: int | None) -> tuple[int, float | None]:
    """For each of the node's ranks: its threads, and the matmul rate of the cores that it can count on."""
    threads = threads or max(1, int(min(node["cores"], granted)) // ranks)
    return threads, node["core_flops"] and node["core_flops"] * min(threads, node["cores"] / ranks)
