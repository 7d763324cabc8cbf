"""Joining a softmax that was computed in parts: over a leaf's blocks of the vocabulary, and then over the leaves."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from packtrain_models.layers.logits import Logits


class Softmax(NamedTuple):
    """What is known of each token's softmax over the whole vocabulary."""

    log_total: Tensor  # the log-sum-exp of the logits
    picked: Tensor  # the logits of the ids that were asked for
    entropy: Tensor | None


def join_softmax(
    logits: Logits, log_totals: Sequence[Tensor], picked: Tensor, entropies: Sequence[Tensor] = ()
) -> Softmax:
    """Join the results of all blocks and ranks, in one collective.

    `log_totals` has the log-sum-exp of each of the blocks of `logits`, and `entropies` may have the entropy of each
    one's own softmax. `picked` has the logits of some ids, with zeros for the ids that other ranks hold.
    """
    of_leaves = [
        _join(torch.stack(list(log_totals[blocks])), torch.stack(list(entropies[blocks])) if entropies else None)
        for blocks in logits.blocks_by_leaf()
    ]
    sent = [picked, *(values for of_leaf in of_leaves for values in of_leaf if values is not None)]
    received = logits.head.group.gather(torch.cat([values.flatten() for values in sent])[None])
    all_picked = received[:, : picked.numel()].unflatten(1, picked.shape)
    # [all ranks' leaves, the log-sum-exp and any entropy, ...]
    of_all = received[:, picked.numel() :].contiguous().view(-1, 1 + bool(entropies), *log_totals[0].shape)
    log_total, entropy = _join(of_all[:, 0], of_all[:, 1] if entropies else None)
    return Softmax(log_total, all_picked.sum(0), entropy)


def _join(log_totals: Tensor, entropies: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Return the log-sum-exp and the entropy of a softmax from those of its parts, which the first dimension counts."""
    log_total = log_totals.logsumexp(0)
    if entropies is None:
        return log_total, None
    log_shares = log_totals - log_total
    return log_total, (log_shares.exp() * (entropies - log_shares)).sum(0)
