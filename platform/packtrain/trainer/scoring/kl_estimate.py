"""Estimating a global batch's KL divergence from the initial model, as KTO does, on mismatched answers."""

from __future__ import annotations

from dataclasses import replace

import torch

from packtrain.trainer.exact.sums import DIGITS, digits_of, values_of
from packtrain.trainer.scoring.initial_model import InitialModel
from packtrain.trainer.step.feed import Work
from packtrain.trainer.step.rank import Rank
from packtrain_models.layers.output import Outputs


def with_estimated_kl(rank: Rank, initial_model: InitialModel, work: Work) -> Work:
    """Score the work's mismatched answers under both models, and add their mean log-ratio over all replicas.

    Which answer meets which prompt depends on the batch, so the initial model's scores cannot be stored ahead.
    """
    if (mismatched := work.mismatched) is None:
        return work
    mesh = rank.mesh
    with initial_model.in_place() as stage:
        initial = list(stage.forward(mismatched.batches, Outputs.token_losses))
    now = rank.stage.forward(mismatched.batches, Outputs.token_losses)
    digits = torch.zeros(DIGITS, dtype=torch.float64, device=mesh.device)
    for losses, initial_losses in zip(now, initial, strict=True):
        digits += digits_of(initial_losses - losses, summed=True) * mesh.reports_for_replica
    rank.clock.mark("compute")
    (log_ratio,) = values_of(mesh.clock.read(mesh.sum_(digits)))
    return replace(work, estimated_kl=log_ratio / mismatched.count)
