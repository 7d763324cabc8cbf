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


def start_all_gather(whole: Tensor, part: Tensor, group: dist.ProcessGroup | None) -> Wait:
    """`part` may be this rank's own rows of `whole`."""
    return _renamed("all_gather_single", "all_gather_into_tensor")(whole, part, group=group, async_op=True).wait


def start_reduce_scatter(part: Tensor, whole: Tensor, group: dist.ProcessGroup | None) -> Wait:
    """`part` may be this rank's own rows of `whole`."""
    if dist.get_backend(group) != "gloo":
        return _renamed("reduce_scatter_single", "reduce_scatter_tensor")(part, whole, group=group, async_op=True).wait
    # gloo's own reduce-scatter is an all-reduce, which sends twice the bytes.
    received = whole.new_empty(dist.get_world_size(group), *part.shape)
    work = dist.all_to_all_single(received, whole.view_as(received), group=group, async_op=True)

    def wait() -> None:
        work.wait()
        torch.sum(received, 0, out=part)

    return wait


def start_all_to_all(
    received: Tensor, sent: Tensor, incoming: list[int], outgoing: list[int], group: dist.ProcessGroup | None
) -> Wait:
    """The two lists have the number of rows from and to each rank."""
    return dist.all_to_all_single(received, sent, incoming, outgoing, group=group, async_op=True).wait
