"""Dealing a step whose samples share prefixes."""

import itertools
import random

import numpy as np
import pytest

from packtrain.layout.prefix_groups import PrefixGroups
from packtrain.layout.ranks import Layout
from packtrain.layout.step_dealing import deal_step
from packtrain_models.forest import sort_sequences
from tests.support.forests import random_forest


def sorted_sequences(sequences):
    return sort_sequences(np.array([*itertools.chain(*sequences)]), list(map(len, sequences)), 0)


def computed(sequences, numbers):
    chosen = [sequences[number] for number in numbers]
    return sum(map(len, chosen)) - sum(sorted_sequences(chosen).shared)


def dealt(sequences, room, replicas, stages=1, exact=False):
    lengths = list(map(len, sequences))
    groups = PrefixGroups(sorted_sequences(sequences), lengths, lengths, int)
    return groups.deal(room, Layout(1, stages, replicas), exact, False, ())


def rollouts(prompts, answers):
    """Return shuffled answers of 128 tokens to prompts of 1,024, all of which begin with one system prompt."""
    sequences = [[0] * 100 + [1 + prompt] * 924 + [n] * 128 for prompt in range(prompts) for n in range(answers)]
    return random.Random(0).sample(sequences, len(sequences))


@pytest.mark.parametrize(("replicas", "stages", "exact"), [(1, 1, False), (3, 1, False), (2, 3, False), (3, 1, True)])
def test_each_sample_is_dealt_once_and_no_micro_batch_computes_more_than_its_room(replicas, stages, exact):
    for seed in range(20):
        sequences = random_forest(seed, 37, 41)
        batches = [batch for share in dealt(sequences, 53, replicas, stages, exact) for batch in share]
        assert sorted(itertools.chain(*batches)) == list(range(37))
        assert max(computed(sequences, batch) for batch in batches) <= 53


def test_a_prompts_answers_share_one_micro_batch():
    sequences = rollouts(6, 8)
    shares = dealt(sequences, 2048, 3)
    assert [[computed(sequences, batch) for batch in share] for share in shares] == [[2048, 2048]] * 3


def test_a_group_is_cut_evenly_where_replicas_would_be_idle_or_the_room_is_too_small():
    assert [list(map(len, share)) for share in dealt(rollouts(1, 8), 2048, 4)] == [[2]] * 4
    assert [list(map(len, share)) for share in dealt(rollouts(1, 8), 1600, 1)] == [[4, 4]]


def test_an_exact_run_has_the_same_micro_batches_at_any_replica_count():
    sequences = random_forest(0, 37, 41)
    ways = [sorted(filter(None, itertools.chain(*dealt(sequences, 83, count, exact=True)))) for count in (1, 2, 5)]
    assert ways[0] == ways[1] == ways[2]


def test_samples_that_share_nothing_are_dealt_as_they_are():
    sequences = [[255 - n] * (3 + n * 7 % 31) for n in range(23)]
    lengths = list(map(len, sequences))
    assert dealt(sequences, 41, 3) == deal_step(lengths, lengths, 41, Layout(1, 1, 3), False, False)
