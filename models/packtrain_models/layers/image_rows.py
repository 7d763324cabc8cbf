"""Putting the features of images in the place of their tokens' embeddings."""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor

from packtrain_models.batch import TokenBatch
from packtrain_models.layers.collectives import TensorGroup, local_tokens
from packtrain_models.layers.weights import joined


def with_image_rows(x: Tensor, features: Tensor, batch: TokenBatch, group: TensorGroup) -> Tensor:
    """Return the embeddings `x` with the rows of `features` that the batch's images name.

    A batch without an image takes the same steps, so that every replica has the same backward pass.
    """
    assert batch.images is not None
    by_tile = [batch.images.rows[tile.tokens] for tile in batch.share.tiles] if batch.share else [batch.images.rows]
    padded = F.pad(features, (0, 0, 1, 0))
    chosen = joined([local_tokens(padded.index_select(0, rows + 1), group) for rows in by_tile])
    return chosen.where(joined([group.local_tokens(rows[:, None]) for rows in by_tile]) >= 0, x)
