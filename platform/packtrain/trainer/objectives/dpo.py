"""Direct preference optimisation (Rafailov et al., 2023)."""

from __future__ import annotations

import torch.nn.functional as F

from packtrain.trainer.objectives.objective import Loss, Objective, Outputs, Scorer


class DPO(Objective):
    """Minimises the logistic loss on how much more the model prefers the chosen answer than the initial model did."""

    data = "pairs"
    scorer = Scorer()
    metrics = ("reward_accuracy", "reward_margin", "chosen_reward", "rejected_reward")

    def __init__(self, beta: float) -> None:
        self._beta = beta

    def __call__(self, outputs: Outputs) -> Loss:
        chosen, rejected = (self._beta * (side.score - side.reference_score) for side in outputs.answers())
        margin = chosen - rejected
        metrics = dict(zip(self.metrics, (margin > 0, margin, chosen, rejected), strict=True))
        return Loss(-F.logsigmoid(margin), len(margin), metrics)
