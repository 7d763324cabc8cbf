"""Next-token cross-entropy, with an optional z-loss (Chowdhery et al., 2022)."""

from __future__ import annotations

from packtrain.trainer.objectives.objective import Loss, Objective, Outputs


class LanguageModelling(Objective):
    """Minimises the trained tokens' mean cross-entropy, plus `z_loss` times the logits' mean squared log-sum-exp."""

    def __init__(self, z_loss: float = 0.0) -> None:
        self._z_loss = z_loss
        self.metrics = ("cross_entropy", "z_loss") if z_loss else ()

    def __call__(self, outputs: Outputs) -> Loss:
        tokens = len(outputs.batch.trained)
        if not self._z_loss:
            return Loss(outputs.summed_cross_entropy(), tokens)
        loss = outputs.summed_lm_loss(self._z_loss)
        metrics = {"cross_entropy": loss.cross_entropy, "z_loss": self._z_loss * loss.squared_logsumexp}
        return Loss(loss.total, tokens, metrics)
