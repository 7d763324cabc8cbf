"""A slow replica is dealt fewer rows, and the result stays the same."""

import pytest

from tests.support.tiny_models import ODD_QWEN_MOE

SLOW = "tests.support.entries:last_replica_at_a_third_of_the_speed"
SLOW_PRODUCTS = "tests.support.entries:products_of_the_last_replica_are_slow"
BATCH = {"batch__global_size": 11, "train__iterations": 10, "data__validation": 0.1}


def share_of_the_last_rank(record):
    rates = [each["tokens_per_s"] * each["iteration_ms"] for each in record["ranks"]]
    return rates[-1] / (rates[0] + rates[-1])


def assert_dealt_by_speed(result):
    first, last = result.records[0], result.records[-1]
    assert "replica_speeds" not in first and last["replica_speeds"][-1] < 0.7
    assert share_of_the_last_rank(last) < 0.37 < share_of_the_last_rank(first)


def test_an_exact_run_has_the_same_bits(bare, make_recipe):
    settings = BATCH | {"train__exact": True, "train__digest_every": 1}
    uneven = bare.train(make_recipe(parallel__data=2, **settings), entry=SLOW)
    alone = bare.train(make_recipe(**settings))
    assert_dealt_by_speed(uneven)
    for key in ("loss", "grad_norm", "digest"):
        assert uneven[key] == alone[key]
    assert uneven.records[-1]["validation_loss"] == alone.records[-1]["validation_loss"]


@pytest.mark.parametrize(
    ("parallel", "entry", "model"),
    [
        ({"zero": 2}, SLOW, {}),
        pytest.param({"zero": 1, "pipeline": 2}, SLOW, {}, marks=pytest.mark.slow),
        pytest.param({"zero": 3}, SLOW_PRODUCTS, {}, marks=pytest.mark.slow),
        pytest.param({"expert": 2}, SLOW_PRODUCTS, {"model__config": ODD_QWEN_MOE}, marks=pytest.mark.slow),
    ],
)
def test_the_curve_is_that_of_one_replica(bare, make_recipe, parallel, entry, model):
    uneven = bare.train(make_recipe(parallel=parallel | {"data": 2}, **BATCH, **model), entry=entry)
    alone = bare.train(make_recipe(**BATCH, **model))
    assert_dealt_by_speed(uneven)
    for key in ("loss", "grad_norm"):
        assert uneven[key] == pytest.approx(alone[key], rel=1e-4)
    assert uneven.records[-1]["validation_loss"] == pytest.approx(alone.records[-1]["validation_loss"], rel=1e-5)
