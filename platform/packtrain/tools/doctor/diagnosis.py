"""From what was measured on each node to what is wrong with it, and the fix. Pure."""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from packtrain.layout.devices import why_no_gpu
from packtrain.layout.gpus import find_gpu
from packtrain.node.optional_kernels import attention_advice

Facts = Mapping[str, Any]
SLOWER = 1.5  # than the median of the other nodes
_VECTOR_RANK = {"DEFAULT": 0, "NO AVX": 0, "AVX2": 1, "AVX512": 2}
_AVX2_FLOPS_A_CYCLE = 32
_LIMIT_FIXES = {
    "NCCL_P2P_DISABLE": "keeps NCCL off the links between GPUs",
    "NCCL_SHM_DISABLE": "keeps NCCL off shared memory",
    "NCCL_IB_DISABLE": "keeps NCCL off InfiniBand",
    "CUDA_LAUNCH_BLOCKING": "makes the host wait for every kernel",
}
_ALIKE = {
    "python": "install the same environment on every node",
    "packages": "install the same environment on every node",
    "kernel_packages": "install the same environment on every node",
    "cuda": "install the same torch build on every node",
    "blas": "install the same torch build on every node",
    "cpu_capability": "use nodes of one kind, since every rank waits for the slowest",
    "gpu": "use nodes of one kind, since every rank waits for the slowest",
    "gpu_links": "check its NVLink and PCIe with `nvidia-smi topo -m`, or replace it",
}
_RATES = {
    "matmul_flops": ("multiplies matrices at", 1e9, "GFLOP/s", "look for other work or throttling on it, or drain it"),
    "all_reduce_inside": ("all-reduces within itself at", 1e9, "GB/s", "check its links, and for other work on it"),
    "all_reduce_across": ("all-reduces with other nodes at", 1e9, "GB/s", "check its network card and its placement"),
}


@dataclass(frozen=True)
class Finding:
    node: str
    check: str
    problem: str
    fix: str


def diagnose(nodes: Mapping[str, Facts]) -> list[Finding]:
    """Return what is wrong with the nodes, given each node's facts by its name."""
    found = [Finding(name, *each) for name, facts in nodes.items() for each in _problems_of_node(facts)]
    working = {name: facts for name, facts in nodes.items() if "error" not in facts}
    for device in ("cpu", "cuda"):  # a head without GPUs is no odd one among nodes with them
        found += _outlier_findings({name: facts for name, facts in working.items() if facts["device"] == device})
    return found


def _problems_of_node(node: Facts) -> Iterator[tuple[str, str, str]]:
    if "error" in node:
        yield "start", f"it cannot run a rank: {node['error']}", "install Packtrain's dependencies there"
        return
    limits = node["limits"]
    has = node["cpu_has"]
    uses = node["cpu_capability"]
    if node["device"] == "cpu":
        if _VECTOR_RANK.get(uses, 2) < _VECTOR_RANK.get(has, 0):
            held = "ATEN_CPU_CAPABILITY" in limits
            fix = "unset ATEN_CPU_CAPABILITY" if held else "install one of torch's own builds"
            yield "vector instructions", f"torch uses {uses} vector instructions but the CPU has {has}", fix
        for name in sorted(limits.keys() - _LIMIT_FIXES.keys() - {"ATEN_CPU_CAPABILITY"}):
            yield "blas", f"{name}={limits[name]} can hold the BLAS to lower vector instructions", f"unset {name}"
        expected = (node["cpu_mhz"] or 0) * 1e6 * _AVX2_FLOPS_A_CYCLE * (_VECTOR_RANK.get(has, 0) > 0)
        if node["core_flops"] < 0.4 * expected:
            problem = (
                f"a core multiplies at {node['core_flops'] / 1e9:.0f} GFLOP/s with {node['blas']}, where AVX2 at its "
                f"clock allows {expected / 1e9:.0f}"
            )
            yield "blas", problem, "unset any limit on the BLAS, or install a torch built with MKL or OpenBLAS"
        if (threads := node["stated_threads"]) and threads < node["cores"]:
            problem = f"OMP_NUM_THREADS={threads} leaves some of {node['cores']} cores idle unless ranks fill them"
            yield "threads", problem, "unset OMP_NUM_THREADS, and the ranks divide the cores"
    if (node["stated_threads"] or 0) > node["cores"]:
        problem = f"OMP_NUM_THREADS={node['stated_threads']} is more than the {node['cores']} cores that it may use"
        yield "threads", problem, "unset OMP_NUM_THREADS; threads beyond the CPU quota are throttled"
    if node["device"] == "cpu" and (node.get("ray_cpus") or 0) > node["allowed_threads"]:
        problem = f"Ray counts {node['ray_cpus']:g} CPUs but its quota or affinity allows {node['allowed_threads']}"
        yield "threads", problem, f"start Ray with --num-cpus={node['allowed_threads']}, or raise the container's limit"
    if node["device"] == "cuda" or node.get("nvidia_cards"):
        yield from _gpus(node)
    for name, problem in node["failures"].items():
        yield name, f"the {name} check failed: {problem}", "fix this first; training does the same"
    for location, storage in node["storage"].items():
        if "error" in storage:
            yield "storage", f"{location} {storage['error']}", "mount it on every node, or use an s3:// URI"
        elif storage["free"] is not None and storage["free"] < 10 * 2**30:
            yield (
                "storage",
                f"{location} has {storage['free'] / 2**30:.1f} GiB free",
                "free space, or use a larger disk",
            )
        elif storage["write"] < 20e6:
            yield "storage", f"{location} takes {storage['write'] / 1e6:.0f} MB/s", "use a faster disk; saves will lag"


