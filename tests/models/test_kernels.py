"""The forms that the compiler sees."""

import pytest
import torch

from packtrain_models.batch_builder import build_batch
from packtrain_models.families.presets import PRESETS
from packtrain_models.files.weights import RandomWeights, load_weights
from packtrain_models.layers.execution import Execution
from packtrain_models.layers.kernels import Kernels
from packtrain_models.registry import build_model, read_config
from tests.support.objectives import OBJECTIVES, with_fields
from tests.support.tiny_models import ODD_LLAMA

IDS = torch.randint(257, (2, 37), generator=torch.Generator().manual_seed(0))
BATCH = build_batch(IDS, IDS.roll(1), (torch.arange(37) % 23).expand(2, -1))


def loss_and_gradients(config, kernels, device="cpu", dtype=torch.float32, batch=BATCH, **score):
    with torch.device(device):
        model = build_model(config, Execution(kernels=kernels, dtype=dtype))
    load_weights(model, RandomWeights(config, 0))
    (loss := model(batch.to(torch.device(device)), scale=1 / 64, **score) / 64).backward()
    return [each.float().cpu() for each in (loss, *(parameter.grad for parameter in model.parameters()))]


@pytest.mark.parametrize("family", [{}, {"model_type": "gemma3_text", "head_dim": 10}], ids=["llama", "gemma3"])
def test_each_kernel_traces_whole_and_gives_what_it_gives_uncompiled(family):
    config, kernels = read_config(ODD_LLAMA | family), Kernels.compiled(pytest.fail, backend="eager")
    torch.testing.assert_close(loss_and_gradients(config, kernels), loss_and_gradients(config, Kernels()))


@pytest.mark.parametrize("objective", OBJECTIVES, ids=lambda each: type(each).__name__)
def test_the_other_objectives_kernels_trace_whole_too(objective):
    config, kernels = read_config(ODD_LLAMA), Kernels.compiled(pytest.fail, backend="eager")
    given = {"batch": with_fields(BATCH), "score": lambda outputs: objective(outputs).total.sum()}
    torch.testing.assert_close(*(loss_and_gradients(config, each, **given) for each in (kernels, Kernels())))


def test_a_loss_that_is_given_another_gradient_than_it_was_told_is_refused():
    config = read_config(ODD_LLAMA)
    model = build_model(config, Execution())
    load_weights(model, RandomWeights(config, 0))
    with pytest.raises(RuntimeError, match="the scale that it was told"):
        (model(BATCH) / 2).backward()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_compiled_bf16_on_a_gpu_follows_fp32_on_the_cpu():
    config = read_config(PRESETS["tiny"])
    on_gpu = loss_and_gradients(config, Kernels.compiled(), "cuda", torch.bfloat16)
    for ours, expected in zip(on_gpu, loss_and_gradients(config, Kernels()), strict=True):
        assert (ours - expected).norm() < 5e-2 * expected.norm()
