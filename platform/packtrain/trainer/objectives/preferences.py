"""What the objectives on preference pairs have in common."""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor

REWARD_METRICS = ("reward_accuracy", "reward_margin", "chosen_reward", "rejected_reward")


def reward_metrics(chosen: Tensor, rejected: Tensor) -> dict[str, Tensor]:
    """Return each of `REWARD_METRICS` for the pairs with these rewards."""
    margin = chosen - rejected
    return dict(zip(REWARD_METRICS, (margin > 0, margin, chosen, rejected), strict=True))


def logistic_loss(margin: Tensor, label_smoothing: float = 0.0) -> Tensor:
    """Return each pair's Bradley-Terry loss. `label_smoothing` is the probability that a pair's label is wrong."""
    losses = -F.logsigmoid(margin)
    return losses + label_smoothing * margin if label_smoothing else losses  # log s(x) - log s(-x) is x
