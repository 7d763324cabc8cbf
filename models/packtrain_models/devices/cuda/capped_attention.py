"""Attention whose scores have a soft cap, as Gemma 2's do, by torch's FlexAttention. Its flash attention has no cap."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from packtrain_models.devices.segments import Scores, Segments

BLOCK = 128  # queries and keys in a block that the kernel skips, computes whole, or masks
# Shorter inputs are padded. They would be compiled as cases of their own, with the kernel that is meant for decoding.
_SHORTEST = 2 * BLOCK + 1


def keys_seen(queries: int, keys: int, segments: Segments | None, window: int | None, like: Tensor) -> Tensor:
    """Return [2, queries]: the first and the last key that each query sees. It sees all of those between."""
    rows = torch.arange(queries, dtype=torch.int32, device=like.device)
    if segments is None:
        return torch.stack((torch.zeros_like(rows), torch.full_like(rows, keys - 1)))
    segment = torch.searchsorted(segments.query_bounds[1:], rows, right=True)
    last = rows + (segments.key_bounds - segments.query_bounds)[1:][segment]
    first = segments.key_bounds[segment]
    return torch.stack((torch.maximum(first, last - window + 1) if window else first, last))


def block_lists(seen: Tensor, keys: int) -> tuple[Tensor, ...]:
    """For each block of queries, count and list the blocks of keys that need the mask, and then those that do not."""
    filled = torch.cat((seen, seen[:, -1:].expand(-1, -seen.shape[1] % BLOCK)), 1)
    (first_of_any, last_of_all), (first_of_all, last_of_any) = filled.view(2, -1, 1, BLOCK).aminmax(dim=-1)
    starts = torch.arange(0, keys, BLOCK, device=seen.device)
    is_whole = (starts >= first_of_all) & (starts + BLOCK - 1 <= last_of_all)
    is_masked = (starts + BLOCK > first_of_any) & (starts <= last_of_any) & ~is_whole
    lists = (
        (mask.sum(-1), mask.to(torch.uint8).argsort(dim=-1, descending=True, stable=True))
        for mask in (is_masked, is_whole, is_masked.T, is_whole.T)  # the backward pass also goes by blocks of keys
    )
    return tuple(numbers.int().contiguous()[None, None] for pair in lists for numbers in pair)


def flex(q: Tensor, k: Tensor, v: Tensor, seen: Tensor, lists: tuple[Tensor, ...], scale: float, cap: float) -> Any:
    """Return the output and the log-sum-exp. q, k and v are [tokens, heads, head_dim]."""
    first, last = (bound.clone() for bound in seen.unbind())  # the mask can only look up whole tensors

    def sees(_: Tensor, __: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key >= first[query]) & (key <= last[query])

    def capped(score: Tensor, *_: Tensor) -> Tensor:
        return torch.tanh(score / cap) * cap

    names = [
        f"{kind}{side}_{what}" for side in ("kv", "q") for kind in ("", "full_") for what in ("num_blocks", "indices")
    ]
    blocks: dict[str, Any] = dict(zip(names, lists, strict=True))
    mask = BlockMask(seq_lengths=(len(q), len(k)), **blocks, BLOCK_SIZE=(BLOCK, BLOCK), mask_mod=sees)
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
    out, auxiliary = flex_attention(q, k, v, capped, mask, scale, enable_gqa=True, return_aux=AuxRequest(lse=True))
    assert auxiliary.lse is not None
    return out[0].transpose(0, 1), auxiliary.lse[0].T


@functools.cache
def compiled_flex() -> Callable[..., Any]:
    return torch.compile(flex, fullgraph=True, dynamic=False)


def mark_the_lengths(q: Tensor, k: Tensor, v: Tensor, seen: Tensor, lists: Sequence[Tensor]) -> None:
    """Tell the compiler which dimensions vary, so that one compiled kernel serves every length."""
    for tensor, dims in [*((x, [0]) for x in (q, k, v)), (seen, [1]), *((x, range(2, x.ndim)) for x in lists)]:
        for dim in dims:
            torch._dynamo.maybe_mark_dynamic(tensor, dim)


def _attend(q: Tensor, k: Tensor, v: Tensor, segments: Segments | None, scores: Scores) -> tuple[Tensor, Tensor]:
    queries = len(q)
    seen = keys_seen(queries, len(k), segments, scores.window, q)
    seen = F.pad(seen, (0, max(_SHORTEST - queries, 0)))  # a query that is padding sees the first key
    q, k, v = (
        F.pad(x, (0, 0, 0, 0, 0, _SHORTEST - len(x))) if len(x) < _SHORTEST else x.contiguous() for x in (q, k, v)
    )
    lists = block_lists(seen, len(k))
    mark_the_lengths(q, k, v, seen, lists)
    out, lse = compiled_flex()(q, k, v, seen, lists, scores.scale, scores.cap)
    return out[:queries], lse[:queries]


class CappedAttention:
    """A `PartKernel` for scores with a soft cap.

    FlexAttention's backward pass cannot be called by itself, so `backward` repeats the forward pass.
    """

    @torch.no_grad()
    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, segments: Segments | None, scores: Scores
    ) -> tuple[Tensor, Tensor]:
        return _attend(q.detach(), k.detach(), v.detach(), segments, scores)

    @torch.no_grad()
    def backward(
        self,
        grad: Tensor,
        out: Tensor,
        lse: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        segments: Segments | None,
        scores: Scores,
    ) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = (x.detach().requires_grad_() for x in (q, k, v))
        with torch.enable_grad():
            part_out, part_lse = _attend(q, k, v, segments, scores)
        # The merged output is the sum of each part's output times its share of the softmax.
        share = (part_lse - lse).exp()
        grad_lse = share * torch.linalg.vecdot(grad, part_out - out)
        grad_out = torch.mul(grad, share[..., None], out=torch.empty_like(grad))
        grad_q, grad_k, grad_v = torch.autograd.grad((part_out, part_lse), (q, k, v), (grad_out, grad_lse))
        return grad_q, grad_k, grad_v
