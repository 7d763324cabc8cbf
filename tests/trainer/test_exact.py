"""With `train.exact`, the bits do not depend on the layout."""

import itertools
import math
from dataclasses import replace
from fractions import Fraction

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from packtrain import InputError
from packtrain.layout.dealing import rows_differ_in_cost
from packtrain.layout.ranks import Layout, dealt_micro_batches
from packtrain.plugins.optimizers import AdamW, TensorState, UpdateSettings
from packtrain.trainer.engine.stretches import in_whole_vectors, part_of
from packtrain.trainer.exact.cross_check import Fingerprints, check_interval, judge
from packtrain.trainer.exact.norm import SquaredNorm
from packtrain.trainer.exact.sums import digits_of, values_of
from packtrain_models.devices.sizes import CPU, CUDA
from tests.support.bare import weights_of
from tests.support.bare_trainer import BareTrainer
from tests.support.exact_runs import EXACT, bits
from tests.support.rollouts import rollouts

TIED = {"model__config__tie_word_embeddings": True}


@pytest.mark.parametrize(
    ("settings", "layouts"),
    [
        pytest.param(
            {"data__validation": 0.1},
            [{"data": 3}, {"data": 2, "zero": 0}, {"data": 5, "zero": 2}],
            marks=pytest.mark.slow,
        ),
        ({"train__precision": "fp32", "phases": [{"start": 5, "set": {"batch.global_size": 11}}]}, [{"data": 3}]),
        ({"train__exact_tensor": 4, **TIED}, [{"tensor": 2, "sequence": True, "data": 2, "zero": 3}]),
        pytest.param({"train__precision": "fp16", **TIED}, [{"pipeline": 2, "data": 3}], marks=pytest.mark.slow),
    ],
    ids=["bf16", "fp32 with a phase", "tensor", "pipeline"],
)
def test_a_run_that_changes_its_layout_midway_has_the_bits_of_one_rank(bare, make_recipe, settings, layouts):
    alone = bare.train(make_recipe(**EXACT | settings, checkpoint__every=2))
    for layout in layouts:
        recipe = make_recipe(**EXACT | settings).override({f"parallel.{key}": each for key, each in layout.items()})
        other = bare.train(recipe, alone.checkpoints[2])
        assert bits(other) == bits(alone, 2)
        assert other.checkpoints[6].state_digest == alone["digest"][-1]
        for kind in ("weight", "exp_avg", "exp_avg_sq"):
            ours, theirs = (weights_of(each.checkpoints[6], kind) for each in (alone, other))
            torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert len(set(alone["digest"])) > 3


def test_without_it_the_same_comparison_fails(bare, make_recipe):
    one, three = (bare.train(make_recipe(**EXACT | {"train__exact": False}, parallel__data=n)) for n in (1, 3))
    assert one["loss"] != three["loss"]


@pytest.mark.slow
def test_lora_and_dpo_are_exact_too(bare, make_recipe, odd_llama, preferences):
    settings = {"model": {"source": odd_llama, "tokenizer": "bytes"}, "lora": {"rank": 3}, "objective": "dpo"}
    settings |= {"data": {"sources": preferences, "seq_len": 90}}
    one, three = (bare.train(make_recipe(**EXACT, **settings, parallel__data=n)) for n in (1, 3))
    assert bits(one) == bits(three)


@pytest.mark.slow
def test_a_ranks_threads_change_nothing(bare, make_recipe):
    wide = {"model__config__intermediate_size": 1201, "data__seq_len": 301, "train__precision": "fp32"}
    one, two = (
        bare.train(make_recipe(**EXACT | wide | {"train__iterations": 2}), entry=f"tests.support.entries:{name}")
        for name in ("on_one_thread", "on_two_threads")
    )
    assert bits(one) == bits(two)


def test_a_gradient_that_is_not_finite_skips_its_iteration(bare, make_recipe):
    result = bare.train(make_recipe(**EXACT, parallel__data=2), entry="tests.support.entries:nan_on_one_rank")
    assert result["skipped"] == [False, False, True, False, False, False]
    assert result["digest"][1] == result["digest"][2] != result["digest"][3]


def test_a_grid_that_would_overflow_or_lose_digits_is_not_used(bare, make_recipe):
    settings = EXACT | {"train__precision": "fp32", "train__iterations": 3}
    usual = bare.train(make_recipe(**settings, checkpoint__every=2))
    start, moments = usual.checkpoints[2], weights_of(usual.checkpoints[3], "exp_avg")
    for exponent in (100, 5):
        state = replace(start.state, progress=replace(start.state.progress, grid_exponent=exponent))
        result = bare.train(make_recipe(**settings), replace(start, state=state))
        torch.testing.assert_close(weights_of(result.checkpoints[3], "exp_avg"), moments, rtol=1e-6, atol=1e-15)


def test_compiled_kernels_are_refused_by_name(make_recipe):
    with pytest.raises(InputError, match=r"train.exact cannot be had with train.compile"):
        make_recipe(train__exact=True, train__compile=True)


def test_a_row_has_one_score_whatever_is_scored_with_it_and_wherever(bare, make_recipe):
    rows = [{"input_ids": row["input_ids"]} for row in rollouts(0, 7, longest=17)]
    recipe = make_recipe(**EXACT | {"train__precision": "fp32"}, train__exact_tensor=2, data__sources=[])
    with BareTrainer(bare, recipe) as trainer:
        together = trainer.score(rows)
        apart = [trainer.score([row])[0] for row in rows]
    with BareTrainer(bare, recipe.override({"parallel.tensor": 2})) as trainer:
        among_others = trainer.score(rows[::-2])
    assert list(map(list, together)) == list(map(list, apart))
    assert list(map(list, together[::-2])) == list(map(list, among_others))


