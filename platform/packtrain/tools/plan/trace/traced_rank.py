"""One rank's iterations on fake tensors and fake process groups. Runs in a child of the fork server."""

from __future__ import annotations

import contextlib
import functools
import gc
import queue
import traceback
import warnings
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._subclasses import FakeTensorMode

from packtrain.layout.gpus import Gpu
from packtrain.layout.ranks import accumulation
from packtrain.node.launch import Generation, LayoutPlan, RankSpec
from packtrain.tools.plan.trace import fake_gpu, fake_groups, fake_kernels
from packtrain.tools.plan.trace.device_work import DeviceWork
from packtrain.tools.plan.trace.matching import CollectiveCall
from packtrain.tools.plan.trace.observer import Observer
from packtrain.trainer.communication.mesh import Mesh, build_mesh
from packtrain.trainer.exact.cross_check import cross_check, state_digest
from packtrain.trainer.saving.policy import SavingPolicy
from packtrain.trainer.saving.rank_state import views_to_save
from packtrain.trainer.saving.saver import Saver
from packtrain.trainer.scoring.scores import with_scores
from packtrain.trainer.step.feed import Work, local_share, replica_micro_batches
from packtrain.trainer.step.rank import Rank
from packtrain_models.batch import TokenBatch
from packtrain_models.batch_builder import build_batch
from packtrain_models.config import IGNORE
from packtrain_models.devices.fast_paths import NEWER_FLASH
from packtrain_models.devices.sizes import DEVICES
from packtrain_models.layers.dispatch import DispatchSizes, ExpertGroup
from packtrain_models.layers.kernels import Kernels
from packtrain_models.routing import Router

_ZERO3_WARM_UP = 3  # micro-batches until DeepSpeed has learnt the order of the layers, and prefetches


def trace(link: Connection, _: list[int], plan: LayoutPlan, rank: int, gpu: Gpu | None) -> None:
    """Trace one rank, and send its figures over the link, or a traceback."""
    try:
        link.send(_trace(plan, rank, gpu))
    except Exception:
        link.send(traceback.format_exc())


def _trace(plan: LayoutPlan, number: int, gpu: Gpu | None) -> dict[str, Any]:
    device = fake_gpu.DEVICE if gpu else torch.device("cpu")
    observer = Observer(device)
    warnings.filterwarnings("ignore", "Accessing the data pointer")  # DeepSpeed checks its alignment
    if gpu:
        fake_gpu.install(gpu, observer)
        fake_kernels.install(plan.run.config, observer)
    fused = Kernels(lambda kernel: functools.partial(observer.run_fused, kernel.function))
    mock.patch.object(Kernels, "compiled", return_value=fused).start()
    # It compares values between the ranks, and here there are neither.
    mock.patch("deepspeed.runtime.zero.partitioned_param_coordinator.assert_ints_same_as_other_ranks").start()
    _assume_a_routing()
    _pass_over_known_tiles(observer)
    fake_groups.join(number, plan.layout.world_size, observer)
    fast_paths = DEVICES[plan.run.device].fast_paths(plan.capability, plan.run.precision).difference(NEWER_FLASH)
    mesh = build_mesh(plan, number, device, fake_groups.new_group, fast_paths)
    global_size = plan.run.recipe.batch.global_size
    micro_size = plan.micro_size(1)
    sizes = [len(share) for share in replica_micro_batches(plan, mesh.replica, global_size, micro_size)]
    # Past a pipeline's depth, every further micro-batch adds the same traffic and no memory.
    left_out = max(accumulation(global_size, plan.layout.data, micro_size) - plan.layout.pipeline - 1, 0)
    packed = gpu is not None and (gpu.capability < 8 or plan.run.precision == "fp32")
    on_host = {
        size: local_share(_with_fields(_full_samples(plan, size, packed), plan, mesh), plan, mesh, 1, trains=True)
        for size in {micro_size, *sizes}
    }
    link: Any = SimpleNamespace(
        steps=0,
        activity="",
        finish=None,
        replicated=queue.SimpleQueue(),
        send=lambda _: None,
        until_closed=contextlib.ExitStack(),
        is_released=False,
        checkpoint_after=0,
    )
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    with mode, observer:
        rank = Rank(link, plan, RankSpec(number, ("", 0), Path()), mesh)
        # A snapshot of host memory copies values, of which there are none here.
        generation = Generation(snapshots=gpu is not None and not plan.run.recipe.memory.offload)
        saver = Saver(plan.run, generation, mesh, views_to_save(rank.engine), link)
        saving = SavingPolicy(link, plan.run, generation, saver)
        # Made-up sums must not repeat an iteration.
        mock.patch.object(rank.engine.gradients, "squared_norm", return_value=1.0).start()
        mesh.clock.start(rank.engine.model)

        def on_device(size: int) -> TokenBatch:
            return on_host[size].map(mode.from_tensor).map(torch.clone).to(device)

        def iterate(micro_batches: list[int]) -> tuple[Counter[Any], ...]:
            batches = [on_device(size) for size in micro_batches]
            observer.reset_counts()
            rank.iterate(Work(batches), saving.vote)
            return observer.counts

        if plan.run.recipe.parallel.zero == 3:
            iterate([micro_size] * _ZERO3_WARM_UP)
        counts = iterate(sizes[left_out:])
        # The second iteration meets the first one's gathers and its snapshot.
        observer.reset_counts()
        if generation.snapshots:
            saver.save(rank.progress, checkpoint=False)
        occasional_waits = {"snapshot": observer.waits}
        longer = iterate(sizes[left_out - 1 :] if left_out else sizes[:1])
        for place in longer[2].keys() - counts[2].keys():
            occasional_waits["snapshot"][place] += longer[2].pop(place)
        for count, one_more in zip(counts, longer, strict=True):
            for key in one_more:
                count[key] += left_out * (one_more[key] - count[key])
        gc.collect()  # so that a tensor which only a cycle kept alive is checked too
        if plan.run.recipe.train.exact:
            occasional_waits |= _check_exactness(rank, on_device(micro_size), observer)
    calls, sent, waits, work = counts
    functions = sorted({function for function, _ in work}, key=lambda each: -work[each, "traffic_bytes"])
    return {
        "peak_bytes": observer.peak_bytes,
        "pinned_host_bytes": observer.pinned_bytes,
        "misaligned_share": observer.misaligned_flops / (observer.flops or 1) if gpu else 0.0,
        "collectives": [
            {"axis": axis, "collective": name, "calls": calls[axis, name], "sent_bytes": sent[axis, name]}
            for axis, name in sorted(calls)
        ],
        **{field: sum(work[function, field] for function in functions) for field in DeviceWork._fields},
        "work": [
            {"function": function, **{field: work[function, field] for field in DeviceWork._fields}}
            for function in functions
        ],
        "waits": [{"place": place, "count": count} for place, count in waits.most_common()],
        "occasional_waits": [
            {"occasion": occasion, "place": place, "count": count}
            for occasion, places in occasional_waits.items()
            for place, count in places.most_common()
        ],
        "races": list(observer.streams.races),
        "program": observer.program,
    }


