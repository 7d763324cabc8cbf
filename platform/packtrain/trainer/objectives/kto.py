"""Kahneman-Tversky optimisation (Ethayarajh et al., 2024)."""

from __future__ import annotations

import torch

from packtrain.trainer.objectives.objective import Loss, Objective, Outputs, Scorer


class KTO(Objective):
    """Raises a desirable answer's log-ratio to the initial model above a baseline, and lowers an undesirable one's.

    The baseline is the whole global batch's estimate of the KL divergence from the initial model, or 0 if that is less.
    """

    data = "labelled"
    scorer = Scorer()
    estimates_kl = True
    metrics = ("kl", "reward_accuracy", "reward_margin")

    def __init__(self, beta: float, desirable_weight: float = 1.0, undesirable_weight: float = 1.0) -> None:
        self._beta = beta
        self._weights = desirable_weight, undesirable_weight

    def __call__(self, outputs: Outputs) -> Loss:
        log_ratios = outputs.sum_by_sequence(-outputs.token_losses() - outputs.field("reference_logprobs"))
        is_desirable = outputs.sum_by_sequence(outputs.field("is_desirable")) > 0
        kl = outputs.totals["kl"].clamp(min=0)
        margins = self._beta * torch.where(is_desirable, log_ratios - kl, kl - log_ratios)
        losses = torch.where(is_desirable, *self._weights) * torch.sigmoid(-margins)
        metrics = {"kl": kl.expand(len(losses)), "reward_accuracy": margins > 0, "reward_margin": margins}
        return Loss(losses, len(losses), metrics)
