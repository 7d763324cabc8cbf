"""Turning a micro-batch of whole documents into a forest, in which each shared prefix is computed once."""

from __future__ import annotations

import itertools
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from packtrain_models.batch import PADDING, SharedPrefixes, TokenBatch
from packtrain_models.forest import LEAST_SAVING, Forest, sort_sequences


def share_prefixes(batch: TokenBatch, short_length: int | None, multiple: int = 1, room: int = 0) -> TokenBatch:
    """Return the batch with its documents' common prefixes merged, or the batch itself if that would not pay.

    A batch of more than `room` tokens is merged however little that saves, since it was packed on that assumption. The
    trained tokens keep their order, so the targets and the fields stay as they are. The result is padded to a multiple
    of `multiple`. `short_length` is `ModelConfig.prefix_limit`.
    """
    is_real = batch.samples.numpy() != PADDING
    lengths = list(itertools.compress(batch.lengths, is_real[batch.bounds.numpy()[:-1]]))
    real = np.flatnonzero(is_real)
    sequences = sort_sequences(batch.tokens.numpy()[real], lengths, short_length)
    saved = sum(sequences.shared)
    if not saved or (saved < LEAST_SAVING * len(real) and len(batch.tokens) <= room):
        return batch

    forest = Forest.of(sequences, lengths)
    count = len(real) - saved
    first_uses = torch.from_numpy(real[np.unique(forest.places, return_index=True)[1]])
    padding = torch.arange(-count % multiple)  # it is a last branch of its own
    branches = forest.lengths + [len(padding)] * bool(len(padding))
    depths = forest.depths + [0] * bool(len(padding))
    places = torch.from_numpy(forest.places)

    def moved(indices: Tensor) -> Tensor:
        return places[np.searchsorted(real, indices.numpy())]

    def computed(values: Tensor, filler: int = 0) -> Tensor:
        return F.pad(values[first_uses], (0, len(padding)), value=filler)

    return replace(
        batch,
        tokens=computed(batch.tokens),
        positions=torch.cat((batch.positions[first_uses], padding)),
        samples=computed(batch.samples, PADDING),
        bounds=_bounds(branches),
        lengths=tuple(branches),
        trained=moved(batch.trained),
        pairs=batch.pairs and batch.pairs._replace(last_tokens=moved(batch.pairs.last_tokens)),
        dropout_keys=None if batch.dropout_keys is None else computed(batch.dropout_keys),
        prefixes=SharedPrefixes(
            lengths=tuple(filter(None, sequences.shared)),
            depths=tuple(depths),
            paths=torch.cat((torch.from_numpy(forest.paths), count + padding)),
            path_bounds=_bounds([length + depth for length, depth in zip(branches, depths, strict=True)]),
            uses=torch.stack((places, batch.samples[real])),
        ),
    )


def _bounds(lengths: list[int]) -> Tensor:
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)
