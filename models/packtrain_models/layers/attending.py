"""The call of an attention kernel, for the native layers and for Transformers' alike."""

from __future__ import annotations

from torch import Tensor

from packtrain_models.devices.backend import backend_of
from packtrain_models.devices.segments import Scores, attend_by_part_kernel
from packtrain_models.layers.ancestors import part_kernel
from packtrain_models.layers.context_attention import attend_in_context
from packtrain_models.layers.execution import Execution
from packtrain_models.layers.look_ahead import LookingAhead
from packtrain_models.layers.passes import TilePass


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    current: TilePass,
    execution: Execution,
    *,
    scale: float | None,
    window: int | None,
    cap: float | None = None,
    sinks: Tensor | None = None,
    leaf: int = 0,
) -> Tensor:
    """Attend causally within each document. Each tensor is [tokens, heads, head_dim]; k and v may have fewer heads.

    The default `scale` is one over the root of `head_dim`. `sinks` has a further score for each head, with no value.
    `leaf` says which of the rank's leaves these heads belong to.
    """
    scores = Scores(scale or q.shape[-1] ** -0.5, window, cap)
    if execution.attention:
        return execution.attention(q, k, v, scores, sinks is not None)
    if tile := current.batch.tile:
        key_store = None if current.key_stores is None else current.key_stores[leaf]
        return attend_in_context(q, k, v, tile, key_store, scores, execution, sinks)
    documents = current.batch.segments
    if (images := current.batch.images) and images.look_ahead and current.vision and current.vision.looks_ahead(window):
        ahead = LookingAhead(part_kernel(q, scores, execution.fast_paths), images.look_ahead)
        return attend_by_part_kernel(q, k, v, documents, scores, ahead, sinks)
    if cap or sinks is not None or current.batch.prefixes:
        kernel = part_kernel(q, scores, execution.fast_paths)
        return attend_by_part_kernel(q, k, v, documents, scores, kernel, sinks)
    return backend_of(q).attend(q, k, v, documents, window, scale, execution.fast_paths)
