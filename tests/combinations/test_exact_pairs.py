"""Drawn combinations of features have the same bits at two layouts, in exact mode."""

import itertools

import pytest

from tests.support.combinations.exact_pairs import FREE, exact_pairs

PAIRS = list(itertools.islice(exact_pairs(), 60))


@pytest.mark.parametrize(
    "number",
    [
        1,
        *(pytest.param(n, marks=pytest.mark.slow) for n in (0, *range(2, 7))),
        *(pytest.param(n, marks=[pytest.mark.slow, pytest.mark.soak]) for n in range(7, len(PAIRS))),
    ],
)
def test_an_exact_draw_has_the_same_digests_at_another_layout(checker, number):
    assert len(checker.check_exact_pair(PAIRS[number])) == 2


def test_the_pairs_differ_in_every_feature_that_must_not_change_the_bits():
    assert {name for first, second in PAIRS for name in first if first[name] != second[name]} == set(FREE)


@pytest.mark.slow
def test_a_pair_with_other_numbers_of_leaves_is_found_to_differ(checker):
    first = PAIRS[1][0] | {"tensor": 1, "pipeline": 1, "data": 1, "expert": 1}
    with pytest.raises(AssertionError, match="digest"):
        checker.check_exact_pair((first | {"exact_tensor": 1}, first | {"exact_tensor": 2}))
