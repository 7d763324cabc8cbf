"""What a job asks of the cluster, and how its ranks are seated on the nodes that it gets."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import ray

from packtrain.cluster import ray_internals
from packtrain.cluster.fleet import Fleet, Needs, Warm
from packtrain.cluster.keeper import Bundle
from packtrain.cluster.protocol import GroupStatus
from packtrain.data.cache import key_of
from packtrain.engine.devices import cpu_share
from packtrain.engine.host import interface_variables, stated_threads
from packtrain.engine.messages import WIDTHS, Launch, Seat
from packtrain.errors import InputError
from packtrain.recipe.layout import Layout
from packtrain.recipe.memory import needed_memory, rank_memory
from packtrain.runs.job import Job
from packtrain.storage import Place
from packtrain_models.hf_folder import INDEX, weight_files

_STATE_BYTES = 12  # a parameter's master weight and two moments
_SNAPSHOT_SHARE = 0.5  # of a node's free memory


def needs_of(job: Job, folder: Place, token: str, embedded: bool) -> Needs:
    parallel, device = job.recipe.parallel, job.recipe.train.device
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    limits = ray_internals.autoscaler_limits()
    if device == "auto":
        device = "cuda" if any(each.get("GPU") for each in (*nodes, limits)) else "cpu"
    unit = "GPU" if device == "cuda" else "CPU"
    largest = int(max(node.get(unit, 0) for node in nodes))
    if embedded and (ranks := parallel.tensor * parallel.pipeline * parallel.replicas[0]) > largest:
        raise InputError(
            f"the layout needs at least {ranks} GPUs but this machine has {largest} that torch can use; "
            "lower parallel.tensor, parallel.pipeline or parallel.data, set RAY_ADDRESS, or set train.device=cpu"
        )
    if 0 < largest < parallel.tensor and not limits:
        raise InputError(
            f"parallel.tensor is {parallel.tensor} but the largest node has {largest} {unit}s; "
            f"use {largest}, or add a larger node"
        )
    weights = None
    if job.weights:
        names = weight_files(job.weights) + [INDEX] * (job.weights / INDEX).exists()
        weights = _bundle(f"weights/{key_of(job.identity()['model.source'])}", job.weights, names)
    tokens = _bundle(job.data.root.name, job.data.root, job.data.plan.files())
    return Needs(folder.name, folder, token, device, {unit: parallel.tensor}, tokens, weights)


def _bundle(name: str, root: Path, files: list[str]) -> Bundle:
    return Bundle(name, root, {file: (root / file).stat().st_size for file in files})


def memory_warning(launch: Launch, available: int) -> str | None:
    """Only a warning, since it rests on an estimate."""
    width = WIDTHS[launch.precision]
    memory = rank_memory(launch.recipe, launch.config, launch.layout, launch.micro_size, launch.device, width)
    if (needed := needed_memory(memory.total, launch.device)) <= available:
        return None
    parts = ", ".join(f"{name} {size / 2**30:.1f}" for name, size in vars(memory).items())
    return (
        f"warning: {launch.layout} will probably run out of memory: a rank needs about {needed / 2**30:.1f} GiB "
        f"({parts}) and has {available / 2**30:.1f}; `packtrain plan` lists the layouts that fit"
    )


def snapshots_fit(job: Job, layout: Layout, nodes: Sequence[str], peers: dict[str, str], fleet: Fleet) -> bool:
    """Two slots for each rank, on its node and on that node's peer."""
    per_group = 2 * _STATE_BYTES * job.config.parameter_count / layout.groups
    groups = Counter(nodes) + Counter(peers[node] for node in nodes if node in peers)
    return all(count * per_group <= _SNAPSHOT_SHARE * fleet.members[node].free_memory for node, count in groups.items())


def seat_ranks(
    groups: Sequence[GroupStatus], size: int, fleet: Fleet, warm: dict[str, Warm], local: dict[str, dict[str, str]]
) -> tuple[Seat, ...]:
    """`size` ranks a group. `local` gives each node's own snapshots."""
    seats: list[Seat] = []
    for group in groups:
        node, neighbours = warm[group.node], [other for other in groups if other.node == group.node]
        granted = fleet.nodes[group.node]["Resources"].get("CPU", 1)
        threads, flops = cpu_share(node.facts, granted, len(neighbours) * size, stated_threads())
        # A rank sees all of the run's GPUs on its node, or NCCL could not use the links between them.
        visible = [gpu for other in neighbours for gpu in other.gpus]
        environment = {"CUDA_VISIBLE_DEVICES": ",".join(visible)} | interface_variables(group.interface)
        for place in range(size):
            device_index = visible.index(group.gpus[place]) if group.gpus else 0
            seats.append(
                Seat(
                    len(seats), groups[0].store, node.tokens_root, node.weights_folder, group.node, device_index,
                    threads, flops, environment, local.get(group.node, {}),
                )
            )  # fmt: skip
    return tuple(seats)
