"""Attention over packed documents, through the backend of the tensors' device."""

import torch

from packtrain_models.batch_builder import build_batch
from packtrain_models.devices.backend import backend_of
from packtrain_models.devices.fast_paths import ANY_FLASH, NEWER_FLASH


def attend(q, k, v, batch, window):
    return backend_of(q).attend(q, k, v, batch.segments, window, None, ANY_FLASH - NEWER_FLASH.keys())


def documents(*lengths):
    positions = torch.cat([torch.arange(length) for length in lengths])[None]
    return build_batch(positions, positions, positions)
