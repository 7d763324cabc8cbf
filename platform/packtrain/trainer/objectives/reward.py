"""A reward model: a scalar head that is trained on preference pairs (Stiennon et al., 2020)."""

from __future__ import annotations

from packtrain.model.reward_head import HEAD
from packtrain.trainer.objectives.objective import Loss, Objective, Outputs
from packtrain.trainer.objectives.preferences import REWARD_METRICS, logistic_loss, reward_metrics


class Reward(Objective):
    """Scores each conversation at its last token, and minimises the logistic loss on the chosen one's lead.

    `center` times the square of a pair's summed rewards is added, which keeps the rewards around 0.
    """

    data = "pairs"
    metrics = REWARD_METRICS

    def __init__(self, center: float = 0.0) -> None:
        self._center = center

    def __call__(self, outputs: Outputs) -> Loss:
        chosen, rejected = (outputs.last_hidden_states().float() * outputs.parameters[HEAD].float()).sum(2).unbind(1)
        losses = logistic_loss(chosen - rejected) + self._center * (chosen + rejected).square()
        return Loss(losses, len(losses), reward_metrics(chosen, rejected))
