"""The devices that a run has, and the settings that follow from them: the precision and the number of threads."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from packtrain.errors import InputError
from packtrain.layout.gpus import Gpu, described_gpu, weakest_of

_KEPT_BITS = 5  # of a figure that is measured anew each time, so that its noise seldom changes a choice


class UsableNode(NamedTuple):
    """Describes one node to `Devices.of_nodes`."""

    facts: Mapping[str, Any]  # from `node/probe.py`
    devices: int  # how many of its GPUs, or of Ray's CPUs on it, the run may use
    host_memory: int  # the bytes that are free, plus those that the run's own ranks hold now


@dataclass(frozen=True)
class Devices:
    """Describes the devices to choose a layout for. Of several kinds, it has the least of each figure."""

    per_node: tuple[int, ...]  # the usable devices of each node, largest first
    memory: int  # the bytes of one GPU, or one CPU device's share of its node's
    host_memory: int | None = None  # the bytes on a node with GPUs, if that is known
    gpu: Gpu | None = None  # None for CPUs
    core_flops: float = 5e10  # one core's measured FLOP/s
    threads: int = 1  # the cores behind one CPU device
    network_gbps: float | None = None  # of a node, if that is known

    def __post_init__(self) -> None:
        object.__setattr__(self, "per_node", tuple(sorted(filter(None, self.per_node), reverse=True)))

    @classmethod
    def of_nodes(cls, device: str, nodes: Sequence[UsableNode]) -> Devices:
        """Describe these nodes for a run on `device`, which is "cpu" or "cuda"."""
        if not (nodes := [node for node in nodes if node.devices]):
            return cls((), 0)
        per_node = tuple(node.devices for node in nodes)
        if device == "cpu":
            return cls(
                per_node,
                _rounded_down(min(node.host_memory // node.devices for node in nodes)),
                core_flops=_rounded_down(int(min(node.facts["core_flops"] for node in nodes))),
                threads=max(min(int(node.facts["cores"]) // node.devices for node in nodes), 1),
            )
        cards = sorted({(it["name"], it["memory"], it["capability"][0]) for node in nodes for it in node.facts["gpus"]})
        gpu = weakest_of([described_gpu(*card) for card in cards])
        host_memory = _rounded_down(min(node.host_memory for node in nodes))
        return cls(per_node, min(memory for _, memory, _ in cards), host_memory, gpu)

    @property
    def count(self) -> int:
        return sum(self.per_node)

    @property
    def device(self) -> str:
        return "cuda" if self.gpu else "cpu"

    @property
    def kind(self) -> str:
        """The name under which measured times are kept."""
        return self.gpu.name if self.gpu else "CPU"

    @property
    def capability(self) -> int | None:
        return self.gpu.capability if self.gpu else None

    def groups(self, tensor: int) -> int:
        """Return how many tensor-parallel groups of this size there is room for. Each lies on one node."""
        return sum(size // tensor for size in self.per_node)

    def filled(self, tensor: int, ranks: int) -> list[int]:
        """Return the ranks on each node that is used, if whole groups fill the largest nodes first."""
        used = []
        for size in self.per_node:
            if taken := min(size - size % tensor, ranks):
                used.append(taken)
                ranks -= taken
        return used

    def resized(self, count: int) -> Devices:
        """Return this many such devices, on nodes like the largest one."""
        whole, rest = divmod(count, self.per_node[0])
        return replace(self, per_node=(self.per_node[0],) * whole + (rest,))


def _rounded_down(figure: int) -> int:
    dropped = max(figure.bit_length() - _KEPT_BITS, 0)
    return figure >> dropped << dropped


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
