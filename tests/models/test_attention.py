import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel

from packtrain_models.devices.cuda import attention
from packtrain_models.devices.cuda.attention import flash_attend
from packtrain_models.devices.fast_paths import NEWER_FLASH, PLAIN, FastPath, offered_by_a_gpu
from packtrain_models.devices.sizes import CPU
from packtrain_models.layers.gates import GatedActivation
from packtrain_models.layers.kernels import Kernels
from packtrain_models.layers.loss import LOGIT_GRADIENT
from packtrain_models.layers.rope import ROTATE
from tests.support.packed_attention import attend, documents


@pytest.mark.parametrize("lengths", [(131, 131, 1), (389, 128)])
def test_attention_in_bands_matches_the_fused_kernel(lengths, monkeypatch):
    torch.manual_seed(0)
    qkv = [torch.randn(sum(lengths), heads, 10, requires_grad=True) for heads in (6, 2, 2)]
    grad, results = torch.randn(sum(lengths), 6, 10), []
    for longest in (1024, 0):
        monkeypatch.setattr(CPU, "longest_banded", longest)
        out = attend(*qkv, documents(*lengths), None)
        results.append((out, *torch.autograd.grad(out, qkv, grad)))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


def test_the_flash_call_fits_torchs_operator_forward_and_backward():
    batch = documents(5, 11)
    with FakeTensorMode(allow_non_fake_inputs=True):
        q, k, v = (torch.empty(16, heads, 8, dtype=torch.bfloat16, requires_grad=True) for heads in (4, 2, 2))
        out = flash_attend(q, k, v, batch.segments, window=4, scale=0.1)
        out.sum().backward()
    assert (out.shape, k.grad.shape) == (q.shape, k.shape)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("window", [None, 7])
def test_flash_attention_matches_the_cpu(window):
    batch = documents(5, 131, 1, 64)
    qkv = [torch.randn(201, heads, 64).half() for heads in (6, 2, 2)]
    on_gpu = attend(*(x.cuda() for x in qkv), batch.to(torch.device("cuda")), window)
    torch.testing.assert_close(
        on_gpu.cpu().float(), attend(*(x.float() for x in qkv), batch, window), atol=5e-3, rtol=0
    )


@pytest.mark.parametrize(
    ("major", "head_dim", "lengths", "window", "kernel"),
    [
        (9, 128, (4096, 4096), None, "cudnn"),
        (9, 128, (4096, 4096), 4096, "cudnn"),
        (9, 128, (4096, 4096), 1024, "flash"),
        (9, 128, (4000, 96), None, "flash"),
        (9, 128, (77,), None, "flash"),
        (8, 128, (4096,), None, "flash"),
        (9, 6, (4096,), None, "general"),
        (7, 128, (4096,), None, "general"),
    ],
)
def test_the_kernel_follows_the_card_and_the_batch(major, head_dim, lengths, window, kernel):
    without_packages = offered_by_a_gpu(major, "bf16").difference(NEWER_FLASH)
    assert attention.choose_kernel(without_packages, head_dim, lengths, window) == kernel


def test_flash_attention_3_goes_before_cudnn_and_a_kernel_that_has_failed_is_not_chosen():
    assert attention.choose_kernel(offered_by_a_gpu(9, "bf16"), 128, (4096, 4096), None) == "flash"
    assert attention.choose_kernel(frozenset({FastPath.CUDNN}), 128, (4000, 96), None) == "general"


def test_a_model_that_calls_torchs_attention_itself_does_not_get_cudnn():
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.MATH]):  # which restores the setting afterwards
        attention.use(PLAIN)
        assert not torch.backends.cuda.cudnn_sdp_enabled()


def test_the_call_for_cudnn_keeps_documents_apart():
    qkv = [torch.randn(3 * 17, heads, 8) for heads in (6, 2, 2)]
    torch.testing.assert_close(attention.cudnn_attend(*qkv, 3, None), attend(*qkv, documents(17, 17, 17), None))


def test_without_a_compiler_kernels_run_as_written_and_say_so_once():
    x, warnings = torch.randn(5, 14), []
    with torch._inductor.config.patch({"cpp.cxx": (None, "/no/such/compiler"), "force_disable_caches": True}):
        kernels = Kernels.compiled(warnings.append)
        compiled, plain = (GatedActivation("silu", each) for each in (kernels, Kernels()))
        assert all(torch.equal(compiled(x), plain(x)) for _ in range(2))
    assert ["C++ compiler" in warning for warning in warnings] == [True]


@pytest.mark.parametrize("fault", ["raises", "is wrong"])
@pytest.mark.parametrize("kernel", [ROTATE, LOGIT_GRADIENT], ids=["with a result", "in place"])
def test_a_compiled_kernel_that_fails_is_replaced_by_the_function_as_written(kernel, fault):
    def backend(graph, _):
        def run(*inputs):
            results = graph(*inputs)
            if fault == "raises":
                raise RuntimeError("an illegal instruction")
            for each in results or [each for each in inputs if torch.is_tensor(each) and each.ndim == 2]:
                each.mul_(1.2)
            return results

        return run

    def result_with(kernels):
        torch.manual_seed(0)
        if kernel is ROTATE:
            return kernels.run(kernel, torch.randn(101, 3, 6), *torch.randn(2, 101, 1, 3))
        logits = torch.randn(101, 7)
        kernels.run(kernel, logits, logits.logsumexp(1), torch.ones(101), torch.arange(101) % 7, torch.ones(101).bool())
        return logits

    torch._dynamo.reset()
    warnings = []
    kernels = Kernels.compiled(warnings.append, backend)
    assert all(result_with(kernels).equal(result_with(Kernels())) for _ in range(2))
    assert [("illegal" if fault == "raises" else "by 20%") in each for each in warnings] == [True]