def _gpus(node: Facts) -> Iterator[tuple[str, str, str]]:
    if not node["gpus"]:
        problem, fix = why_no_gpu(node)
        yield "gpus", f"it has NVIDIA cards, and {problem}", fix
        return
    for name in sorted(node["limits"].keys() & _LIMIT_FIXES.keys()):
        yield "gpus", f"{name}={node['limits'][name]} {_LIMIT_FIXES[name]}", f"unset {name}"
    if node["shared_memory"] < 2**30:
        problem = f"/dev/shm holds {node['shared_memory'] >> 20} MiB, and NCCL needs more"
        yield "shared memory", problem, "run the container with --shm-size=8g, or mount a Memory emptyDir there"
    for key, others in (("transport_inside", "its own GPUs"), ("transport_across", "other nodes")):
        if "NET/Socket" in node.get(key, ""):
            fix = "give the container its RDMA devices and libraries (on AWS, the EFA plugin), if the node has them"
            yield "gpus", f"it reaches {others} over TCP ({node[key]})", fix
    if advice := attention_advice(node):
        yield "attention", *advice
    rated = find_gpu(node["gpus"][0]["name"])
    if rated and rated.link > 100 and len(node["gpus"]) > 1 and node.get("gpu_links") in ("PCIe", "none"):
        problem = f"its {rated.name}s are joined by {node['gpu_links']}, not NVLink"
        yield "gpus", problem, "check `nvidia-smi topo -m` and the fabric manager; until then keep parallel.tensor at 1"
    rates = node.get("gpu_flops") or []
    for index, rate in enumerate(rates):
        if rate * 1.2 < statistics.median(rates) or (rated and rate < 0.5 * rated.flops("bf16")):
            problem = f"GPU {index} multiplies at only {rate / 1e12:.0f} TFLOP/s"
            yield "gpus", problem, "look for other work, a power cap or heat with `nvidia-smi -q -d PERFORMANCE`"


def _outlier_findings(nodes: Mapping[str, Facts]) -> Iterator[Finding]:
    described: dict[str, dict[str, str]] = {}  # by what is described, then by node
    for name, node in nodes.items():
        facts = {key: node.get(key) for key in _ALIKE if key != "packages"}
        facts["gpu"] = ", ".join(sorted({gpu["name"] for gpu in node["gpus"]}))
        facts |= {f"packages.{package}": version for package, version in node["packages"].items()}
        for key, value in facts.items():
            described.setdefault(key, {})[name] = str(value)
    for key, values in described.items():
        ((usual, count),) = Counter(values.values()).most_common(1)
        for name in (name for name, value in values.items() if value != usual):
            label = key.removeprefix("packages.").replace("_", " ")
            problem = f"its {label} is {values[name]}, and {usual} on {count} of the {len(values)} nodes"
            yield Finding(name, "odd node", problem, _ALIKE[key.partition(".")[0]])
    for key, (verb, scale, unit, fix) in _RATES.items():
        rates = {name: node[key] for name, node in nodes.items() if node.get(key)}
        for name, rate in rates.items() if len(rates) > 1 else ():
            typical = statistics.median(other for each, other in rates.items() if each != name)
            if rate * (SLOWER if key == "matmul_flops" else 2 * SLOWER) < typical:
                problem = f"it {verb} {rate / scale:.3g} {unit}, and the others at {typical / scale:.3g}"
                yield Finding(name, "odd node", problem, fix)
