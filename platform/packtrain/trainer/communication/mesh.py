"""A rank's place along each axis of the layout, and its process groups."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from packtrain.layout.ranks import AXES, Layout
from packtrain.node.launch import LayoutPlan, RankSpec
from packtrain.node.link import Link
from packtrain.trainer.communication.clock import Clock
from packtrain.trainer.communication.connecting import NO_TIMEOUT, Rendezvous, warm_up_group
from packtrain.trainer.kernel_trials import tried_fast_paths
from packtrain_models.devices.backend import backend_of, to_device
from packtrain_models.devices.cpu import shared_collectives
from packtrain_models.devices.fast_paths import FastPath, FastPaths
from packtrain_models.placement import DENSE_HOLDERS, EXPERT_HOLDERS, HolderAxes


@dataclass(frozen=True)
class Axis:
    """Holds the ranks that differ from this one along one axis only, and their process group."""

    ranks: tuple[int, ...]
    index: int  # this rank's position among them
    group: dist.ProcessGroup | None = None  # None if it is alone

    @property
    def size(self) -> int:
        return len(self.ranks)

    @property
    def sends_in_the_background(self) -> bool:
        """This is true if the group's collectives run while the rank computes. Those through shared memory do not."""
        return self.group is not None and dist.get_backend(self.group) != shared_collectives.BACKEND

    def sum_(self, x: Tensor) -> Tensor:
        """All-reduce `x` along the axis in place, and return it."""
        if self.group is not None:
            dist.all_reduce(x, group=self.group)
        return x


@dataclass(frozen=True)
class Mesh:
    """Holds a rank's device, its position on each axis of the layout, and its process groups."""

    layout: Layout
    rank: int
    device: torch.device
    axes: Mapping[str, Axis]  # by the layout's names. Nothing is summed along `data` alone; see `holders`.
    # `embedding` is a further axis, which joins the first and the last stage if they share a tied table.
    holders: Mapping[HolderAxes, Axis]  # by `Placement.holder_axes`, the ranks with the same values of a tensor
    zero_groups: Mapping[HolderAxes, dist.ProcessGroup]  # the same for ZeRO, where at stage 0 each rank is alone
    clock: Clock
    fast_paths: FastPaths  # those that this rank's device uses
    tokens_root: Path = Path()  # the token cache on its node, which has the images

    @property
    def tensor(self) -> Axis:
        """These ranks share each layer with this one."""
        return self.axes["tensor"]

    @property
    def pipeline(self) -> Axis:
        """These ranks have the same position as this one in each stage of its replica."""
        return self.axes["pipeline"]

    @property
    def dense_holders(self) -> Axis:
        """These ranks hold the same shard, other than experts: in every replica, and along the context axis."""
        return self.holders[DENSE_HOLDERS]

    @property
    def context(self) -> Axis:
        """These ranks share each sample's tokens with this one."""
        return self.axes["context"]

    @property
    def replica(self) -> int:
        return self.layout.place_of(self.rank)["data"].rank

    @property
    def reports_for_replica(self) -> bool:
        """This is true on exactly one rank of each replica, which is one of those that have the model's outputs."""
        return self.is_last_stage and self.tensor.index == 0 and self.context.index == 0

    @property
    def is_first_stage(self) -> bool:
        return self.pipeline.index == 0

    @property
    def is_last_stage(self) -> bool:
        return self.pipeline.index == self.pipeline.size - 1

    @property
    def on_gpu(self) -> bool:
        return self.device.type != "cpu"

    def helper_thread(self) -> ThreadPoolExecutor:
        """Return a background thread that uses this rank's GPU.

        By default it would use GPU 0, and take memory there.
        """
        return ThreadPoolExecutor(1, initializer=lambda: torch.cuda.set_device(self.device) if self.on_gpu else None)

    def to_device(self, values: Tensor) -> Tensor:
        return to_device(values, self.device)

    def send_to_device(self, numbers: Sequence[float]) -> Tensor:
        """Return the numbers as an fp64 vector on the device."""
        return self.to_device(torch.tensor(numbers, dtype=torch.float64))

    def sum_(self, x: Tensor) -> Tensor:
        """All-reduce `x` over all ranks, in place.

        The tensor axis comes last, so that the ranks that share a layer get the same bits.
        """
        with self.clock.waiting():
            for axis in (self.dense_holders, self.pipeline, self.tensor):
                axis.sum_(x)
        return x

    def barrier(self) -> None:
        """Wait until every rank has called this, and this rank's device has caught up."""
        self.clock.read(self.sum_(self.send_to_device([0])))


