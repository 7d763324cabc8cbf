"""Exact mode's leaves give the same bits at every tensor size, and the same values as one whole layer."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from packtrain_models.adapters import projections, with_lora
from packtrain_models.batch_builder import build_batch
from packtrain_models.devices import alignment
from packtrain_models.layers.execution import Execution
from packtrain_models.layers.sum_tree import add_up, subtrees_of
from packtrain_models.registry import read_config
from tests.support.ranks_in_turn import GRID, differences, loss_and_gradients
from tests.support.tiny_models import MODELS


@pytest.fixture(autouse=True)
def as_in_an_exact_rank():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    alignment.require_alignment(64)
    yield
    alignment.require_alignment(0)
    torch.set_num_threads(threads)


@pytest.fixture
def batch():
    positions = torch.cat([torch.arange(length) for length in (17, 1, 23)])[None]
    tokens = torch.randint(263, (2, *positions.shape), generator=torch.Generator().manual_seed(0))
    return build_batch(*tokens, positions, multiple=6)


@given(st.integers(1, 8), st.integers(1, 8))
def test_the_ranks_subtrees_add_up_to_the_tree_of_one_rank(ranks, per_rank):
    leaves = ranks * per_rank

    def written(node, known=()):
        return add_up(node, known, lambda part: written(part) if len(part) > 1 else part[0], lambda a, b: (a, b))

    nodes = [node for rank in range(ranks) for node in subtrees_of(leaves, ranks, rank)]
    assert [leaf for node in nodes for leaf in node] == list(range(leaves))
    assert written(range(leaves), nodes) == written(range(leaves))
    assert len(nodes) == ranks or leaves.bit_count() > 1


@pytest.mark.parametrize("name", ["smollm2", "biased", "olmo2", "qwen2_moe"])
def test_six_leaves_have_one_result_on_one_two_three_and_six_ranks(name, batch):
    config = read_config(MODELS[name] | {"num_hidden_layers": 2})
    found = differences(config, Execution(dtype=torch.bfloat16), batch, leaves=6)
    assert list(found.values()) == [[]] * 6


def test_another_number_of_leaves_gives_other_bits_and_the_same_values(batch):
    config = read_config(MODELS["qwen3_moe"])
    config = with_lora(config, projections(config)[::2], 3, 2.0, in_full=list(config.parameters)[::2])
    (loss, whole), (loss_in_leaves, in_leaves) = (loss_and_gradients(config, Execution(), batch, n, 1) for n in (1, 6))
    assert loss_in_leaves == pytest.approx(loss, rel=1e-6)
    assert any(not gradient.equal(in_leaves[name]) for name, gradient in whole.items())
    for name, gradient in whole.items():
        torch.testing.assert_close(in_leaves[name] / GRID, gradient / GRID, rtol=1e-4, atol=1e-5)


def test_a_matrix_is_copied_only_if_it_is_not_aligned():
    values = torch.arange(40.0)
    moved = alignment.aligned(values[3:38].view(5, 7).T)
    assert alignment.aligned(values) is values
    assert (moved.data_ptr() % 64, moved.stride(), moved.tolist()) == (0, (1, 7), values[3:38].view(5, 7).T.tolist())
