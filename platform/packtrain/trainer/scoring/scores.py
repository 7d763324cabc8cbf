"""What is read from a scorer's outputs, and how it reaches the objective.

The scores of a micro-batch are one fp32 matrix. For preference pairs it has a row for each pair, with its two answers'
summed log-probabilities. Otherwise it has a row for each trained token: `top_k` ids and `top_k + 1` log-probabilities.
With a `top_k` of 0, that one log-probability is the target's.
"""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from packtrain.node.launch import ScoringPlan
from packtrain.plugins.objectives import REFERENCE
from packtrain_models.batch import TokenBatch
from packtrain_models.layers.distillation import REFERENCE_TOP_IDS, REFERENCE_TOP_LOGPROBS
from packtrain_models.layers.output import Outputs


def target_log_probs(outputs: Outputs, temperature: float) -> Tensor:
    """Return the log-probability of each trained token's target."""
    if temperature == 1:
        return -outputs.token_losses()
    return outputs.token_statistics(temperature=temperature).log_probs


def scores_of(outputs: Outputs, plan: ScoringPlan) -> Tensor:
    """Return the matrix of scores, from the scorer's outputs for one micro-batch."""
    scorer = plan.scorer
    if outputs.batch.pairs:
        return torch.stack([answers.score for answers in outputs.answers()], 1)
    if scorer.top_k:
        ids, log_probs = outputs.likeliest_tokens(scorer.top_k, scorer.temperature, plan.vocab_size)
        return torch.cat((ids.float(), log_probs), 1)
    return target_log_probs(outputs, scorer.temperature)[:, None]


def with_scores(batch: TokenBatch, scores: Tensor) -> TokenBatch:
    """Return the micro-batch with its scores in the places where the objective looks for them."""
    if batch.pairs:
        return replace(batch, pairs=batch.pairs._replace(reference=scores))
    if top_k := scores.shape[1] // 2:
        fields = {REFERENCE_TOP_IDS: scores[:, :top_k].int(), REFERENCE_TOP_LOGPROBS: scores[:, top_k:].contiguous()}
    else:
        fields = {REFERENCE: scores[:, 0]}
    return replace(batch, fields={**batch.fields, **fields})
