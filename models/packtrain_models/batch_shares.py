"""Cutting a whole micro-batch on the host into one rank's share of it, in tiles."""

from __future__ import annotations

import itertools
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from packtrain_models.batch import PADDING, BatchShare, Tile, TokenBatch, WholeBatch
from packtrain_models.context.cutting import Cutting
from packtrain_models.context.forest_routes import ForestRoutes
from packtrain_models.context.routes import Routes


def share_of(
    batch: TokenBatch, cutting: Cutting, rank: int, multiple: int, keys_at_once: int, keeps_full_batch: bool
) -> TokenBatch:
    """Return the tokens that `cutting` gives this rank. Each tile is padded to a `multiple`, and none is empty.

    With `keeps_full_batch`, the share refers to `batch`, for an objective that reads all of it.
    """
    prefixes = batch.prefixes
    if prefixes:
        routes: Routes = ForestRoutes(cutting, rank, keys_at_once, prefixes.paths.numpy())
    else:
        routes = Routes(cutting, rank, keys_at_once)
    count = len(batch.tokens)  # as an index, this stands for a token of padding
    padded_tiles = [
        F.pad(in_tile, (0, -len(in_tile) % multiple if len(in_tile) else multiple), value=count)
        for in_tile in map(torch.from_numpy, routes.tokens)
    ]
    indices = torch.cat(padded_tiles)
    places = torch.full((count + 1,), -1)  # of each of the batch's tokens in the share
    places[indices] = torch.arange(len(indices))

    def share(values: Tensor, padding: int = 0) -> Tensor:
        return F.pad(values, (0, 1), value=padding)[indices]

    trained, trained_indices = _held(places[batch.trained])
    used = indices[:0]
    if prefixes:
        used, use_indices = _held(places[prefixes.uses[0]])
        prefixes = prefixes._replace(paths=indices[:0], uses=torch.stack((used, prefixes.uses[1, use_indices])))
    tile_bounds = torch.tensor([0, *map(len, padded_tiles)]).cumsum(0)
    key_bounds = torch.tensor([0, *map(len, routes.tokens)]).cumsum(0)
    bounds = tile_bounds, torch.searchsorted(trained, tile_bounds), key_bounds, torch.searchsorted(used, tile_bounds)
    by_tile = zip(*(itertools.starmap(slice, itertools.pairwise(each.tolist())) for each in bounds), strict=True)
    tiles = tuple(Tile(routes, number, *slices) for number, slices in enumerate(by_tile))
    whole = WholeBatch(batch, indices, trained_indices) if keeps_full_batch else None
    if images := batch.images:
        positions = None if images.positions is None else F.pad(images.positions, (0, 0, 0, 1))[indices]
        images = images._replace(rows=share(images.rows, -1), positions=positions)
    return replace(
        batch,
        images=images,
        tokens=share(batch.tokens),
        positions=share(batch.positions),
        samples=share(batch.samples, PADDING),
        trained=trained,
        targets=batch.targets[trained_indices],
        sources=batch.sources[trained_indices],
        fields={name: values[trained_indices] for name, values in batch.fields.items()},
        pairs=None,
        dropout_keys=None if batch.dropout_keys is None else share(batch.dropout_keys),
        prefixes=prefixes,
        share=BatchShare(tiles, share(batch.document_lengths()).int(), whole),
    )


def _held(places: Tensor) -> tuple[Tensor, Tensor]:
    """Return the places that lie in the share, in ascending order, and the index that each had in `places`."""
    indices = (places >= 0).nonzero()[:, 0]
    held, order = places[indices].sort(stable=True)
    return held, indices[order]
