"""Joining a softmax that was computed in parts: over a rank's blocks of the vocabulary, and then over the ranks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from packtrain_models.layers.collectives import TensorGroup


class Softmax(NamedTuple):
    """What is known of each token's softmax over the whole vocabulary."""

    log_total: Tensor  # the log-sum-exp of the logits
    picked: Tensor  # the logits of the ids that were asked for
    entropy: Tensor | None


def join_softmax(
    group: TensorGroup, log_totals: Sequence[Tensor], picked: Tensor, entropies: Sequence[Tensor] = ()
) -> Softmax:
    """Join the results of all blocks and ranks, in one collective.

    `log_totals` has each of this rank's blocks' log-sum-exp, and `entropies` may have the entropy of each one's own
    softmax. `picked` has the logits of some ids, with zeros for the ids that other ranks hold.
    """
    on_this_rank = _join(torch.stack(list(log_totals)), torch.stack(list(entropies)) if entropies else None)
    sent = [picked, *(values for values in on_this_rank if values is not None)]
    received = group.gather(torch.cat([values.flatten() for values in sent])[None])
    by_rank = zip(received.split([values.numel() for values in sent], 1), sent, strict=True)
    all_picked, all_log_totals, *all_entropies = (columns.unflatten(1, values.shape) for columns, values in by_rank)
    log_total, entropy = _join(all_log_totals, all_entropies[0] if entropies else None)
    return Softmax(log_total, all_picked.sum(0), entropy)


def _join(log_totals: Tensor, entropies: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Return the log-sum-exp and the entropy of a softmax from those of its parts, which the first dimension counts."""
    log_total = log_totals.logsumexp(0)
    if entropies is None:
        return log_total, None
    log_shares = log_totals - log_total
    return log_total, (log_shares.exp() * (entropies - log_shares)).sum(0)
