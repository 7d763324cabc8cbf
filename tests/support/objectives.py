"""The built-in objectives that have kernels of their own, and made-up fields for them."""

from dataclasses import replace

import torch

from packtrain.trainer.objectives.distill import Distill
from packtrain.trainer.objectives.policy import Policy
from packtrain_models.layers.distillation import REFERENCE_TOP_IDS, REFERENCE_TOP_LOGPROBS

OBJECTIVES = Distill(2.0, 7, lm_weight=0.3, z_loss=1e-3), Policy((0.2, 0.2), 0.0, 0.7)


def with_fields(batch):
    count = len(batch.trained)
    waves = torch.arange(8.0 * count).view(count, 8).sin()
    fields = {REFERENCE_TOP_IDS: (3 * torch.arange(7) + batch.targets[:, None] % 200).int()}
    fields |= {
        REFERENCE_TOP_LOGPROBS: waves.log_softmax(1),
        "advantages": waves[:, 0],
        "logprobs": waves[:, 1] / 3 - 5.5,
    }
    return replace(batch, fields=fields)
