"""Direct preference optimisation (Rafailov et al., 2023), and IPO (Azar et al., 2023)."""

from __future__ import annotations

from packtrain.trainer.objectives.objective import Loss, Objective, Outputs, Scorer
from packtrain.trainer.objectives.preferences import REWARD_METRICS, logistic_loss, reward_metrics


class DPO(Objective):
    """Minimises the logistic loss on how much more the model prefers the chosen answer than the initial model did.

    `ipo` instead pulls that margin towards 1 / (2 beta). As in TRL, it takes each answer's mean over its tokens.
    """

    data = "pairs"
    scorer = Scorer()
    metrics = REWARD_METRICS

    def __init__(self, beta: float, loss: str = "sigmoid", label_smoothing: float = 0.0) -> None:
        self._beta = beta
        self._loss = loss
        self._label_smoothing = label_smoothing

    def __call__(self, outputs: Outputs) -> Loss:
        sides = outputs.answers()
        chosen, rejected = (self._beta * (side.score - side.reference_score) for side in sides)
        if self._loss == "ipo":
            losses = ((chosen / sides[0].tokens - rejected / sides[1].tokens - 0.5) / self._beta).square()
        else:
            losses = logistic_loss(chosen - rejected, self._label_smoothing)
        return Loss(losses, len(losses), reward_metrics(chosen, rejected))
