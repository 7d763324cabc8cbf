"""The values of the GPU's fast paths, as far as a CPU can compute them."""

import itertools
import os
import subprocess
import sys

import pytest
import torch

from packtrain_models.devices.cuda import capped_attention
from packtrain_models.devices.fast_paths import PLAIN, FastPath
from packtrain_models.devices.segments import Scores, Segments, merge_
from tests.support.interpreted_kernels import grouped_errors


@pytest.mark.slow
def test_the_triton_kernels_give_plain_torchs_values_and_tune_themselves_without_timing():
    command = [sys.executable, "-m", "tests.support.interpreted_kernels", "grouped", "autotuning"]
    done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert (done.returncode, done.stdout.count("\n")) == (0, 2), done.stderr[-3000:]


@pytest.mark.parametrize("fast_paths", [PLAIN, frozenset({FastPath.TORCH_GROUPED})], ids=["plain", "torch's"])
@pytest.mark.parametrize(("outputs", "inputs"), list(itertools.product((1, 3, 8, 61), repeat=2)))
def test_the_other_grouped_products_take_any_sizes_down_to_a_lora_rank_of_one(fast_paths, outputs, inputs):
    torch.manual_seed(0)
    for counts in ((13, 0, 1, 7), (0, 1), (5,)):
        assert max(grouped_errors(fast_paths, counts, outputs, inputs, torch.float32)) < 1e-5


def segments_of(queries, keys):
    return Segments(queries, keys, *(torch.tensor([0, *each]).cumsum(0).int() for each in (queries, keys)))


def plain_mask(queries, keys, window):
    def of_one(count, seen):
        behind = torch.arange(seen - count, seen)[:, None] - torch.arange(seen)
        return (behind >= 0) & (behind < (window or seen))

    return torch.block_diag(*map(of_one, queries, keys))


SEGMENTS = [((131, 1, 523, 77),) * 2, ((101, 300, 2), (401, 300, 619)), ((5,), (5,))]


@pytest.mark.parametrize("window", [None, 97, 300])
@pytest.mark.parametrize(("queries", "keys"), SEGMENTS)
def test_flex_attention_is_told_of_every_block_that_a_query_sees_and_masks_all_that_are_not_whole(
    queries, keys, window
):
    seen = capped_attention.keys_seen(sum(queries), sum(keys), segments_of(queries, keys), window, torch.zeros(1))
    mask = plain_mask(queries, keys, window)
    blocks = [row.split(capped_attention.BLOCK, 1) for row in mask.split(capped_attention.BLOCK)]
    is_seen = torch.tensor([[each.any() for each in row] for row in blocks])
    is_whole = torch.tensor(
        [[each.all() and each.shape[1] == capped_attention.BLOCK for each in row] for row in blocks]
    )
    lists = [each[0, 0] for each in capped_attention.block_lists(seen, sum(keys))]
    masked, whole, masked_by_keys, whole_by_keys = (
        torch.zeros(numbers.shape)
        .scatter_(1, numbers.long(), (torch.arange(numbers.shape[1]) < counts[:, None]).float())
        .bool()
        for counts, numbers in zip(lists[::2], lists[1::2], strict=True)
    )
    assert whole.equal(is_whole) and masked_by_keys.equal(masked.T) and whole_by_keys.equal(whole.T)
    assert not (masked & whole).any() and (masked | whole)[is_seen].all()
    # Where one block of queries spans two segments, the unseen keys between them are listed too, and masked.
    assert (masked | whole).equal(is_seen) or queries != keys


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize(("queries", "keys"), SEGMENTS[1:])
def test_capped_attention_over_two_parts_of_the_keys_has_the_values_and_gradients_of_one_softmax(
    queries, keys, monkeypatch
):
    """FlexAttention runs uncompiled here, with the same score and mask functions."""
    monkeypatch.setattr(capped_attention, "compiled_flex", lambda: capped_attention.flex)
    monkeypatch.setattr("torch.nn.attention.flex_attention._validate_device", lambda *_: None)
    torch.manual_seed(0)
    q, grad = torch.randn(2, sum(queries), 6, 16)
    near, far = (torch.randn(2, count, 2, 16) for count in (sum(keys), 59))
    kernel, scores = capped_attention.CappedAttention(), Scores(0.3, 97, 1.5)
    parts = (near, segments_of(queries, keys)), (far, None)
    (out, lse), other = (kernel.forward(q, *own, segments, scores) for own, segments in parts)
    merge_(out, lse, *other)
    terms = [kernel.backward(grad, out, lse, q, *own, segments, scores) for own, segments in parts]

    wide = [each.double().requires_grad_() for each in (q, *torch.cat((near, far), 1))]
    k, v = (each.repeat_interleave(3, 1) for each in wide[1:])
    mask = torch.nn.functional.pad(plain_mask(queries, keys, 97), (0, 59), value=True)
    capped = 1.5 * torch.tanh(0.3 * torch.einsum("qhd,khd->hqk", wide[0], k) / 1.5)
    expected = torch.einsum("hqk,khd->qhd", capped.masked_fill(~mask, -torch.inf).softmax(-1), v)
    ours = [out, terms[0][0] + terms[1][0], *(torch.cat((terms[0][n], terms[1][n])) for n in (1, 2))]
    torch.testing.assert_close(ours, [each.float() for each in (expected, *torch.autograd.grad(expected, wide, grad))])
