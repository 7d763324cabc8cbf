import itertools
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from packtrain.data.order.samples import Samples
from packtrain.layout.dealing import POOL_ROWS, deal, micro_batches_by_cost
from packtrain.layout.ranks import dealt_micro_batches, micro_batches
from packtrain.tools.data import prepare


@given(st.integers(1, 700), st.integers(1, 13), st.integers(1, 7), st.booleans())
def test_each_row_is_dealt_once_in_micro_batches_of_the_usual_sizes(size, replicas, micro, exact):
    costs, asked = random.Random(size).choices(range(1, 99), k=size), []

    def costs_of(rows):
        asked.append(len(rows))
        return costs[rows.start : rows.stop]

    shares = [micro_batches_by_cost(size, replicas, replica, micro, exact, costs_of) for replica in range(replicas)]
    in_order = [(dealt_micro_batches if exact else micro_batches)(size, replicas, n, micro) for n in range(replicas)]
    assert sorted(row for share in shares for batch in share for row in batch) == list(range(size))
    assert max(asked, default=0) <= POOL_ROWS
    if exact:
        assert sorted(filter(None, itertools.chain(*shares))) == [
            list(each) for each in itertools.chain(*in_order) if each
        ]
        assert [len(share) for share in shares] == [len(share) for share in in_order]
    else:
        assert [list(map(len, share)) for share in shares] == [list(map(len, share)) for share in in_order]


@pytest.mark.parametrize("seed", range(20))
def test_the_slowest_replica_is_within_three_percent_of_the_best_deal(seed):
    draw = random.Random(seed)
    costs = [int(1000 * (1 + draw.random() ** 3)) for _ in range(9)]

    def slowest(hands):
        return max(sum(costs[item] for item in hand) for hand in hands)

    pairs_of_hands = itertools.combinations(itertools.combinations(range(9), 3), 2)
    best = min(slowest([a, b, set(range(9)) - {*a, *b}]) for a, b in pairs_of_hands if not set(a) & set(b))
    assert best <= slowest(deal(costs, [3, 3, 3])) <= 1.03 * best


def test_an_outline_has_the_lengths_of_the_rows_documents(make_recipe):
    data = prepare(make_recipe(), on_cluster=False)
    samples = Samples(data.plan, data.root)
    for outline, documents in zip(samples.outlines(range(56)), samples.train(range(56)).documents, strict=True):
        assert outline.lengths[:-1] == [each.length for each in documents]
        assert sum(outline.lengths) == 37
