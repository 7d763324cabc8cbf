"""The masks of LoRA's dropout, for references that compute with the same ones."""

import torch

from packtrain_models.batch_builder import build_batch
from packtrain_models.layers.dropout import Dropout, with_dropout_keys
from packtrain_models.layers.kernels import Kernels


def dropout_mask(recipe, iteration, module, ids, width):
    """Return [tokens, width], with 1 where this module keeps its input for a document with these token ids."""
    batch = with_dropout_keys(build_batch(ids[None], ids[None], torch.arange(len(ids))[None]), recipe.seed, iteration)
    dropout = Dropout(recipe.lora.dropout, module, range(width), Kernels())
    return dropout(torch.ones(len(ids), width), batch.dropout_keys)
