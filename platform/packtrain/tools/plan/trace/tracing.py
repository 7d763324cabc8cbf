"""Choosing the ranks to trace, and setting what they show beside the estimate. Imports no torch."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from typing import Any

from packtrain.data.plan import DataPhase, DataPlan, Standing
from packtrain.errors import RunError
from packtrain.layout.gpus import Gpu
from packtrain.layout.memory import BYTES_PER_VALUE, stage_memories
from packtrain.layout.ranks import AXES, Layout
from packtrain.node.fork_server import Child, ForkServer
from packtrain.node.messages import Launch
from packtrain.objectives import load_objective
from packtrain.recipe.recipe import Recipe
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
) -> dict[str, Any]:
    """The fullest rank's iteration, on this GPU or else on a CPU. `server` saves starting a CPU fork server."""
    device = "cuda" if gpu else "cpu"
    recipe = recipe.model_copy(
        update={"data": type(recipe.data).model_validate(recipe.data.model_dump())}
    )  # no dataset
    phase = DataPhase(Standing(0, 0, 0, ()), recipe.batch.global_size, recipe.data.seq_len, iterations=1000)
    launch = Launch(recipe, config, DataPlan(recipe.seed, (phase,)), 1000, layout, {1: micro_size}, device, precision)
    launch = replace(launch, snapshots=False, objective=load_objective(recipe.objective))
    estimates = [
        each.total for each in stage_memories(recipe, config, layout, micro_size, device, BYTES_PER_VALUE[precision])
    ]
    # The first stage holds the most micro-batches, and the last the logits. The first rank of a group and the first
    # replica get the larger share of anything that does not divide evenly.
    stages = sorted({0, layout.pp - 1, estimates.index(max(estimates))})
    with contextlib.ExitStack() as stack:
        server = server or stack.enter_context(contextlib.closing(ForkServer("cpu")))
        children = {}
        for rank in (layout.rank(0, stage, 0) for stage in stages):
            children[rank] = stack.enter_context(contextlib.closing(Child(server.address, _ENTRY, (launch, rank, gpu))))
        traces = {rank: _answer(rank, child) for rank, child in children.items()}
    rank = max(traces, key=lambda rank: traces[rank]["peak_bytes"])
    fullest = traces[rank]
    return {
        "layout": str(layout),
        "micro_size": micro_size,
        "rank": rank,
        "estimated_bytes": max(estimates),
        "sent_bytes": {
            axis: sum(each["sent_bytes"] for each in fullest["collectives"] if each["axis"] == axis) for axis in AXES
        },
        "host_waits": sum(each["count"] for each in fullest["waits"]),
        **fullest,
    }


def _answer(rank: int, child: Child) -> dict[str, Any]:
    try:
        answer = child.link.recv()
    except EOFError:
        answer = f"its process {child.ending()}"
    if isinstance(answer, str):
        raise RunError(f"the trace of rank {rank} failed: {answer}")
    return answer
