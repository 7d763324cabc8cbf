"""The one place where tokens on the host become a `TokenBatch`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from packtrain_models.batch import PADDING, PreferencePairs, TokenBatch
from packtrain_models.config import IGNORE


def build_batch(
    tokens: Tensor,
    labels: Tensor,
    positions: Tensor,
    *,
    samples: Tensor | None = None,
    sources: Tensor | None = None,
    fields: Mapping[str, Tensor] = {},
    multiple: int = 1,
    pairs: bool = False,
    short_length: int = 0,
    reference: Tensor | None = None,
) -> TokenBatch:
    """Flatten rows of tokens into a micro-batch. There may be no rows at all.

    `tokens`, `labels` and `positions` have the shape [rows, length]. A label is the token to predict at that position,
    or `IGNORE`, and a document begins wherever the position is 0. `samples` and `sources` broadcast to the same shape.
    By default each row is one sample, and `PADDING` marks the tokens that belong to none. Each of `fields` has a row
    for every token with a label. The result is padded with untrained tokens to a multiple of `multiple`.

    With `pairs`, the documents are each pair's chosen and then its rejected one, and the prompt that the two share is
    computed once. `short_length` is as `Architecture.short_length`.
    """
    samples = torch.arange(len(tokens))[:, None] if samples is None else samples
    sources = torch.tensor(-1) if sources is None else sources
    columns = torch.stack(torch.broadcast_tensors(tokens, labels, positions, samples, sources)).flatten(1)
    if pairs:
        columns = columns[:, columns[3] != PADDING]
    is_repeated = torch.zeros(columns.shape[1], dtype=torch.bool)
    if pairs:
        is_repeated = _repeated_prompts(columns[0], columns[1], columns[2], short_length)

    count = int((~is_repeated).sum())
    padding = torch.tensor([0, IGNORE, 0, PADDING, -1])[:, None].repeat(1, -count % multiple if count else multiple)
    padding[2] = torch.arange(padding.shape[1])
    tokens, labels, positions, samples, sources = torch.cat((columns, padding), 1)
    bounds = _document_bounds(positions)
    kept = F.pad(~is_repeated, (0, padding.shape[1]), value=True).nonzero()[:, 0]
    is_trained = labels[kept] != IGNORE
    batch = TokenBatch(
        tokens=tokens[kept],
        positions=positions[kept],
        samples=samples[kept],
        sample_count=int(samples.max()) + 1,
        bounds=bounds.int(),
        lengths=tuple(bounds.diff().tolist()),
        trained=is_trained.nonzero()[:, 0],
        targets=labels[kept[is_trained]],
        sources=sources[kept[is_trained]],
        sequence_bounds=torch.searchsorted(kept[is_trained], bounds).unique(),
        fields=fields,
    )
    if not pairs:
        return batch
    sides = bounds[bounds <= len(is_repeated)]
    to_documents = torch.empty_like(tokens).index_copy_(0, kept, torch.arange(len(kept)))
    repeats = is_repeated.nonzero()[:, 0]
    chosen_starts = bounds[torch.searchsorted(bounds, repeats, right=True) - 2]
    to_documents[repeats] = to_documents[chosen_starts + positions[repeats]]
    return replace(
        batch,
        pairs=PreferencePairs(
            bounds=torch.searchsorted(kept[is_trained], sides),
            sources=sources[sides[:-1:2]],
            reference=torch.full((len(sides) // 2, 2), torch.nan) if reference is None else reference,
            to_documents=to_documents,
            from_documents=kept,
        ),
    )


def _document_bounds(positions: Tensor) -> Tensor:
    return F.pad((positions == 0).nonzero()[:, 0], (0, 1), value=len(positions))


def _repeated_prompts(tokens: Tensor, labels: Tensor, positions: Tensor, short_length: int) -> Tensor:
    """Mark the untrained tokens at the start of each rejected document that its chosen one begins with too."""
    is_repeated = torch.zeros(len(tokens), dtype=torch.bool)
    bounds = _document_bounds(positions).tolist()
    for chosen, rejected, end in zip(bounds[:-1:2], bounds[1::2], bounds[2::2], strict=True):
        lengths = rejected - chosen, end - rejected
        if min(lengths) <= short_length < max(lengths):  # the model gives the prompt other values in the longer one
            continue
        common = slice(rejected, rejected + min(lengths))
        is_alike = (tokens[chosen:][: min(lengths)] == tokens[common]) & (labels[common] == IGNORE)
        is_repeated[common] = is_alike.cumprod(0).bool()
    return is_repeated
