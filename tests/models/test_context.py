"""The arithmetic of long samples, without processes."""

import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.context_designs import mixture, work_by_rank
from packtrain_models.context.cutting import Cutting
from packtrain_models.context.routes import Routes
from packtrain_models.devices.sizes import CPU
from packtrain_models.layers.rope import rope_angles
from packtrain_models.parts.rope import Rope
from tests.support.packed_attention import attend, documents


@pytest.mark.parametrize(("tiles", "window"), [(1, None), (3, None), (1, 1000), (3, 1000)])
def test_the_work_and_the_tokens_are_even_for_any_mixture_of_lengths(tiles, window):
    for seed in range(30):
        lengths = mixture(seed, 32771)
        cutting = Cutting(lengths, 8, tiles, [window] if window else [])
        for work in (work_by_rank(cutting, lengths, window), work_by_rank(cutting, lengths, 1)):
            assert work.max() <= 1.05 * work.mean(), seed


def test_the_last_tile_of_the_longest_sample_meets_each_key_once():
    cutting = Cutting([1 << 24], 32, 32)
    near, far = Routes(cutting, 1, 1 << 17).of(31, None, torch.device("cpu"))
    assert max(near.segments.keys) + sum(sum(each.incoming) for each in far) == 1 << 24
    assert {each.queries for each in far} == {sum(near.segments.queries)} == {1 << 14}


def test_rotary_angles_are_accurate_at_position_4_million():
    batch = documents(4_000_001)
    cos, sin = rope_angles(Rope(8, 500000.0), batch.map(lambda each: each[-1:]))
    angles = [4e6 / 500000 ** (n / 4) for n in range(4)]
    assert cos.flatten().tolist() == pytest.approx([math.cos(each) for each in angles], abs=1e-6)
    assert sin.flatten().tolist() == pytest.approx([math.sin(each) for each in angles], abs=1e-6)


class _Largest(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


def test_a_window_needs_no_mask_of_the_whole_document(monkeypatch):
    torch.manual_seed(0)
    qkv = [torch.randn(3137, heads, 4, requires_grad=True) for heads in (2, 1, 1)]
    grad, results, sizes = torch.randn(3137, 2, 4), [], []
    for longest in (CPU.longest_masked, 1 << 30):
        monkeypatch.setattr(CPU, "longest_masked", longest)
        with _Largest() as largest:
            out = attend(*qkv, documents(3001, 5, 131), 97)
            results.append((out, *torch.autograd.grad(out, qkv, grad)))
        sizes.append(largest.size)
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)
    assert sizes[0] < 3001**2 / 20 < 3001**2 <= sizes[1]
