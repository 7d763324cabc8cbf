"""Simple preference optimisation (Meng et al., 2024)."""

from __future__ import annotations

from packtrain.trainer.objectives.objective import Loss, Objective, Outputs
from packtrain.trainer.objectives.preferences import REWARD_METRICS, logistic_loss, reward_metrics


class SimPO(Objective):
    """Takes `beta` times an answer's mean log-probability as its reward, and wants a margin of `gamma`."""

    data = "pairs"
    metrics = REWARD_METRICS

    def __init__(self, beta: float, gamma: float, label_smoothing: float = 0.0) -> None:
        self._beta = beta
        self._gamma = gamma
        self._label_smoothing = label_smoothing

    def __call__(self, outputs: Outputs) -> Loss:
        chosen, rejected = (self._beta * side.score / side.tokens for side in outputs.answers())
        losses = logistic_loss(chosen - rejected - self._gamma, self._label_smoothing)
        return Loss(losses, len(losses), reward_metrics(chosen, rejected))
