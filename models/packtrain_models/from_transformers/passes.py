"""What a block's forward pass is wrapped in, for recomputation and for ZeRO-3."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from packtrain_models.layers.offload import Offloader


def recomputed(forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Call `forward` under activation checkpointing."""
    if not torch.is_grad_enabled():
        return forward(*arguments, **options)
    return checkpoint(
        lambda *inputs: forward(*inputs, **options), *arguments, use_reentrant=False, preserve_rng_state=False
    )


def offloading(
    offloader: Offloader, block: nn.Module, forward: Callable[..., Any], x: Tensor, *others: Any, **options: Any
) -> Any:
    """Call a block's recomputed `forward`, with its input `x` kept in host memory until the backward pass."""
    with offloader.keeping(x, block):
        return forward(x, *others, **options)


def keeping_no_weights(forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Call `forward` so that autograd saves a view of a weight as a reference to that weight.

    A saved view would hold on to the whole weight after ZeRO-3 has let go of it.
    """

    def pack(x: Tensor) -> Any:
        weight = x._base
        if not isinstance(weight, nn.Parameter):
            return x if isinstance(x, nn.Parameter) else x.detach()
        return weight, x.shape, x.stride(), x.storage_offset() - weight.storage_offset()

    def unpack(packed: Any) -> Tensor:
        if isinstance(packed, Tensor):
            return packed
        weight, shape, stride, offset = packed
        return weight.detach().as_strided(shape, stride, weight.storage_offset() + offset)

    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        return forward(*arguments, **options)


class _UseAll(torch.autograd.Function):
    """Forward: copy the input. Backward: tell each parameter that the block is done with it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *parameters: Tensor) -> Tensor:
        return x.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, *[None] * (len(ctx.needs_input_grad) - 1)


def using_all(
    parameters: Sequence[Tensor], forward: Callable[..., Any], x: Tensor, *others: Any, **options: Any
) -> Any:
    """Call `forward` so that all of these parameters take part in the backward pass, used or not.

    An expert that gets no token on one replica must still be reduced at the same point as on the others.
    """
    return forward(_UseAll.apply(x, *parameters), *others, **options)
