"""Distillation (Hinton et al., 2015), from the teacher's likeliest tokens and the remaining mass."""

from __future__ import annotations

import functools

from packtrain.trainer.objectives.objective import Loss, Objective
from packtrain_models.layers.distillation import Divergence
from packtrain_models.layers.output import Outputs


class Distill(Objective):
    def __init__(self, temperature: float, top_k: int, lm_weight: float = 0.0, z_loss: float = 0.0) -> None:
        """`top_k` has already decided what the batches hold."""
        self._z_loss = z_loss
        self._chunk_of = functools.partial(Divergence, temperature=temperature, lm_weight=lm_weight, z_loss=z_loss)
        self.metrics = ("kl", "cross_entropy", "z_loss") if z_loss else ("kl", "cross_entropy")

    def __call__(self, outputs: Outputs) -> Loss:
        total, terms = outputs._summed(self._chunk_of, 3)
        metrics = {"kl": terms[:, 2], "cross_entropy": terms[:, 0], "z_loss": self._z_loss * terms[:, 1]}
        return Loss(total, len(outputs.batch.trained), {name: metrics[name] for name in self.metrics})
