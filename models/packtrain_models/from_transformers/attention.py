"""Packtrain's attention behind Transformers' `AttentionInterface`. An argument that it does not honour is an error."""

from __future__ import annotations

from typing import Any

import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface

from packtrain_models.from_transformers.architecture import AttentionCall
from packtrain_models.from_transformers.documents import Documents
from packtrain_models.layers.attending import attend as attend_in_documents

NAME = "packtrain"
_IGNORED_ARGUMENTS = ("position_ids", "cache_position", "return_dict", "layer_idx", "logits_to_keep")


class NotHonoured(Exception):
    """The model asks its attention for something that Packtrain's does not implement."""

    pass


def attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    is_causal: bool | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Attend within each packed document. `s_aux` has each head's sink.

    The inputs are [1, heads, tokens, head_dim], and the result is [1, tokens, heads, head_dim].
    """
    documents: Documents = module.packed_documents
    batch = documents.batch
    others |= {"attention_mask": attention_mask, "dropout": dropout or None, "is_causal=False": is_causal is False}
    for name, given in others.items():
        if name not in _IGNORED_ARGUMENTS and given is not None and given is not False:
            raise NotHonoured(f"its attention is given {name}")
    if not (
        len(query) == 1 and query.shape[2] == key.shape[2] == (len(batch.tokens) if batch.tile else sum(batch.lengths))
    ):
        raise NotHonoured("its attention does not have one query and one key for each token")
    q, k, v = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
    scale = q.shape[-1] ** -0.5 if scaling is None else scaling
    if not documents.mixes_tokens:
        return (
            v.repeat_interleave(q.shape[1] // v.shape[1], 1) * q.mean(-1, keepdim=True) + k.mean((1, 2), keepdim=True)
        )[None], None
    # The kernels want heads of one size, and latent attention has narrower values.
    size = max(q.shape[-1], v.shape[-1])
    q, k, v = (F.pad(x, (0, size - x.shape[-1])) if x.shape[-1] < size else x.contiguous() for x in (q, k, v))
    documents.attention_calls.add(AttentionCall(size, softcap, s_aux is not None))
    out = attend_in_documents(
        q, k, v, documents.current, documents.execution, scale=scale, window=sliding_window, cap=softcap, sinks=s_aux
    )
    return (out if value.shape[-1] == size else out[..., : value.shape[-1]])[None].contiguous(), None


AttentionInterface.register(NAME, attend)
