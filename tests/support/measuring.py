"""Real ranks that measure themselves, by other means than `plan --trace` uses."""

import contextlib
import gc
import warnings
from collections import Counter

import torch
from torch.profiler import ProfilerActivity, profile

from packtrain.node.messages import Done
from packtrain.trainer.communication.mesh import join
from packtrain.trainer.saving.policy import Votes
from packtrain.trainer.step.feed import Feed
from packtrain.trainer.step.rank import Rank
from packtrain_models.devices.cpu.shared_collectives import SharedMemoryGroup


def _count_traffic(mesh):
    """At the process groups themselves: calls and bytes, by axis and collective."""
    calls, sent = Counter(), Counter()
    axes = {id(mesh.tensor.group): "tensor", id(mesh.pipeline.group): "pipeline", id(mesh.dense_holders.group): "data"}
    axes[id(mesh.axes["embedding"].group)] = "pipeline"

    def count(group, name, size):
        calls[axes[id(group)], name] += 1
        sent[axes[id(group)], name] += size

    def watch(methods, name, message, passes):
        original = getattr(SharedMemoryGroup, methods[0])

        def counted(group, *arguments):
            count(group, name, passes * message(*arguments).nbytes * (group.size() - 1) // group.size())
            return original(group, *arguments)

        for method in methods:
            setattr(SharedMemoryGroup, method, counted)

    watch(["allreduce"], "all-reduce", lambda tensors, _: tensors[0], 2)
    watch(["all_gather_single", "_allgather_base"], "all-gather", lambda whole, *_: whole, 1)
    watch(["reduce_scatter_single", "_reduce_scatter_base"], "reduce-scatter", lambda _, whole, *__: whole, 1)
    if isinstance(group := mesh.pipeline.group, SharedMemoryGroup):
        send = group.send
        group.send = lambda tensors, *rest: count(group, "send", tensors[0].nbytes) or send(tensors, *rest)
    return calls, sent


def _cpu_peak(profiler, since):
    """torch's CPU allocator tells a profiler of each block."""
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    start = next(event.start_ns() for event in events if event.name() == since)
    live = peak = 0
    for event in events:
        if event.name() == "[memory]":
            live += event.nbytes()
            peak = max(peak, live) if event.start_ns() >= start else 0
    return peak


def two_iterations(link, launch, spec):
    """Sends the second iteration's peak of allocated bytes, its collectives, and the host's waits for a GPU."""
    torch.set_num_threads(spec.threads)
    mesh = join(launch.plan, spec, link)
    calls, sent = _count_traffic(mesh)
    watching = (
        contextlib.nullcontext() if mesh.on_gpu else profile(activities=[ProfilerActivity.CPU], profile_memory=True)
    )
    with watching as profiler:
        rank, batches = Rank(link, launch.plan, spec, mesh), Feed(launch.plan, spec, mesh).training(0)
        rank.load(None)
        mesh.clock.start(rank.engine.model)
        rank.iterate(next(batches), Votes)
        gc.collect()  # when Python would free what the start left behind is a matter of chance
        calls.clear()
        sent.clear()
        work = next(batches)
        if mesh.on_gpu:
            torch.cuda.reset_peak_memory_stats()
            torch.cuda.set_sync_debug_mode("warn")
        with warnings.catch_warnings(record=True) as caught, torch.profiler.record_function("measured"):
            warnings.simplefilter("always")
            rank.iterate(work, Votes)
    link.send(
        {
            "rank": mesh.rank,
            "peak_bytes": torch.cuda.max_memory_allocated() if mesh.on_gpu else _cpu_peak(profiler, "measured"),
            "host_waits": [f"{each.filename}:{each.lineno}" for each in caught if "synchronizing" in str(each.message)],
            "collectives": [
                {"axis": axis, "collective": name, "calls": calls[axis, name], "sent_bytes": sent[axis, name]}
                for axis, name in sorted(calls)
            ],
        }
    )
    link.send(Done(2))