@given(st.lists(st.integers(-(2**62) + 2**40, 2**62 - 2**40), min_size=1, max_size=40), st.integers(1, 41))
def test_the_squared_norm_is_the_same_however_its_values_are_divided(integers, cut):
    values = torch.tensor([2**52, *integers]).float()

    def squared_norm(by_rank, chunk_size):
        norm, terms = SquaredNorm(chunk_size, values.device), 0
        for of_rank in by_rank:
            for chunk in of_rank.split(7):
                norm.add(chunk)
            terms = terms + norm.take_terms()
        return norm.value_of(terms.tolist())

    for chunk_size in (CPU.exact_at_once, CUDA.exact_at_once):
        whole = squared_norm([values], chunk_size)
        assert whole == squared_norm([values[cut:].flip(0), values[:0], values[:cut]], chunk_size)
        assert whole == pytest.approx(sum(int(value) ** 2 for value in values.tolist()), rel=2.0**-23)


def test_an_update_has_the_same_bits_wherever_its_elements_are_cut():
    def updated(cuts):
        weight, gradient, *slots = torch.rand(4, 1009, generator=torch.Generator().manual_seed(0))
        whole = TensorState(weight, gradient, dict(zip(("exp_avg", "exp_avg_sq"), slots, strict=True)))
        parts = [part_of(whole, slice(*bounds)) for bounds in itertools.pairwise([0, *cuts, 1009])]
        with in_whole_vectors(parts) as states:
            AdamW().update_partitions(states, UpdateSettings(3, 0.1, 0.1, (0.9, 0.95), 1e-8, 7.0))
        return torch.stack((weight, *slots))

    assert updated([]).equal(updated(range(7, 1009, 7))) and updated([]).equal(updated([1, 64, 331]))
    assert (updated([]) != torch.rand(4, 1009, generator=torch.Generator().manual_seed(0))[[0, 2, 3]]).all()


@given(st.integers(1, 40), st.integers(1, 9), st.integers(1, 7))
def test_the_micro_batches_are_the_same_at_any_replica_count(size, replicas, micro):
    shares = [dealt_micro_batches(size, replicas, replica, micro) for replica in range(replicas)]
    assert [each for share in shares for each in share if each] == dealt_micro_batches(size, 1, 0, micro)
    assert len(set(map(len, shares))) == 1


@given(st.lists(st.floats(-(2.0**30), 2.0**30, width=32), min_size=1, max_size=30))
def test_digits_add_up_without_rounding(values):
    (total,) = values_of(digits_of(torch.tensor(values), summed=True).tolist())
    assert total == pytest.approx(float(sum(map(Fraction, values))), rel=1e-15, abs=2.0**-95)
    assert values_of(digits_of(torch.tensor(values[::-1])).sum(0).tolist()) == [total]
    assert math.isnan(*values_of(digits_of(torch.tensor([*values, math.inf]), summed=True).tolist()))


def answers(text):
    """Each word is a rank's output, its gradient and its node."""
    return [Fingerprints(*word) for word in text.split()]


@pytest.mark.parametrize(
    ("text", "layout", "wrong"),
    [
        ("00a 11b 00c", Layout(1, 1, 3), 1),
        ("00a 00a 01a", Layout(1, 1, 3), 2),
        ("11a 11a 11a 00b 00c", Layout(1, 1, 5), 0),  # the replicas of one node do not outvote two nodes
        ("00a 00b 01c 11d 00e 00f", Layout(1, 2, 3), 3),  # its wrong output also spoilt the first stage's gradient
        ("00a 00b 11c 11d 00e 00f", Layout(1, 2, 3), 2),
        ("00a 00b 01c 01d 00e 00f", Layout(1, 2, 3), 3),
        ("00a 11b", Layout(1, 1, 2), None),
        ("00a 00a 11b", Layout(1, 1, 3), None),
    ],
)
def test_the_rank_that_computes_wrongly_is_told(text, layout, wrong):
    message, rank = judge(answers(text), layout)
    assert rank == wrong
    assert wrong is not None or ("node a" in message and "node b" in message)
    assert judge([Fingerprints(0, 0, each.node) for each in answers(text)], layout) is None


def test_checks_keep_to_their_budget():
    assert [check_interval(0.01, *each) for each in ((1, 1), (8, 1), (29, 4), (500, 1))] == [100, 13, 13, 1]


@pytest.mark.slow
def test_neither_the_schedule_nor_the_deal_changes_a_bit(bare, make_recipe):
    settings = EXACT | TIED | {"model__config__num_hidden_layers": 3, "batch": {"global_size": 11, "micro_size": 1}}
    recipe = make_recipe(**settings | {"train__iterations": 3}, parallel={"pipeline": 3, "data": 2})
    tuned = bare.train(recipe, entry="tests.support.entries:reports_its_schedule")
    plain = recipe.override({"parallel.schedule": "1f1b", "run.dir": f"{recipe.run.dir}-plain"})
    plain = bare.train(plain, entry="tests.support.entries:deals_in_order")
    assert bits(tuned) == bits(plain)
    assert rows_differ_in_cost(tuned.prepared.config, recipe.data.seq_len)
    passes = dict(each for each in tuned.others if type(each) is tuple)
    assert [passes[rank] for rank in range(3)] == ["FFFBFBFBFBBB", "FFBWFBWFBWFBFBWBWW", "FBWFBWFBWFBFBFBWWW"]
