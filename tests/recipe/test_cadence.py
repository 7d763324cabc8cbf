"""Validations and checkpoints that go by epochs or by a share of the run."""

import pytest

from packtrain import InputError
from packtrain.recipe.cadence import Cadence


def due(cadence, every):
    return [n for n in range(1, cadence.length + 1) if cadence.is_passed(every, n - 1, n)]


@pytest.mark.parametrize(("every", "expected"), [(0, []), (10, [10, 20]), (0.25, [6, 12, 18]), (0.01, [*range(1, 24)])])
def test_a_share_is_rounded_up_to_iterations(every, expected):
    assert due(Cadence(23), every) == expected


def test_an_epoch_ends_at_the_iteration_that_takes_its_last_sample(make_recipe):
    phases = {1: make_recipe(train__validate_every="epoch"), 5: make_recipe(batch__global_size=3)}
    assert due(Cadence.of(phases, 12, lambda recipe: 17), "epoch") == [3, 6, 12]  # after 21, 34 and 52 samples


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"train__patience": 2}, "train.patience.*set data.validation"),
        ({"train__patience": 2, "data__validation": 0.1, "checkpoint__keep_best": 0}, "keep_best=1"),
        ({"train__validate_every": 1.5}, "train.validate_every"),
        ({"checkpoint__every": "epoch", "data__sources": []}, "checkpoint.every.*no epochs"),
    ],
)
def test_what_cannot_be_due_is_refused_by_name(make_recipe, overrides, message):
    with pytest.raises(InputError, match=message):
        make_recipe(**overrides)
