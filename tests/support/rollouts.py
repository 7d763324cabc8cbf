"""Made-up rollouts, and the clipped objective on them in plain torch, a row at a time."""

import random

import torch
import torch.nn.functional as F

from tests.support.plain_training import PlainOptimizer


def rollouts(seed, count, longest=37, vocabulary=257):
    """Uneven rows. Their `logprobs` lie around a random model's, so that some ratios are clipped on either side."""
    draw = random.Random(seed)
    rows = []
    for number in range(count):
        length = draw.choice([2, longest, *range(3, longest, 3)])
        prompt = draw.randrange(1, length)
        advantages = [draw.gauss(0, 1) for _ in range(length)] if number % 2 else draw.gauss(0, 1)
        rows.append(
            {
                "input_ids": [draw.randrange(vocabulary) for _ in range(length)],
                "loss_mask": [0] * prompt + [int(draw.random() < 0.9) for _ in range(length - prompt - 1)] + [1],
                "advantages": advantages,
                "logprobs": [draw.gauss(-5.6, 0.3) for _ in range(length)],
            }
        )
    return rows


def without_numbers(rows):
    return [{key: row[key] for key in ("input_ids", "loss_mask")} for row in rows]


def distributions(model, row, temperature=1.0):
    ids = torch.tensor(row["input_ids"])
    log_probs = (model(ids[None], use_cache=False).logits[0, :-1] / temperature).log_softmax(-1)
    return log_probs, log_probs.gather(1, ids[1:, None])[:, 0]


@torch.no_grad()
def plain_scores(model, rows, temperature=1.0):
    return [[0.0, *distributions(model, row, temperature)[1].tolist()] for row in rows]


def policy_terms(logits, targets, objective, advantages, logprobs, reference_logprobs=None, trained=...):
    """Return the loss and the metrics for each of one sequence's tokens. GSPO's ratio comes from the `trained`."""
    every = (logits / (objective.temperature or 1)).log_softmax(-1)
    own = every.gather(1, targets[:, None])[:, 0]
    low, high = objective.clip or (0.2, 0.2)
    gap = own - logprobs
    ratio = (gap[trained].mean().expand_as(gap) if objective.loss == "gspo" else gap).exp()
    plain, clipped = ratio * advantages, ratio.clamp(1 - low, 1 + high) * advantages
    terms = {"loss": -torch.minimum(plain, clipped), "clipped_share": (clipped < plain).float()}
    if objective.loss == "cispo":
        terms["loss"] = -ratio.clamp(max=1 + high).detach() * advantages * own
        terms["clipped_share"] = ((ratio > 1 + high) & (advantages > 0)).float()
    terms |= {"entropy": -(every.exp() * every).sum(1), "logprob_gap": gap.abs()}
    if objective.beta:
        terms["kl"] = (reference_logprobs - own).double().exp() - (reference_logprobs - own) - 1
        terms["loss"] = terms["loss"] + objective.beta * terms["kl"]
    return terms


def sequence_sums(terms, recipe):
    """Return what one sequence adds to the step's sums, and what it adds to the count that divides them."""
    objective, tokens = recipe.objective, len(terms["loss"])
    if objective.loss not in ("grpo", "dr_grpo", "gspo") or not tokens:
        return {key: each.sum() for key, each in terms.items()}, tokens
    means = {key: each.mean() for key, each in terms.items()}
    if objective.loss == "dr_grpo":
        means["loss"] = terms["loss"].sum() / (objective.max_tokens or recipe.data.seq_len)
    return means, 1


def _trained(row):
    return torch.tensor(row["loss_mask"][1:]).bool()


class PlainLoop:
    def __init__(self, model, recipe, initial=None):
        self.model, self.recipe, self.initial = model, recipe, initial
        self.optimizer = PlainOptimizer(model, recipe.optim)

    def terms(self, row):
        """Return the loss and the metrics for each of the row's tokens after the first, trained or not."""
        objective = self.recipe.objective
        ids = torch.tensor(row["input_ids"])
        logits = self.model(ids[None], use_cache=False).logits[0, :-1]
        if objective.kind == "lm":
            return {"loss": F.cross_entropy(logits, ids[1:], reduction="none")}
        numbers = {key: torch.tensor(row[key]).expand(len(ids))[1:] for key in ("advantages", "logprobs")}
        if objective.beta:
            initial = plain_scores(self.initial, [row], objective.temperature or 1)[0]
            numbers["reference_logprobs"] = torch.tensor(initial[1:])
        return policy_terms(logits, ids[1:], objective, **numbers, trained=_trained(row))

    def step(self, rows, rate):
        terms = ({key: each[_trained(row)] for key, each in self.terms(row).items()} for row in rows)
        parts = [sequence_sums(each, self.recipe) for each in terms]
        count = sum(each for _, each in parts)
        means = {key: sum(sums[key] for sums, _ in parts) / count for key in parts[0][0]}
        means["loss"].backward()
        counts = {"trained_tokens": sum(sum(row["loss_mask"][1:]) for row in rows)}
        grad_norm = self.optimizer.step(self.recipe.optim, rate)
        return {key: each.item() for key, each in means.items()} | counts | {"grad_norm": grad_norm}


def assert_agrees(record, expected):
    """A policy's loss is a sum of terms of either sign, each about 1, so there 1e-6 is the rounding of those."""
    torch.testing.assert_close({key: record[key] for key in expected}, expected, rtol=1e-4, atol=1e-6)


def assert_scores(ours, expected):
    torch.testing.assert_close(ours, expected, rtol=1e-4, atol=1e-5)
