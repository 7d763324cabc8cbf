"""With `train.exact`, the bits do not depend on the replica count."""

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
from packtrain.trainer.exact.cross_check import Fingerprints, check_interval, judge
from packtrain.trainer.exact.sums import digits_of, values_of
from tests.support.bare import weights_of
from tests.support.exact_runs import EXACT, bits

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
        ({"parallel": {"tensor": 2, "sequence": True}}, [{"data": 2}]),
        pytest.param(
            {"parallel": {"pipeline": 2}, "train__precision": "fp16", **TIED}, [{"data": 3}], marks=pytest.mark.slow
        ),
    ],
    ids=["bf16", "fp32 with a phase", "tensor", "pipeline"],
)
def test_a_run_that_changes_its_replicas_midway_has_the_bits_of_one_replica(bare, make_recipe, settings, layouts):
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


@pytest.mark.parametrize(("key", "value"), [("parallel.zero", 3), ("train.compile", True)])
def test_what_cannot_be_exact_is_refused_by_name(make_recipe, key, value):
    with pytest.raises(InputError, match=f"train.exact cannot be had with {key}"):
        make_recipe(train__exact=True).override({key: value})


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
