"""Finding and reserving the devices that a sampler runs on."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from packtrain.cluster import ray_internals
from packtrain.cluster.demand import ACCELERATOR_LABEL
from packtrain.cluster.helper_actors import helper_actor
from packtrain.cluster.sampler import BESIDE, SamplerActor
from packtrain.node.calls import WeightOffer

_RESERVING_SECONDS = 5.0  # the node is known to have had room
_GROUPS = {BESIDE: 4}


@dataclass(frozen=True)
class SamplerPlace:
    """A node, and either a reservation on it or the devices there that a sampler shares with the ranks."""

    node: str
    shared_gpus: tuple[str, ...] = ()
    reservation: PlacementGroup | None = field(default=None, compare=False)

    @property
    def is_shared(self) -> bool:
        return self.reservation is None

    def start(self, name: str, device: str, most_threads: int) -> Any:
        """Start a sampler's actor here."""
        if self.reservation is None:
            shared = helper_actor(SamplerActor, self.node, _GROUPS)
            return shared.remote(name, device, ",".join(self.shared_gpus), most_threads)
        resources = self.reservation.bundle_specs[0]
        own = ray.remote(concurrency_groups=_GROUPS)(SamplerActor).options(
            num_cpus=resources.get("CPU", 0),
            num_gpus=resources.get("GPU", 0),
            scheduling_strategy=PlacementGroupSchedulingStrategy(self.reservation),
            enable_task_events=False,
        )
        return own.remote(name, device, None, most_threads)

    def release(self) -> None:
        if self.reservation:
            remove_placement_group(self.reservation)


@dataclass(frozen=True)
class ClusterView:
    """The nodes that the run may use, with their numbers of devices."""

    total: dict[str, float]
    free: dict[str, float]

    @classmethod
    def now(cls, unit: str, accelerators: Sequence[str]) -> ClusterView:
        draining = ray_internals.draining_nodes()
        free = ray_internals.available_resources()
        nodes = [each for each in ray.nodes() if each["Alive"] and each["NodeID"] not in draining]
        total = {each["NodeID"]: each["Resources"].get(unit, 0) for each in nodes if _is_allowed(each, accelerators)}
        return cls(total, {node: free.get(node, {}).get(unit, 0) for node in total})

    def node_with_room(self, devices: int) -> str | None:
        """Return the fullest node that has this many free devices, so that whole nodes stay free for rank groups."""
        fitting = [node for node, free in self.free.items() if free >= devices]
        return min(fitting, key=lambda node: (self.free[node], node), default=None)


def _is_allowed(node: dict[str, Any], accelerators: Sequence[str]) -> bool:
    stated = any(f"accelerator_type:{kind}" in node["Resources"] for kind in accelerators)
    return not accelerators or stated or node["Labels"].get(ACCELERATOR_LABEL) in accelerators


def reserve(node: str, resources: dict[str, int]) -> SamplerPlace | None:
    """Reserve the devices on this node, or return None if somebody else has taken them."""
    reservation = placement_group([dict(resources)], bundle_label_selector=[{"ray.io/node-id": node}])
    if reservation.wait(_RESERVING_SECONDS):
        return SamplerPlace(node, reservation=reservation)
    remove_placement_group(reservation)
    return None


def places_beside(offers: Sequence[WeightOffer], tensor: int) -> list[SamplerPlace]:
    """Return the places that samplers can share with these ranks: each `tensor` GPUs of a node, or a node's CPUs."""
    by_node = defaultdict(list)
    for offer in offers:
        by_node[offer.node].append(offer.gpu)
    places = []
    for node, listed in by_node.items():
        gpus = [gpu for gpu in listed if gpu is not None]
        starts = range(0, len(gpus) - tensor + 1, tensor)
        places += [SamplerPlace(node, tuple(gpus[n : n + tensor])) for n in starts] if gpus else [SamplerPlace(node)]
    return places
