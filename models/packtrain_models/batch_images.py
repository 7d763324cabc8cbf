"""Turning the marked ids of a micro-batch into ordinary ones, with a list of the images that fill their places."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from packtrain_models.batch import BatchImages, LookAhead, TokenBatch
from packtrain_models.config import ModelConfig
from packtrain_models.devices.segments import Segments
from packtrain_models.image_marks import images_in, is_image

Pixels = Mapping[str, Tensor]  # what the model's processor makes of one image
# Is given which of a document's tokens are an image's, and its images. It returns the positions as [tokens, 3].
GridPositions = Callable[[Tensor, Sequence[Pixels]], Tensor]


def with_images(
    batch: TokenBatch,
    config: ModelConfig,
    pixels_of: Callable[[list[str]], Sequence[Pixels]] | None,
    grid_positions: GridPositions | None = None,
) -> TokenBatch:
    """Return the batch with its `images`. It may be a forest, but must not have been cut into shares.

    `pixels_of` is given the keys of the distinct images. A pipeline stage that has no tower passes None.
    """
    assert config.vision is not None
    ids = batch.tokens.numpy()
    marked = is_image(ids)
    spans = images_in(ids)
    counts = {span.key: span.tokens for span in spans}
    first_rows = dict(zip(counts, itertools.accumulate(counts.values(), initial=0), strict=False))
    rows = np.full(len(ids), -1)
    rows[marked] = [row for span in spans for row in range(first_rows[span.key], first_rows[span.key] + span.tokens)]
    pixels = dict(zip(counts, pixels_of(list(counts)), strict=True)) if pixels_of else {}
    images = BatchImages(
        pixels=tuple(pixels.values()),
        counts=tuple(counts.values()),
        rows=torch.from_numpy(rows),
        positions=_positions(batch, pixels, grid_positions) if grid_positions else None,
        look_ahead=_look_ahead(marked) if spans and config.vision.two_way_layers != "none" else None,
    )
    # The features replace this token's embedding. Gemma 4 also looks it up in its tables for each layer.
    tokens = batch.tokens.masked_fill(torch.from_numpy(marked), config.pad_token_id or 0)
    return replace(batch, tokens=tokens, images=images)


def _positions(batch: TokenBatch, pixels: Mapping[str, Pixels], grid_positions: GridPositions) -> Tensor:
    """Return each token's three positions, which every document counts by itself."""
    positions = batch.positions[:, None].repeat(1, 3)
    whole = batch.tokens[batch.prefixes.paths] if batch.prefixes else batch.tokens
    for document, of_branch in zip(whole.split(batch.whole_lengths), positions.split(batch.lengths), strict=True):
        if spans := images_in(document.numpy()):
            found = grid_positions(torch.from_numpy(is_image(document.numpy())), [pixels[each.key] for each in spans])
            of_branch.copy_(found[len(document) - len(of_branch) :])
    return positions


def _look_ahead(marked: np.ndarray) -> LookAhead | None:
    """List each unbroken run of an image's tokens backwards, since a later key then counts as an earlier one."""
    edges = np.flatnonzero(np.diff(marked, prepend=False, append=False)).reshape(-1, 2)
    runs = [np.arange(stop - 2, start - 1, -1) for start, stop in edges.tolist() if stop - start > 1]
    if not runs:
        return None
    lengths = np.array([len(run) for run in runs])
    return LookAhead(torch.from_numpy(np.concatenate(runs)), Segments.of(lengths, lengths, torch.from_numpy))
