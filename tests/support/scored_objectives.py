"""Objectives from outside the package that read a frozen model's scores. They use only what the manual documents."""

import torch

import packtrain


class ExcessWeighted:
    """Trains each token the more, the further its loss lies above the scorer's."""

    def __init__(self, model="teacher"):
        self.scorer = packtrain.Scorer(model, temperature=1.5)

    def __call__(self, outputs):
        losses = outputs.token_losses()
        weights = torch.sigmoid(losses.detach() + outputs.field("reference_logprobs"))
        return packtrain.Loss(weights * losses, len(losses))


class TopTokens:
    """The cross-entropy towards the scorer's five likeliest tokens."""

    def __init__(self, model="teacher"):
        self.scorer = packtrain.Scorer(model, top_k=5)

    def __call__(self, outputs):
        log_probs = outputs.token_statistics(outputs.field("reference_top_ids")).chosen
        weights = outputs.field("reference_top_logprobs")[:, :5].softmax(1)
        return packtrain.Loss(-weights * log_probs, len(log_probs))


class HingeOnASecondModel:
    """The hinge loss of preference pairs, whose reference is another model than the initial one."""

    data = "pairs"
    scorer = packtrain.Scorer("teacher")

    def __call__(self, outputs):
        chosen, rejected = (side.score - side.reference_score for side in outputs.answers())
        return packtrain.Loss((10 - 0.1 * (chosen - rejected)).relu(), len(chosen))
