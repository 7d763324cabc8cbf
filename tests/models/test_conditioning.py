"""The tiny models that tests train must not amplify rounding, or a comparison would pass on one CPU and not another."""

import importlib
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from tests.support import reference
from tests.support.tiny_models import MODELS

# With a smaller epsilon, AdamW itself would amplify the rounding of whichever gradient happens to lie near it.
OPTIM = SimpleNamespace(weight_decay=0.1, betas=(0.9, 0.95), eps=1e-4, clip=0.5)
TEXT = torch.tensor(list(("pack train rank größe a replica " * 4).encode())[:114]).view(3, 38)


def logits_after_training(model):
    adam = reference.adamw(list(model.parameters()), OPTIM)
    for step in range(4):
        ids = TEXT.roll(5 * step)
        F.cross_entropy(model(ids[:, :-1], use_cache=False).logits.flatten(0, 1), ids[:, 1:].flatten()).backward()
        reference.step(adam, OPTIM, 3e-3)
    return model(torch.arange(3, 263, 7)[None], use_cache=False).logits.detach()


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name != "gemma4_text")) for name in MODELS]
)
def test_a_change_in_the_last_place_of_the_weights_moves_the_logits_by_a_fraction_of_the_tolerance(name, tmp_path):
    importlib.import_module("tests.support.listed_experts")
    folder = reference.make_model(tmp_path, MODELS[name])
    perturbed = reference.load(folder)
    for parameter in perturbed.parameters():
        parameter.data *= 1 + 2.0**-23 * torch.randint(-1, 2, parameter.shape)
    moved = logits_after_training(perturbed) - logits_after_training(reference.load(folder))
    assert 0 < moved.abs().max() < 2e-5  # the comparisons allow 1e-4
