"""A rank's master weights and Adam moments, inside DeepSpeed's flat buffers, as slices of whole tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from packtrain.checkpoint.state import KINDS
from packtrain.engine.deepspeed_engine import Engine
from packtrain_models.layers import sharding_of
from packtrain_models.sharding import Slice, even_split
from packtrain_models.weights import SLICE_LIMIT


class View(NamedTuple):
    slice: Slice
    tensors: tuple[Tensor, ...]  # one a kind, in the slice's shape


class _Span(NamedTuple):
    """A parameter's flat elements start..stop lie in `master` from `offset` on."""

    parameter: Tensor
    start: int
    stop: int
    master: Tensor
    offset: int


class RankState:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._optimizer = engine, engine.inner.optimizer
        if engine.zero in (1, 2) and not engine.mixed and not engine.offload:
            _share_masters(engine)
        self._masters, self._spans = _locate(engine)
        for master in self._masters:
            master.data.zero_()  # a partition's padding is never loaded
            moments = {kind: torch.zeros_like(master.data) for kind in KINDS[1:]}
            engine.adam.state[master] = {"step": torch.zeros((), device=master.device), **moments}

    def _views(self, span: _Span, start: int, stop: int) -> Iterator[View]:
        state = self._engine.adam.state[span.master]
        flats = [tensor.view(-1) for tensor in (span.master.data, *(state[kind] for kind in KINDS[1:]))]
        at = span.offset + start - span.start
        for part in sharding_of(span.parameter).run(start, stop, SLICE_LIMIT):
            yield View(part, tuple(flat[at : at + part.box.size].view(part.box.shape) for flat in flats))
            at += part.box.size

    def to_save(self) -> list[View]:
        """This rank's share. Over all ranks, each value of each whole tensor comes exactly once."""
        mesh = self._engine.mesh
        views: list[View] = []
        for span in self._spans:
            sharding = sharding_of(span.parameter)
            if (sharding.split or mesh.tensor_rank == 0) and not sharding.mirror:
                share = range(span.start, span.stop)
                if self._engine.zero == 0:  # every replica has it all, so they share the work
                    share = even_split(span.stop, mesh.layout.dp, mesh.replica)
                views += self._views(span, share.start, share.stop)
        return views

    def load(self, fill: Callable[[View], None], steps: int) -> None:
        """Fill what this rank holds, then make the working weights from it."""
        for span in self._spans:
            for view in self._views(span, span.start, span.stop):
                fill(view)
        for master in self._masters:
            self._engine.adam.state[master]["step"].fill_(steps)
        engine, optimizer = self._engine, self._optimizer
        if engine.zero == 0:
            for span in self._spans:
                span.parameter.data.copy_(span.master.data)
        elif engine.zero == 3:
            optimizer._partition_all_parameters()
            for working, master in zip(optimizer.fp16_partitioned_groups_flat, self._masters, strict=True):
                working.data.copy_(master.data)
        else:
            for flat, master in zip(optimizer.bit16_groups_flat, self._masters, strict=True):
                parts = flat.data.chunk(engine.mesh.layout.dp)
                parts[engine.mesh.replica].copy_(master.data)
                for replica, part in enumerate(parts):
                    dist.broadcast(part, group=engine.mesh.data, group_src=replica)


def _share_masters(engine: Engine) -> None:
    """In fp32 the working weights can be the master weights; DeepSpeed would keep a copy."""
    optimizer = engine.inner.optimizer
    groups = optimizer.single_partition_of_fp32_groups, optimizer.parallel_partitioned_bit16_groups
    for master, partitions in zip(*groups, strict=True):
        master.data = partitions[engine.mesh.replica].data
    optimizer._link_all_hp_params()  # its views of the copy would keep that alive


def _locate(engine: Engine) -> tuple[list[Tensor], list[_Span]]:
    optimizer, replica, spans = engine.inner.optimizer, engine.mesh.replica, []
    if engine.zero == 0:
        masters = [master for group in engine.adam.param_groups for master in group["params"]]
        working = [each for group in getattr(optimizer, "fp16_groups", [masters]) for each in group]
        spans = [_Span(each, 0, each.numel(), master, 0) for each, master in zip(working, masters, strict=True)]
    elif engine.zero == 3:  # each parameter is cut into equal parts, the last ones padded
        masters = optimizer.fp32_partitioned_groups_flat
        for group, master in zip(optimizer.fp16_groups, masters, strict=True):
            offset = 0
            for each in group:
                size = each.partition_numel()
                spans.append(_Span(each, replica * size, min((replica + 1) * size, each.ds_numel), master, offset))
                offset += size
    else:  # a group's parameters lie end to end, and that row is cut into equal parts
        masters = optimizer.single_partition_of_fp32_groups
        groups = zip(optimizer.round_robin_bit16_groups, optimizer.round_robin_bit16_offsets, masters, strict=True)
        for group, offsets, master in groups:
            low, high = replica * master.numel(), (replica + 1) * master.numel()
            for each, at in zip(group, offsets, strict=True):
                spans.append(_Span(each, max(low - at, 0), min(high - at, each.numel()), master, max(at - low, 0)))
    return masters, [span for span in spans if span.start < span.stop]