def _assume_a_routing() -> None:
    """Have the expert groups use assumed numbers of tokens for each expert.

    The ranks still exchange their counts and wait for them, but those have no values here.
    """
    agree = ExpertGroup.agree_on_sizes

    def assume(group: ExpertGroup, router: Router, chunks: Sequence[Tensor]) -> list[DispatchSizes]:
        agree(group, router, chunks)
        return group.assumed_sizes(router, chunks)

    mock.patch.object(ExpertGroup, "agree_on_sizes", assume).start()


def _pass_over_known_tiles(observer: Observer) -> None:
    """Shorten the trace by running each kind of block through all of its tiles only once for each micro-batch size.

    After that only the first and the last tile are run, since memory peaks in one of them. The others' counts and
    collectives are recorded again, because a peer whose micro-batch has another size may really run them.
    """
    known: dict[Hashable, tuple[list[Counter[Any]], list[CollectiveCall]]] = {}

    def in_turn(block: Any, purpose: str, tiles: Sequence[Any]) -> Iterator[Any]:
        for number, tile in enumerate(tiles):
            key = block.kind, purpose, number, sum(tile[0].batch.lengths)
            counts = observer.counts
            if key in known and 0 < number < len(tiles) - 1:
                added, calls = known[key]
                for count, more in zip(counts, added, strict=True):
                    count.update(more)
                observer.program += calls
                continue
            before = [each.copy() for each in counts]
            first_call = len(observer.program)
            yield tile
            known[key] = [now - then for now, then in zip(counts, before, strict=True)], observer.program[first_call:]

    mock.patch("packtrain_models.layers.tiles.in_turn", in_turn).start()


def _check_exactness(rank: Rank, batch: TokenBatch, observer: Observer) -> dict[str, Counter[str]]:
    """Trace the checks that an exact run makes every so often, and return the host's waits in each."""
    waits = {}
    if rank.mesh.layout.expert_data > 1:
        observer.reset_counts()
        cross_check(rank.engine, rank.stage, batch, 1.0, rank.spec.node, 0)
        waits["cross-check"] = observer.waits
    observer.reset_counts()
    state_digest(views_to_save(rank.engine), rank.mesh)
    return waits | {"digest": observer.waits}


def _full_samples(plan: LayoutPlan, rows: int, packed: bool) -> TokenBatch:
    """Build the batch that needs the most memory: one document a sample, with every token trained that can be.

    Without flash attention a `packed` one needs more, so there the last token is a document of its own. Pairs and a
    policy's rollouts nearly always share prefixes, so their samples are two documents that begin alike.
    """
    length = plan.run.recipe.data.seq_len
    objective = plan.run.objective
    positions = torch.arange(length)
    tokens = torch.zeros_like(positions)
    can_share = plan.run.config.prefix_limit is not None
    if objective.pairs or (objective.kind == "policy" and can_share):
        # Each document has this many parts, of which the first is common. What is left to compute fills the sample,
        # so that the peak also covers documents that share nothing.
        parts = 7 if objective.pairs else 2
        half = length * parts // (2 * parts - 1) if can_share else length // 2
        positions = positions[:half].repeat(2)
        tokens = (torch.arange(2 * half) >= half + half // parts + 1).long()
    is_last = positions == positions[-1]
    labels = tokens.masked_fill(is_last, IGNORE)
    positions = positions.masked_fill(is_last, 0) if packed and not tokens.any() else positions
    columns = tokens + torch.arange(rows)[:, None], labels.expand(rows, -1), positions.expand(rows, -1)
    return build_batch(
        *columns, multiple=plan.token_multiple, pairs=objective.pairs, trains_prompts=objective.trains_prompts
    )


def _with_fields(batch: TokenBatch, plan: LayoutPlan, mesh: Mesh) -> TokenBatch:
    objective = plan.run.objective
    if not mesh.is_last_stage:
        return batch
    batch = replace(batch, fields={name: torch.zeros(len(batch.trained)) for name in objective.fields})
    if objective.scorer is None or objective.pairs:
        return batch
    top_k = min(objective.scorer.top_k, plan.run.config.vocab_size)
    return with_scores(batch, torch.zeros(len(batch.trained), 2 * top_k + 1))
