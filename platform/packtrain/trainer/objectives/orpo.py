"""Odds ratio preference optimisation (Hong et al., 2024)."""

from __future__ import annotations

import torch
from torch import Tensor

from packtrain.trainer.objectives.objective import Loss, Objective, Outputs
from packtrain.trainer.objectives.preferences import REWARD_METRICS, logistic_loss, reward_metrics
from packtrain_models.batch import TokenBatch


class ORPO(Objective):
    """Minimises the chosen side's cross-entropy, plus `beta` times the logistic loss on the answers' log odds.

    With `lm_loss_on="conversation"`, the cross-entropy is the mean over all tokens of the global batch's chosen
    conversations, prompts included, as in TRL. With "answer" it is the mean of each chosen answer's mean, as in
    LLaMA-Factory.
    """

    data = "pairs"
    metrics = (*REWARD_METRICS, "nll_loss", "log_odds")

    def __init__(self, beta: float, lm_loss_on: str = "conversation") -> None:
        self._beta = beta
        self.trains_prompts = lm_loss_on == "conversation"

    def count(self, batch: TokenBatch) -> dict[str, Tensor]:
        tokens = batch.sequence_bounds.diff()[::2]
        return {"pairs": torch.ones_like(tokens), "chosen_tokens": tokens}

    def __call__(self, outputs: Outputs) -> Loss:
        token_losses = outputs.token_losses()
        chosen, rejected = (side.score / side.tokens for side in outputs.answers(token_losses))
        nll = -chosen
        if self.trains_prompts:  # the sum will be divided by the pairs, and is to be a mean over the tokens
            totals = outputs.totals
            nll = outputs.sum_by_sequence(token_losses)[::2] * totals["pairs"] / totals["chosen_tokens"]
        log_odds = _log_odds(chosen) - _log_odds(rejected)
        metrics = reward_metrics(self._beta * chosen, self._beta * rejected) | {"nll_loss": nll, "log_odds": log_odds}
        return Loss(nll + self._beta * logistic_loss(log_odds), len(nll), metrics)


def _log_odds(log_probs: Tensor) -> Tensor:
    """Return log(p / (1 - p)). An answer that is certain in fp32 would have infinite odds, so p stays below 1."""
    return log_probs - (-log_probs.clamp(max=-1e-7).expm1()).log()
