"""Choosing the ranks to trace, and setting what they show beside the estimate. Imports no torch."""

from __future__ import annotations

import contextlib
import itertools
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from packtrain.data.order.plan import DataPhase, DataPlan, Standing
from packtrain.errors import RunError
from packtrain.layout.gpus import Gpu
from packtrain.layout.memory import BYTES_PER_VALUE, rank_memory
from packtrain.layout.ranks import AXES, Layout
from packtrain.layout.stages import distinct_tensor_ranks
from packtrain.node.fork_server import Child, ForkServer
from packtrain.node.host import allowed_threads
from packtrain.node.launch import LayoutPlan, RunSpec
from packtrain.plugins.objectives import load_objective
from packtrain.plugins.own_optimizer import load_optimizer
from packtrain.recipe.recipe import Recipe
from packtrain.tools.plan.trace.matching import first_mismatch
from packtrain_models.config import ModelConfig

_ENTRY = "packtrain.tools.plan.trace.traced_rank:trace"


def trace(
    recipe: Recipe,
    config: ModelConfig,
    layout: Layout,
    micro_size: int,
    precision: str,
    gpu: Gpu | None,
    server: ForkServer | None = None,
    deferred: int = 0,
    every_rank: bool = False,
) -> dict[str, Any]:
    """Trace the fullest rank's iteration, on this GPU or else on a CPU, with the problems of any traced rank.

    `server` saves starting a CPU fork server. Without `every_rank`, one rank stands for all that do the same work.
    """
    device = "cuda" if gpu else "cpu"
    without_datasets = type(recipe.data).model_validate(recipe.data.model_dump())
    recipe = recipe.model_copy(update={"data": without_datasets})
    phase = DataPhase(Standing(0, 0, 0, ()), recipe.batch.global_size, recipe.data.seq_len, iterations=1000)
    plugins: dict[str, Any] = {"objective": load_objective(recipe.objective), "optimizer": load_optimizer(recipe.optim)}
    run = RunSpec(recipe, config, DataPlan(recipe.seed, (phase,)), 1000, device, precision, **plugins)
    plan = LayoutPlan(run, layout, {1: micro_size}, {1: deferred}, gpu.capability if gpu else None)
    ranks = range(layout.world_size) if every_rank else _representative_ranks(config, layout, recipe.batch.global_size)
    with contextlib.ExitStack() as stack:
        address = (server or stack.enter_context(contextlib.closing(ForkServer("cpu")))).address
        threads = stack.enter_context(ThreadPoolExecutor(allowed_threads()))
        traces = dict(zip(ranks, threads.map(lambda rank: _trace_rank(address, plan, rank, gpu), ranks), strict=True))
    mismatch = first_mismatch({rank: each.pop("program") for rank, each in traces.items()})
    races = {race: f"on rank {rank}, {race}" for rank in reversed(ranks) for race in traces[rank].pop("races")}
    rank = max(traces, key=lambda rank: traces[rank]["peak_bytes"])
    fullest = traces[rank]
    estimate = rank_memory(
        recipe, config, layout, micro_size, device, BYTES_PER_VALUE[precision], deferred, capability=plan.capability
    )
    return {
        "layout": str(layout),
        "micro_size": micro_size,
        "rank": rank,
        "traced_ranks": list(ranks),
        "estimated_bytes": estimate.total,
        "sent_bytes": {
            axis: sum(each["sent_bytes"] for each in fullest["collectives"] if each["axis"] == axis)
            for axis in AXES
            if axis not in ("expert", "context") or layout[axis] > 1
        },
        "host_waits": sum(each["count"] for each in fullest["waits"]),
        "problems": [*filter(None, [mismatch]), *races.values()],
        **fullest,
    }


def _representative_ranks(config: ModelConfig, layout: Layout, global_size: int) -> list[int]:
    """Choose the ranks to trace.

    They cover every stage, each share of the attention heads, and both shares of a batch that does not divide evenly.
    """
    replicas = (0, layout.data - 1) if global_size % layout.data else (0,)
    places = itertools.product(replicas, range(layout.pipeline), distinct_tensor_ranks(config, layout.tensor))
    context = min(layout.context - 1, 1)  # of a sample that is one document, this rank gets the most keys
    return [
        layout.rank(data=replica, pipeline=stage, tensor=index, context=context) for replica, stage, index in places
    ]


def _trace_rank(address: str, plan: LayoutPlan, rank: int, gpu: Gpu | None) -> dict[str, Any]:
    with contextlib.closing(Child(address, _ENTRY, (plan, rank, gpu))) as child:
        try:
            answer = child.link.recv()
        except EOFError:
            answer = f"its process {child.ending()}"
    if isinstance(answer, str):
        raise RunError(f"the trace of rank {rank} failed: {answer}")
    return answer
