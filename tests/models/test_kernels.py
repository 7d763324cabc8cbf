"""The forms that the compiler sees, and the model on a device that is not here."""

import dataclasses

import pytest
import torch
from torch._subclasses import FakeTensorMode

from packtrain_models import attention
from packtrain_models.batch import TokenBatch
from packtrain_models.config import ModelConfig
from packtrain_models.kernels import Kernels
from packtrain_models.layers import Execution
from packtrain_models.llama import Llama
from packtrain_models.presets import PRESETS
from packtrain_models.weights import RandomWeights, load_weights
from tests.conftest import ODD_LLAMA

IDS = torch.randint(257, (2, 37), generator=torch.Generator().manual_seed(0))
BATCH = TokenBatch.from_rows(IDS, IDS.roll(1), (torch.arange(37) % 23).expand(2, -1))


def loss_and_gradients(config, kernels, device="cpu", dtype=torch.float32):
    with torch.device(device):
        model = Llama(config, Execution(kernels=kernels, dtype=dtype))
    load_weights(model, RandomWeights(config, 0))
    (loss := model(BATCH.to(torch.device(device))) / IDS.numel()).backward()
    return [each.float().cpu() for each in (loss, *(parameter.grad for parameter in model.parameters()))]


def test_each_kernel_traces_whole_and_gives_what_it_gives_uncompiled():
    functions = {each.name: each.default for each in dataclasses.fields(Kernels) if callable(each.default)}
    traced = {
        name: torch.compile(each, backend="eager", fullgraph=True, dynamic=True) for name, each in functions.items()
    }
    config = ModelConfig.from_hf(ODD_LLAMA)
    torch.testing.assert_close(
        loss_and_gradients(config, Kernels(fused=True, **traced)), loss_and_gradients(config, Kernels())
    )


@pytest.mark.parametrize("fused", [False, True])
def test_a_step_off_the_cpu_never_reads_a_value_on_the_host(fused, monkeypatch):
    """Fake tensors refuse any such read, which on a GPU would be a wait. Llama 3.2 1B's shape, in bf16."""
    monkeypatch.setattr(attention, "_has_flash", lambda _: True)
    config = ModelConfig.from_hf(PRESETS["llama3.2-1b"] | {"num_hidden_layers": 1})
    ids = torch.zeros(3, 4096, dtype=torch.int64)
    batch = TokenBatch.from_rows(ids, ids, torch.arange(4096).expand(3, -1))
    tensors = {name: value.to("meta") for name, value in vars(batch).items() if isinstance(value, torch.Tensor)}
    with FakeTensorMode(allow_non_fake_inputs=True), torch.device("meta"):
        model = Llama(config, Execution(kernels=Kernels(fused=fused), dtype=torch.bfloat16))
        for _ in range(2):
            model(dataclasses.replace(batch, **tensors)).backward()
    assert all((each.grad.shape, each.grad.dtype) == (each.shape, torch.bfloat16) for each in model.parameters())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_compiled_bf16_on_a_gpu_follows_fp32_on_the_cpu():
    config = ModelConfig.from_hf(PRESETS["tiny"])
    on_gpu = loss_and_gradients(config, Kernels.compiled(), "cuda", torch.bfloat16)
    for ours, expected in zip(on_gpu, loss_and_gradients(config, Kernels()), strict=True):
        assert (ours - expected).norm() < 5e-2 * expected.norm()
