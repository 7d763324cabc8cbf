"""SLiC-HF (Zhao et al., 2023), as an example of an objective of your own.

    packtrain train smollm2-dpo objective.kind=slic:SLiC objective.beta=0.5 objective.options.margin=1

The chosen answer must be likelier than the rejected one by a margin. Its own cross-entropy, with the weight `beta`,
keeps the model close to the data, so no reference is needed.
"""

from packtrain import Loss, Objective, Outputs


class SLiC(Objective):
    data = "pairs"
    metrics = ("reward_accuracy", "reward_margin")

    def __init__(self, beta: float = 0.5, margin: float = 1.0) -> None:
        self.beta, self.margin = beta, margin

    def __call__(self, outputs: Outputs) -> Loss:
        chosen, rejected = outputs.answers()
        lead = chosen.score - rejected.score
        losses = (self.margin - lead).relu() - self.beta * chosen.score / chosen.tokens
        return Loss(losses, len(losses), {"reward_accuracy": lead > 0, "reward_margin": lead})
