"""From a call's rows to micro-batches, which have no padding but what sequence parallelism needs."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import torch

from packtrain.data.steps.rows import StepRows
from packtrain.node.messages import Launch
from packtrain.plugins.objectives import REFERENCE
from packtrain_models.batch import Side, TokenBatch


def batch_of(rows: StepRows, launch: Launch) -> TokenBatch:
    """Each document or pair is a sample of its own, so that nothing depends on which others share its micro-batch."""
    ids, labels, positions = map(torch.from_numpy, (rows.ids, rows.labels, rows.positions))
    fields = {name: torch.from_numpy(values[rows.is_trained]) for name, values in rows.numbers.items()}
    lengths = rows.lengths.tolist()
    if rows.pairs:
        documents = enumerate(zip(ids.split(lengths), labels.split(lengths), strict=True))
        sides = [Side(*each, source=-1, sample=number // 2) for number, each in documents]
        reference = None
        if REFERENCE in rows.numbers:
            sums = np.add.reduceat(rows.numbers[REFERENCE] * rows.is_trained, rows.starts, dtype=np.float64)
            reference = torch.from_numpy(sums).float().view(-1, 2)
        batch = TokenBatch.from_pairs(sides, launch.token_multiple, reference, launch.config.architecture.short_length)
        return replace(batch, fields=fields)
    batch = TokenBatch.from_rows(ids[None], labels[None], positions[None], launch.token_multiple)
    batch.samples[: len(ids)] = torch.from_numpy(np.arange(len(lengths)).repeat(rows.lengths))
    return replace(batch, fields=fields, sample_count=len(lengths))
