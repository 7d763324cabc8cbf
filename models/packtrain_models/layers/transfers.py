"""Collectives that run while the caller computes. Each function starts one and returns the call that waits for it.

On CUDA, waiting only orders the stream behind the collective; the host goes on.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

Wait = Callable[[], object]


def _renamed(name: str, before_torch_2_13: str) -> Callable[..., dist.Work]:
    return getattr(dist, name, None) or getattr(dist, before_torch_2_13)


def start_all_reduce(x: Tensor, group: dist.ProcessGroup | None) -> Wait:
    return dist.all_reduce(x, group=group, async_op=True).wait


def start_all_gather(gathered: Tensor, local_shard: Tensor, group: dist.ProcessGroup | None) -> Wait:
    """Gather every rank's `local_shard` into `gathered`. `local_shard` may be this rank's own rows of `gathered`."""
    return _renamed("all_gather_single", "all_gather_into_tensor")(
        gathered, local_shard, group=group, async_op=True
    ).wait


def start_reduce_scatter(local_shard: Tensor, terms: Tensor, group: dist.ProcessGroup | None) -> Wait:
    """Sum `terms` over the group, and put this rank's rows of the sum in `local_shard`.

    `local_shard` may be this rank's own rows of `terms`.
    """
    if dist.get_backend(group) != "gloo":
        return _renamed("reduce_scatter_single", "reduce_scatter_tensor")(
            local_shard, terms, group=group, async_op=True
        ).wait
    # gloo's own reduce-scatter is an all-reduce, which sends twice the bytes.
    received = terms.new_empty(dist.get_world_size(group), *local_shard.shape)
    work = dist.all_to_all_single(received, terms.view_as(received), group=group, async_op=True)

    def wait() -> None:
        work.wait()
        torch.sum(received, 0, out=local_shard)

    return wait


def start_all_to_all(
    received: Tensor, sent: Tensor, incoming: list[int], outgoing: list[int], group: dist.ProcessGroup | None
) -> Wait:
    """Exchange rows with every rank. `incoming` and `outgoing` have the number of rows from and to each."""
    return dist.all_to_all_single(received, sent, incoming, outgoing, group=group, async_op=True).wait
