"""From a call's rows to micro-batches, which have no padding but what sequence parallelism needs."""

from __future__ import annotations

import numpy as np
import torch

from packtrain.data.steps.rows import StepRows
from packtrain.node.launch import LayoutPlan
from packtrain.plugins.objectives import REFERENCE
from packtrain_models.batch import TokenBatch
from packtrain_models.batch_builder import build_batch


def batch_of(rows: StepRows, plan: LayoutPlan) -> TokenBatch:
    """Build a micro-batch from a call's rows.

    Each document or pair is a sample of its own, so that nothing depends on which others share its micro-batch.
    """
    ids, labels, positions = map(torch.from_numpy, (rows.ids, rows.labels, rows.positions))
    fields = {name: torch.from_numpy(values[rows.is_trained]) for name, values in rows.numbers.items()}
    samples = torch.from_numpy((np.arange(len(rows.lengths)) // rows.sides).repeat(rows.lengths))
    reference = None
    if rows.pairs and REFERENCE in rows.numbers:
        sums = np.add.reduceat(rows.numbers[REFERENCE] * rows.is_trained, rows.starts, dtype=np.float64)
        reference = torch.from_numpy(sums).float().view(-1, 2)
    return build_batch(
        ids[None],
        labels[None],
        positions[None],
        samples=samples,
        fields=fields,
        multiple=plan.token_multiple,
        pairs=rows.pairs,
        trains_prompts=rows.pairs and plan.run.objective.trains_prompts,
        reference=reference,
    )
