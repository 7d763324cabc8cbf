"""From a whole micro-batch on the host to one rank's share of it, in tiles."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from packtrain_models.batch import PADDING, Share, Tile, TokenBatch, Whole
from packtrain_models.context.cutting import Cutting
from packtrain_models.context.routes import Routes


def share_of(
    batch: TokenBatch, cutting: Cutting, rank: int, multiple: int, keys_at_once: int, keeps_the_whole: bool
) -> TokenBatch:
    """Each tile is padded to a `multiple`, and none is empty. `keeps_the_whole` is for an objective that reads it."""
    flat = batch.without_sharing()
    routes = Routes(cutting, rank, keys_at_once)
    count = len(flat.tokens)
    number_among_trained = torch.full((count + 1,), -1).index_copy_(0, flat.trained, torch.arange(len(flat.trained)))
    padded = []
    tiles = []
    tokens = trained = keys = slice(0, 0)
    for number, own in enumerate(map(torch.from_numpy, routes.tokens)):
        padded.append(F.pad(own, (0, -len(own) % multiple if len(own) else multiple), value=count))
        tokens = _next(tokens, len(padded[-1]))
        trained = _next(trained, int((number_among_trained[own] >= 0).sum()))
        keys = _next(keys, len(own))
        tiles.append(Tile(routes, number, tokens, trained, keys))
    places = torch.cat(padded)

    def taken(values: Tensor, padding: int = 0) -> Tensor:
        return F.pad(values, (0, 1), value=padding)[places]

    own_trained = (number_among_trained[places] >= 0).nonzero()[:, 0]
    trained_places = number_among_trained[places[own_trained]]
    whole = None
    if keeps_the_whole:
        size = len(batch.tokens)
        own_places = batch.pairs.own if batch.pairs else torch.arange(size)
        in_the_whole = torch.full((count,), size).index_copy_(0, own_places, torch.arange(size))
        whole = Whole(batch, taken(in_the_whole, size), trained_places)
    return TokenBatch(
        tokens=taken(flat.tokens),
        positions=taken(flat.positions),
        trained=own_trained,
        targets=flat.targets[trained_places],
        sources=flat.sources[trained_places],
        fields={name: values[trained_places] for name, values in flat.fields.items()},
        bounds=flat.bounds,
        lengths=flat.lengths,
        samples=taken(flat.samples, PADDING),
        sample_count=flat.sample_count,
        of_documents=taken(flat.document_lengths()).int(),
        share=Share(tuple(tiles), whole),
    )


def _next(previous: slice, size: int) -> slice:
    return slice(previous.stop, previous.stop + size)