NewGroup = Callable[[str, list[list[int]]], dist.ProcessGroup | None]


def build_mesh(plan: LayoutPlan, rank: int, device: torch.device, new_group: NewGroup, fast_paths: FastPaths) -> Mesh:
    """Create a rank's mesh. `new_group` is given an axis's name and all its groups, and returns this rank's group."""
    layout = plan.layout

    def axis(name: str, groups: list[list[int]]) -> Axis:
        ranks = next((members for members in groups if rank in members), [rank])
        group = new_group(name, groups) if groups and len(groups[0]) > 1 else None
        return Axis(tuple(ranks), ranks.index(rank), group if len(ranks) > 1 else None)

    axes = {name: axis(name, layout.groups_along(name)) for name in AXES if name != "data"}
    holders = dict.fromkeys((DENSE_HOLDERS, EXPERT_HOLDERS), axis("data", layout.groups_along(*DENSE_HOLDERS)))
    if layout.expert > 1:
        holders[EXPERT_HOLDERS] = axis("expert_data", layout.groups_along(*EXPERT_HOLDERS))
    alone = functools.cache(lambda: new_group("single", [[member] for member in range(layout.world_size)]))
    zero_groups = {}
    for holder_axes, ranks in holders.items():
        group = (ranks.group if plan.run.recipe.parallel.zero else None) or alone()
        assert group is not None
        zero_groups[holder_axes] = group
    tied = layout.pipeline > 1 and plan.run.config.tie_word_embeddings
    ends = [[stages[0], stages[-1]] for stages in layout.groups_along("pipeline")] if tied else []
    axes["embedding"] = axis("embedding", ends)
    return Mesh(layout, rank, device, axes, holders, zero_groups, Clock(device), fast_paths)


def join(plan: LayoutPlan, spec: RankSpec, link: Link) -> Mesh:
    """Connect to the other ranks, and return this rank's mesh at the plan's layout."""
    return connect(plan, spec, link)(plan)


def connect(plan: LayoutPlan, spec: RankSpec, link: Link) -> Callable[[LayoutPlan], Mesh]:
    """Try this rank's fast paths, and join the other ranks. Return a function that makes the mesh of any layout."""
    size = plan.layout.world_size
    rank = spec.rank
    fast_paths = tried_fast_paths(plan, spec, link)
    device = torch.device(spec.device_of(plan.run))
    if plan.run.device == "cuda":
        torch.cuda.set_device(device)
    link.is_waiting = lambda: True
    rendezvous = Rendezvous(plan, spec, device, link.store_descriptor)
    if plan.run.recipe.train.exact:  # replicas with different kernels would give different bits
        fast_paths = frozenset(map(FastPath, rendezvous.held_by_all(path.value for path in fast_paths)))
    backend_of(device).use(fast_paths)
    backend = "nccl" if plan.run.device == "cuda" else "gloo"

    def join_world() -> None:
        dist.init_process_group(backend, store=rendezvous.store, rank=rank, world_size=size, timeout=NO_TIMEOUT)
        if plan.run.recipe.parallel.zero == 3:  # only there does DeepSpeed use it; each NCCL group takes GPU memory
            warm_up_group(None, device, "world")

    def make_group(model_plan: LayoutPlan, name: str, groups: list[list[int]]) -> dist.ProcessGroup | None:
        on_one_node = backend == "gloo" and all(
            1 < len(ranks) <= shared_collectives.MOST_RANKS and len({rendezvous.nodes[member] for member in ranks}) == 1
            for ranks in groups
        )
        kind = shared_collectives.BACKEND if on_one_node else None
        group = dist.new_subgroups_by_enumeration(groups, timeout=NO_TIMEOUT, backend=kind)[0]
        if group is not None and len(groups[0]) > 1:
            gathers_tensors = any(spec.is_gathered for spec in model_plan.run.config.parameters.values())
            sums_in_order = name == "tensor" and model_plan.run.recipe.train.exact  # which takes an all-to-all too
            warm_up_group(group, device, name, gathers_tensors or sums_in_order)
        return group

    def new_group(model_plan: LayoutPlan, name: str, groups: list[list[int]]) -> dist.ProcessGroup | None:
        ranks = next((members for members in groups if rank in members), [rank])
        return rendezvous.connect(name, ranks, functools.partial(make_group, model_plan, name, groups))

    rendezvous.connect("world", range(size), join_world)

    def mesh_of(model_plan: LayoutPlan) -> Mesh:
        mesh = build_mesh(model_plan, rank, device, functools.partial(new_group, model_plan), fast_paths)
        return replace(mesh, tokens_root=spec.tokens_root)

    return mesh_of
