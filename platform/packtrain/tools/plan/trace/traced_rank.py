"""One rank's iterations on fake tensors and a fake process group. Runs in a child of the fork server."""

from __future__ import annotations

import importlib
import os
import queue
import traceback
import warnings
from collections import Counter
from multiprocessing.connection import Connection
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch._subclasses import FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore

from packtrain.layout.gpus import Gpu
from packtrain.node.messages import Launch, RankSpec
from packtrain.tools.plan.trace import fake_gpu
from packtrain.tools.plan.trace.observer import Observer
from packtrain.trainer.feed import Work, replica_micro_batches
from packtrain.trainer.mesh import Mesh, build_mesh
from packtrain.trainer.rank import Rank
from packtrain_models import kernels
from packtrain_models.batch import Side, TokenBatch
from packtrain_models.config import IGNORE

_ZERO3_WARM_UP = 3  # micro-batches until DeepSpeed has learnt the order of the layers, and prefetches


def trace(link: Connection, _: list[int], launch: Launch, rank: int, gpu: Gpu | None) -> None:
    """Sends the figures of an iteration, or a traceback."""
    try:
        link.send(_trace(launch, rank, gpu))
    except Exception:
        link.send(traceback.format_exc())


def _trace(launch: Launch, number: int, gpu: Gpu | None) -> dict[str, Any]:
    device, axes = fake_gpu.DEVICE if gpu else torch.device("cpu"), dict[str, str]()
    observer = Observer(device, axes)
    warnings.filterwarnings("ignore", "Accessing the data pointer")  # DeepSpeed checks its alignment
    if gpu:
        fake_gpu.install(gpu, observer)
    vars(kernels)["FusedKernel"] = lambda function, *_: fake_gpu.fuse(function, observer)
    # It compares values between the ranks, and here there are neither.
    coordinator = importlib.import_module("deepspeed.runtime.zero.partitioned_param_coordinator")
    vars(coordinator)["assert_ints_same_as_other_ranks"] = lambda _: None
    mesh = _fake_mesh(launch, number, device, axes)
    shares = replica_micro_batches(launch, mesh.data.index, launch.recipe.batch.global_size, launch.micro_size(1))
    sizes = list(map(len, shares))
    on_host = {size: _full_samples(launch, size) for size in set(sizes)}
    link: Any = SimpleNamespace(steps=0, finish=None, replicated=queue.SimpleQueue(), send=lambda _: None)
    with (mode := FakeTensorMode(allow_non_fake_inputs=True)), observer:
        rank = Rank(link, launch, RankSpec(number, ("", 0), Path(), None), mesh)
        vars(rank.engine.gradients)["squared_norm"] = lambda _: 1.0  # made-up sums must not repeat an iteration
        mesh.clock.start(rank.engine.model)

        def iterate(micro_batches: list[int]) -> tuple[Counter[Any], ...]:
            batches = [on_host[size].map(mode.from_tensor).map(torch.clone).to(device) for size in micro_batches]
            observer.reset()
            rank.iterate(Work(batches))
            return observer.calls, observer.sent, observer.waits

        if launch.recipe.parallel.zero == 3:
            iterate(sizes[:1] * _ZERO3_WARM_UP)
        # Past a pipeline's depth, every further micro-batch adds the same traffic and no memory.
        traced = min(len(sizes), launch.layout.pp + 1)
        counts = iterate(sizes[: traced - 1] + sizes[-1:])
        if traced < len(sizes):
            longer = iterate(sizes[:traced] + sizes[-1:])
            for count, one_more in zip(counts, longer, strict=True):
                for key in one_more:
                    count[key] += (len(sizes) - traced) * (one_more[key] - count[key])
    calls, sent, waits = counts
    return {
        "peak_bytes": observer.peak_bytes,
        "collectives": [
            {"axis": axis, "collective": name, "calls": calls[axis, name], "sent_bytes": sent[axis, name]}
            for axis, name in sorted(calls)
        ],
        "waits": [{"place": place, "count": count} for place, count in waits.most_common()],
    }


def _fake_mesh(launch: Launch, rank: int, device: torch.device, axes: dict[str, str]) -> Mesh:
    """Fills `axes` with the axis of each group, by the group's name."""
    os.environ.update(RANK=str(rank), LOCAL_RANK="0")  # DeepSpeed reads these
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=launch.layout.world_size)

    def new_group(axis: str, groups: list[list[int]]) -> dist.ProcessGroup | None:
        group = dist.new_group(next((each for each in groups if rank in each), [rank]))
        axes[group.group_name] = "pipeline" if axis == "embedding" else axis
        return group

    return build_mesh(launch, rank, device, new_group)


def _full_samples(launch: Launch, rows: int) -> TokenBatch:
    """One document a sample, with every token trained that has a next one: the batch that needs the most memory."""
    positions = torch.arange(launch.recipe.data.seq_len).expand(rows, -1)
    tokens = torch.zeros_like(positions)
    labels = tokens.masked_fill(positions == launch.recipe.data.seq_len - 1, IGNORE)
    if launch.objective.pairs:  # one a sample, whose two answers share nothing
        half = launch.recipe.data.seq_len // 2
        sides = [Side(tokens[0, -half:] + number, labels[0, -half:], -1) for number in (0, 1)]
        return TokenBatch.from_pairs(sides * rows, launch.token_multiple)
    return TokenBatch.from_rows(tokens, labels, positions, launch.token_multiple)
