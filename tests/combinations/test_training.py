"""Drawn combinations of features train as one rank does, and one rank as Transformers does."""

import itertools
from pathlib import Path

import pytest

from tests.support.combinations import covering
from tests.support.combinations.cases import Case

DRAWS = list(itertools.islice(covering.draws(), 36))
RECIPES = sorted(Path(__file__).with_name("recipes").glob("*.yaml"))


@pytest.mark.parametrize(
    "number",
    [
        *range(6),
        *(pytest.param(n, marks=pytest.mark.slow if n < 24 else pytest.mark.soak) for n in range(6, len(DRAWS))),
    ],
)
def test_a_draw_trains_as_one_rank_and_transformers_do(checker, number):
    checker.check_draw(DRAWS[number])


@pytest.mark.parametrize("path", RECIPES, ids=lambda path: path.stem)
def test_a_recipe_that_once_failed_trains_as_one_rank_and_transformers_do(checker, path):
    assert checker.check(Case.read(path)) <= 1


def test_each_rule_is_refused_by_name(checker):
    by_rule = {tuple(covering.broken_rules(draw)): draw for draw in reversed(list(covering.refusals(0)))}
    assert len(by_rule) > 10
    for draw in by_rule.values():
        checker.check_refusal(draw)
