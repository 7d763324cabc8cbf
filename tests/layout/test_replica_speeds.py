"""Estimating the replicas' speeds, and dealing rows by them."""

import itertools
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from packtrain.layout.dealing import micro_batches_by_speed
from packtrain.layout.ranks import Layout
from packtrain.layout.replica_speeds import SpeedEstimate
from packtrain.layout.step_dealing import deal_step

SPEEDS = st.lists(st.sampled_from([1.0, 0.9, 0.5, 0.31, 0.02]), min_size=2, max_size=7).map(tuple)


def follow(estimate, speeds, iterations, noise=0.0, seconds=1.0):
    """Return the estimate after each of these iterations."""
    draw, history = random.Random(len(speeds)), []
    for _ in range(iterations):
        paces = [draw.lognormvariate(0, noise) / speed for speed in speeds]
        shares = estimate.speeds or [1] * len(speeds)
        estimate.add(paces, [pace * share for pace, share in zip(paces, shares, strict=True)], seconds)
        history.append(estimate.speeds)
    return history


@pytest.mark.parametrize("replicas", [2, 7, 256])
def test_equal_replicas_stay_equal_through_noise_and_outliers(replicas):
    estimate = SpeedEstimate()
    for _ in range(40):
        history = follow(estimate, [1.0] * replicas, 10, noise=0.03)
        assert set(history + follow(estimate, [0.2] + [1.0] * (replicas - 1), 1)) == {()}


def test_a_slow_replica_is_found_held_steady_and_let_go():
    estimate = SpeedEstimate()
    history = follow(estimate, [1, 0.5, 1], 200, noise=0.01)
    assert history[:3] == [()] * 3 and len(set(history[3:])) == 1
    assert history[-1] == pytest.approx((1, 0.5, 1), abs=0.02)
    assert follow(estimate, [1, 0.25, 1], 4)[-1] == (1, 0.25, 1)
    assert follow(estimate, [1, 0.95, 1], 4)[-1] == ()


def test_iterations_that_are_too_short_to_time_change_nothing():
    assert set(follow(SpeedEstimate(), [1, 0.5], 1000, seconds=0.01)) == {()}


def test_a_replica_without_work_is_not_taken_for_a_fast_or_a_slow_one():
    estimate = SpeedEstimate()
    for _ in range(8):
        estimate.add([3.0, 0.0, 3.0], [6.0, 0.0, 6.0], 1.0)
    assert estimate.speeds == ()


@pytest.mark.parametrize("fixed_cost", [0, 0.5, 3, 100])
@pytest.mark.parametrize(("size", "replicas"), [(3, 2), (7, 4), (11, 7), (23, 3)])
def test_a_replica_is_not_taken_for_slow_because_it_has_fewer_rows(size, replicas, fixed_cost):
    """A pass takes one second for each row, and `fixed_cost` more. For a while, the first replica is really slow."""
    estimate = SpeedEstimate()

    def settle(first_speed):
        for _ in range(60):
            speeds = estimate.speeds or (1.0,) * replicas
            deal = [micro_batches_by_speed(size, speeds, replica, size, 1, False, False) for replica in range(replicas)]
            even = [len(range(replica, size, replicas)) for replica in range(replicas)]
            rows = [sum(map(len, share)) for share in deal] if deal[0] else even
            durations = [count + fixed_cost for count in rows]
            durations[0] /= first_speed
            estimate.add([time / count for time, count in zip(durations, rows, strict=True)], durations, 1.0)
        return estimate.speeds

    assert settle(1) == ()
    first, *others = settle(0.25)
    assert first < 0.5 and min(others) == 1


@pytest.mark.parametrize(
    ("micro", "exact", "in_lockstep", "sizes"),
    [
        (3, False, False, [[3, 3, 2], [3, 1]]),
        (2, True, False, [[2, 2, 2, 2], [2, 2]]),
        (2, False, True, [[2, 2, 2, 2], [1, 1, 1, 1]]),
        (1, False, True, None),  # each micro-batch in which the slow replica has a row takes as long as before
        (2, True, True, None),
    ],
)
def test_a_replica_at_half_speed_gets_half_as_many_rows_where_that_helps(micro, exact, in_lockstep, sizes):
    shares = [micro_batches_by_speed(12, (1.0, 0.5), replica, micro, 1, exact, in_lockstep) for replica in range(2)]
    assert (shares[0] and [list(map(len, share)) for share in shares]) == sizes


@given(st.integers(1, 400), SPEEDS, st.integers(1, 5), st.integers(1, 3), st.booleans(), st.booleans(), st.booleans())
def test_each_row_of_the_corpus_is_dealt_once(size, speeds, micro, stages, exact, in_lockstep, by_cost):
    costs = random.Random(size).choices(range(1, 99), k=size)
    costs_of = (lambda rows: costs[rows.start : rows.stop]) if by_cost else None
    shares = [
        micro_batches_by_speed(size, speeds, replica, micro, stages, exact, in_lockstep, costs_of)
        for replica in range(len(speeds))
    ]
    if shares[0] is None:
        assert not any(shares)
        return
    batches = list(itertools.chain(*shares))
    assert sorted(itertools.chain(*batches)) == list(range(size))
    assert max(map(len, batches)) <= micro and all(any(share) for share in shares)
    assert not in_lockstep or len(set(map(len, shares))) == 1
    assert not exact or sorted(batches) == [list(range(size)[at : at + micro]) for at in range(0, size, micro)]


@pytest.mark.parametrize("size", [7, 13, 23])
def test_no_other_numbers_of_rows_are_faster(size):
    speeds = (1.0, 0.31, 0.6)

    def time_of(counts):
        return max(count / speed for count, speed in zip(counts, speeds, strict=True))

    ours = [len(micro_batches_by_speed(size, speeds, replica, 1, 1, False, False)) for replica in range(3)]
    every = (counts for counts in itertools.product(range(1, size), repeat=3) if sum(counts) == size)
    assert time_of(ours) == min(map(time_of, every))


@given(st.lists(st.integers(1, 37), min_size=1, max_size=60), SPEEDS, st.booleans(), st.booleans())
def test_a_steps_samples_come_once_and_never_take_longer_than_dealt_evenly(lengths, speeds, exact, in_lockstep):
    arguments = lengths, lengths, 41, Layout(1, 1, len(speeds)), exact, in_lockstep
    shares, even = deal_step(*arguments, speeds), deal_step(*arguments)
    assert sorted(sample for share in shares for batch in share for sample in batch) == list(range(len(lengths)))
    assert max(sum(lengths[sample] for sample in batch) for share in shares for batch in share) <= 41
    assert not in_lockstep or len(set(map(len, shares))) == 1
    assert not exact or sorted(filter(None, itertools.chain(*shares))) == sorted(filter(None, itertools.chain(*even)))

    def time_of(deal):
        loads = (sum(lengths[sample] for batch in share for sample in batch) for share in deal)
        return max(load / speed for load, speed in zip(loads, speeds, strict=True))

    assert in_lockstep or time_of(shares) <= time_of(even)


@pytest.mark.parametrize(("exact", "in_lockstep"), [(False, False), (True, False), (False, True)])
def test_a_replica_at_half_speed_gets_a_third_of_a_step(exact, in_lockstep):
    shares = deal_step([10] * 24, [10] * 24, 41, Layout(1, 1, 2), exact, in_lockstep, (1.0, 0.5))
    assert [sum(map(len, share)) for share in shares] == [16, 8]
