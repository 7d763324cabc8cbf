"""Cutting a whole micro-batch on the host into one rank's share of it, in tiles."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from packtrain_models.batch import PADDING, BatchShare, Tile, TokenBatch, WholeBatch
from packtrain_models.context.cutting import Cutting
from packtrain_models.context.routes import Routes


def share_of(
    batch: TokenBatch, cutting: Cutting, rank: int, multiple: int, keys_at_once: int, keeps_full_batch: bool
) -> TokenBatch:
    """Return the tokens that `cutting` gives this rank. Each tile is padded to a `multiple`, and none is empty.

    With `keeps_full_batch`, the share refers to `batch`, for an objective that reads all of it.
    """
    documents = batch.with_whole_documents()
    routes = Routes(cutting, rank, keys_at_once)
    count = len(documents.tokens)  # as an index, this stands for a token of padding
    number_among_trained = torch.full((count + 1,), -1)
    number_among_trained[documents.trained] = torch.arange(len(documents.trained))
    padded_tiles = []
    tiles = []
    tokens = trained = keys = slice(0, 0)
    for number, in_tile in enumerate(map(torch.from_numpy, routes.tokens)):
        padded_tiles.append(F.pad(in_tile, (0, -len(in_tile) % multiple if len(in_tile) else multiple), value=count))
        tokens = _following(tokens, len(padded_tiles[-1]))
        trained = _following(trained, int((number_among_trained[in_tile] >= 0).sum()))
        keys = _following(keys, len(in_tile))
        tiles.append(Tile(routes, number, tokens, trained, keys))
    indices = torch.cat(padded_tiles)

    def share(values: Tensor, padding: int = 0) -> Tensor:
        return F.pad(values, (0, 1), value=padding)[indices]

    trained_in_share = (number_among_trained[indices] >= 0).nonzero()[:, 0]
    trained_indices = number_among_trained[indices[trained_in_share]]
    whole = None
    if keeps_full_batch:
        size = len(batch.tokens)
        in_batch = torch.full((count,), size)
        in_batch[batch.pairs.from_documents if batch.pairs else slice(None)] = torch.arange(size)
        whole = WholeBatch(batch, share(in_batch, size), trained_indices)
    return TokenBatch(
        tokens=share(documents.tokens),
        positions=share(documents.positions),
        samples=share(documents.samples, PADDING),
        sample_count=documents.sample_count,
        bounds=documents.bounds,
        lengths=documents.lengths,
        trained=trained_in_share,
        targets=documents.targets[trained_indices],
        sources=documents.sources[trained_indices],
        sequence_bounds=documents.sequence_bounds,
        fields={name: values[trained_indices] for name, values in documents.fields.items()},
        share=BatchShare(tuple(tiles), share(documents.document_lengths()).int(), whole),
    )


def _following(previous: slice, size: int) -> slice:
    return slice(previous.stop, previous.stop + size)
