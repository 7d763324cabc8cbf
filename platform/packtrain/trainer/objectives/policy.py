"""The clipped objective of PPO (Schulman et al., 2017), with GRPO's penalty (Shao et al., 2024)."""

from __future__ import annotations

import torch

from packtrain.trainer.objectives.objective import Loss, Objective, Outputs, Scorer


class Policy(Objective):
    """Minimises the trained tokens' mean of -min(r A, clip(r) A), plus `beta` times an estimated KL divergence.

    r is the ratio of a token's probability now to that when it was sampled, and A is its advantage.
    """

    def __init__(self, clip: tuple[float, float], beta: float, temperature: float) -> None:
        self._bounds = 1 - clip[0], 1 + clip[1]
        self._beta = beta
        self._temperature = temperature
        self.fields = ("advantages", "logprobs", *(["reference_logprobs"] if beta else []))
        self.scorer = Scorer(temperature=temperature) if beta else None
        self.metrics = ("clipped_share", "entropy", "logprob_gap", *(["kl"] if beta else []))

    def __call__(self, outputs: Outputs) -> Loss:
        tokens = outputs.token_statistics(temperature=self._temperature)
        advantages = outputs.field("advantages")
        log_ratio = tokens.log_probs - outputs.field("logprobs")
        ratio = log_ratio.detach().exp()
        bounded = ratio.clamp(*self._bounds)
        is_clipped = bounded * advantages < ratio * advantages
        # A ratio that is not used must not reach the gradient, since it may have overflowed.
        is_constant = is_clipped | (advantages == 0)
        losses = -advantages * torch.where(is_constant, bounded, log_ratio.masked_fill(is_constant, 0).exp())
        metrics = {"clipped_share": is_clipped, "entropy": tokens.entropy, "logprob_gap": log_ratio.abs()}
        if self._beta:
            to_initial = outputs.field("reference_logprobs") - tokens.log_probs
            metrics["kl"] = to_initial.expm1() - to_initial
            losses = losses + self._beta * metrics["kl"]
        return Loss(losses, len(losses), metrics)
