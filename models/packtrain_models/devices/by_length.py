"""Attention for kernels that take documents of one length only."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

_MASK_ALIGNMENT = 16  # CUDA's memory-efficient kernel copies a mask whose rows are not aligned
_window_masks: dict[tuple[int, torch.dtype, torch.device], Tensor] = {}


def attend_by_length(qkv: Sequence[Tensor], lengths: Sequence[int], attend: Callable[..., Tensor]) -> Tensor:
    """Attend within each document, with one call of `attend` for each run of neighbouring documents of one length.

    `attend` is given q, k and v as [documents, heads, length, head_dim], and returns [tokens, heads, head_dim].
    """
    runs = [(length, len(list(same))) for length, same in itertools.groupby(lengths)]
    sizes = [length * count for length, count in runs]
    outputs = [
        attend(*(x.unflatten(0, (count, length)).transpose(1, 2) for x in parts))
        for (length, count), *parts in zip(runs, *(x.split(sizes) for x in qkv), strict=True)
    ]
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def window_mask(length: int, window: int | None, like: Tensor) -> Tensor | None:
    """Return the additive mask of a causal sliding window, or None if the window hides nothing.

    All documents and layers share one mask, since each call of attention keeps the one that it is given.
    """
    if window is None or window >= length:
        return None
    key = window, like.dtype, like.device
    if len(_window_masks.get(key, ())) < length:
        size = -(-length // _MASK_ALIGNMENT) * _MASK_ALIGNMENT
        _window_masks.pop(key, None)
        with torch.inference_mode(False):
            _window_masks[key] = like.new_ones(size, size).tril_().triu_(1 - window).log_()
    return _window_masks[key][:length, :length]
