"""The clipped objective of PPO (Schulman et al., 2017), with GRPO's penalty (Shao et al., 2024), and its variants."""

from __future__ import annotations

import torch
from torch import Tensor

from packtrain.trainer.objectives.objective import Loss, Objective, Outputs, Scorer


class Policy(Objective):
    """Minimises -min(r A, clip(r) A) for each trained token, plus `beta` times an estimated KL divergence.

    r is the ratio of a token's probability now to that when it was sampled, and A is its advantage. `loss` chooses:

    - dapo takes the mean over all tokens of the step.
    - grpo takes each sequence's mean, and then the mean of those.
    - dr_grpo divides each sequence's sum by `max_tokens`, and takes the mean of those.
    - gspo is grpo with one ratio for each sequence, which is the geometric mean of its tokens' ratios.
    - cispo is dapo with the term -clip(r) A log p, where r is clipped from above only and has no gradient.
    """

    def __init__(
        self, clip: tuple[float, float], beta: float, temperature: float, loss: str = "dapo", max_tokens: int = 1
    ) -> None:
        self._bounds = 1 - clip[0], 1 + clip[1]
        self._beta = beta
        self._temperature = temperature
        self._loss = loss
        self._max_tokens = max_tokens
        self.fields = ("advantages", "logprobs", *(["reference_logprobs"] if beta else []))
        self.scorer = Scorer(temperature=temperature) if beta else None
        self.metrics = ("clipped_share", "entropy", "logprob_gap", *(["kl"] if beta else []))

    def __call__(self, outputs: Outputs) -> Loss:
        tokens = outputs.token_statistics(temperature=self._temperature)
        advantages = outputs.field("advantages")
        log_ratio = tokens.log_probs - outputs.field("logprobs")
        metrics = {"entropy": tokens.entropy, "logprob_gap": log_ratio.abs()}
        if self._loss == "gspo":
            log_ratio = _sequence_means(outputs, log_ratio)[outputs.sequence_of_trained]
        if self._loss == "cispo":
            ratio = log_ratio.detach().exp()
            losses = -ratio.clamp(max=self._bounds[1]) * advantages * tokens.log_probs
            metrics["clipped_share"] = (ratio > self._bounds[1]) & (advantages > 0)
        else:
            losses, metrics["clipped_share"] = self._clipped(log_ratio, advantages)
        if self._beta:
            to_initial = outputs.field("reference_logprobs") - tokens.log_probs
            metrics["kl"] = to_initial.expm1() - to_initial
            losses = losses + self._beta * metrics["kl"]
        if self._loss in ("dapo", "cispo"):
            return Loss(losses, len(losses), metrics)
        if self._loss == "dr_grpo":
            by_sequence = outputs.sum_by_sequence(losses) / self._max_tokens
        else:
            by_sequence = _sequence_means(outputs, losses)
        means = {name: _sequence_means(outputs, values.detach()) for name, values in metrics.items()}
        return Loss(by_sequence, len(by_sequence), means)

    def _clipped(self, log_ratio: Tensor, advantages: Tensor) -> tuple[Tensor, Tensor]:
        """Return each token's clipped loss, and whether the clipping applies to it."""
        ratio = log_ratio.detach().exp()
        bounded = ratio.clamp(*self._bounds)
        is_clipped = bounded * advantages < ratio * advantages
        # A ratio that is not used must not reach the gradient, since it may have overflowed.
        is_constant = is_clipped | (advantages == 0)
        return -advantages * torch.where(is_constant, bounded, log_ratio.masked_fill(is_constant, 0).exp()), is_clipped


def _sequence_means(outputs: Outputs, values: Tensor) -> Tensor:
    return outputs.sum_by_sequence(values) / outputs.sum_by_sequence(torch.ones_like(values))
