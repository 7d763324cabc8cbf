"""Comparing a run with a model of Transformers that is trained on the same batches."""

import math

import torch

from packtrain.data.order.samples import Samples
from tests.support import reference

IDS = torch.arange(3, 263, 7)[None]


def train_like(model, result):
    """Each iteration's loss and gradient norm, on the batches and at the rates that the result had."""
    data, optim, found = result.prepared.data, result.prepared.recipe.optim, []
    adam = reference.adamw([each for each in model.parameters() if each.requires_grad], optim)
    for iteration, rate in enumerate(result["lr"], 1):
        rows = Samples(data.plan, data.root).train(data.plan.phase(iteration).samples(iteration))
        total, count = reference.summed_loss(model, rows.input_ids, rows.labels, rows.position_ids)
        (total / count).backward()
        found += [total.item() / count, reference.step(adam, optim, rate)]
    return found


def curve(result):
    return [record[key] for record in result.records for key in ("loss", "grad_norm")]


def assert_same_logits(model, expected):
    with torch.no_grad():
        torch.testing.assert_close(model(IDS).logits, expected(IDS).logits, rtol=1e-4, atol=1e-4)


def rates(iterations):
    """The cosine schedule of the tests' recipe, written out: two iterations of warm-up, then down to a tenth."""
    decay = iterations - 2
    return [1.5e-3, 3e-3] + [3e-3 * (0.55 + 0.45 * math.cos(math.pi * n / decay)) for n in range(1, decay + 1)]
