"""Distillation (Hinton et al., 2015), from the teacher's likeliest tokens and the remaining mass."""

from __future__ import annotations

from packtrain.trainer.objectives.objective import Loss, Objective, Outputs, Scorer


class Distill(Objective):
    """Minimises the KL divergence from the teacher times temperature squared, plus `lm_weight` times cross-entropy."""

    def __init__(self, temperature: float, top_k: int, lm_weight: float = 0.0, z_loss: float = 0.0) -> None:
        self._temperature = temperature
        self._lm_weight = lm_weight
        self._z_loss = z_loss
        self.scorer = Scorer("teacher", top_k, temperature)
        self.metrics = ("kl", "cross_entropy", "z_loss") if z_loss else ("kl", "cross_entropy")

    def __call__(self, outputs: Outputs) -> Loss:
        loss = outputs.summed_divergence(self._temperature, self._lm_weight, self._z_loss)
        assert loss.kl is not None
        metrics = {"kl": loss.kl, "cross_entropy": loss.cross_entropy, "z_loss": self._z_loss * loss.squared_logsumexp}
        return Loss(loss.total, len(outputs.batch.trained), {name: metrics[name] for name in self.metrics})
