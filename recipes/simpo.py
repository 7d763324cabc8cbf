"""SimPO (Meng et al., 2024), as an example of an objective of your own.

    packtrain train smollm2-dpo objective.kind=simpo:SimPO objective.beta=2 objective.options.gamma=1

An answer's reward is its mean log-probability, so no reference is needed.
"""

import torch.nn.functional as F

from packtrain import Loss, Objective, Outputs


class SimPO(Objective):
    data = "pairs"
    metrics = ("reward_accuracy", "reward_margin")

    def __init__(self, beta: float = 2.0, gamma: float = 1.0) -> None:
        self.beta, self.gamma = beta, gamma

    def __call__(self, outputs: Outputs) -> Loss:
        chosen, rejected = outputs.answers()
        margin = self.beta * (chosen.score / chosen.tokens - rejected.score / rejected.tokens)
        losses = -F.logsigmoid(margin - self.gamma)
        return Loss(losses, len(losses), {"reward_accuracy": margin > 0, "reward_margin": margin})
