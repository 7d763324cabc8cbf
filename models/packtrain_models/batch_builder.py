"""The one place where tokens on the host become a `TokenBatch`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from packtrain_models.batch import IN_AN_ANSWER, PADDING, PreferencePairs, TokenBatch
from packtrain_models.config import IGNORE
from packtrain_models.image_marks import IMAGE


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
    trains_prompts: bool = False,
    reference: Tensor | None = None,
) -> TokenBatch:
    """Flatten rows of tokens into a micro-batch. There may be no rows at all.

    `tokens`, `labels` and `positions` have the shape [rows, length]. A label is the token to predict at that position,
    or `IGNORE`, and a document begins wherever the position is 0. `samples` and `sources` broadcast to the same shape.
    By default each row is one sample, and `PADDING` marks the tokens that belong to none. Each of `fields` has a row
    for every token with a label. The result is padded with untrained tokens to a multiple of `multiple`.

    With `pairs`, the documents are each pair's chosen and then its rejected one, and the rows' padding is left out.
    With `trains_prompts`, every token of text in a chosen document is a target, and the batch can have no other fields.
    """
    samples = torch.arange(len(tokens))[:, None] if samples is None else samples
    sources = torch.tensor(-1) if sources is None else sources
    columns = torch.stack(torch.broadcast_tensors(tokens, labels, positions, samples, sources)).flatten(1)
    if pairs:
        columns = columns[:, columns[3] != PADDING]
    count = columns.shape[1]
    padding = torch.tensor([0, IGNORE, 0, PADDING, -1])[:, None].repeat(1, -count % multiple if count else multiple)
    padding[2] = torch.arange(padding.shape[1])
    tokens, labels, positions, samples, sources = torch.cat((columns, padding), 1)
    bounds = F.pad((positions == 0).nonzero()[:, 0], (0, 1), value=len(positions))
    if trains_prompts:
        is_in_an_answer = labels != IGNORE
        is_chosen = ((positions == 0).cumsum(0) % 2 == 1) & (samples != PADDING)
        labels = tokens.roll(-1).where(is_chosen & (positions.roll(-1) != 0) & (tokens.roll(-1) < IMAGE), labels)
        fields = {IN_AN_ANSWER: is_in_an_answer[labels != IGNORE]}
    trained = (labels != IGNORE).nonzero()[:, 0]
    among_trained = torch.searchsorted(trained, bounds)
    batch = TokenBatch(
        tokens=tokens,
        positions=positions,
        samples=samples,
        sample_count=int(samples.max()) + 1,
        bounds=bounds.int(),
        lengths=tuple(bounds.diff().tolist()),
        trained=trained,
        targets=labels[trained],
        sources=sources[trained],
        sequence_bounds=among_trained.unique(),
        fields=fields,
    )
    if not pairs:
        return batch
    sides = bounds[bounds <= count]
    reference = torch.full((len(sides) // 2, 2), torch.nan) if reference is None else reference
    answer_bounds = among_trained[: len(sides)]
    return replace(batch, pairs=PreferencePairs(answer_bounds, sources[sides[:-1:2]], reference, sides[1:] - 1))
