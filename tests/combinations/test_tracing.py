"""The same draws at real models' widths, on the trace's stand-in for a GPU."""

import itertools
from pathlib import Path

import pytest

from tests.support.combinations import covering
from tests.support.combinations.cases import Case, traced_case

DRAWS = list(itertools.islice(covering.draws(), 24))
ESTIMATES = sorted(Path(__file__).with_name("estimates").glob("*.yaml"))
ONCE_FAILED = sorted(Path(__file__).with_name("traces").glob("*.yaml"))
_IN_CI = (1, 2, 3, 6, 8, 9)  # draws that are traced within about half a minute
_QUICK = ("buckets", "gemma-3", "lora-on-the-experts-down-projections", "olmo-3")


@pytest.mark.parametrize(
    "number",
    [0, *(pytest.param(n, marks=pytest.mark.slow if n in _IN_CI else pytest.mark.soak) for n in range(1, len(DRAWS)))],
)
def test_a_draw_has_no_deadlock_no_race_and_no_needless_wait(checker, number):
    checker.check_draw(DRAWS[number], traced_case)


@pytest.mark.slow
@pytest.mark.parametrize("path", ONCE_FAILED, ids=lambda path: path.stem)
def test_a_recipe_that_once_failed_has_no_problem_in_its_trace(checker, path):
    assert checker.check(Case.read(path))["problems"] == []


@pytest.mark.parametrize(
    "path",
    [pytest.param(each, id=each.stem, marks=[pytest.mark.slow] * (each.stem not in _QUICK)) for each in ESTIMATES],
)
def test_a_recipe_that_was_hard_to_estimate_is_estimated_within_five_percent(checker, path):
    trace = checker.check(Case.read(path))
    assert trace["estimated_bytes"] == pytest.approx(trace["peak_bytes"], rel=0.05)
