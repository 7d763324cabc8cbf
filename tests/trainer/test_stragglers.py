"""What real ranks measure of their own speed, and which of them is named a straggler for it."""

import pytest

from packtrain.metrics.stragglers import StragglerWatch
from tests.support.tiny_models import ODD_LLAMA, ODD_QWEN_MOE

FIXED_TIME = "tests.support.entries:products_take_a_fixed_time"
EXPERTS = {"model__config": ODD_QWEN_MOE, "parallel": {"data": 2, "expert": 2}}


def stragglers_of(result):
    watch = StragglerWatch()
    return [(each["rank"], each["slowdown"]) for record in result.records for each in watch.add(record)]


@pytest.mark.parametrize("settings", [{}, {"train__exact": True}, {"parallel__tensor": 3}], ids=str)
def test_the_rate_of_the_products_counts_every_token(bare, make_recipe, settings):
    recipe = make_recipe(batch={"global_size": 3, "micro_size": 3}, train__iterations=1, **settings)
    (record,) = bare.train(recipe, entry=FIXED_TIME).records
    hidden, heads = ODD_LLAMA["hidden_size"], ODD_LLAMA["num_attention_heads"]
    outputs = hidden + 2 * hidden // heads * ODD_LLAMA["num_key_value_heads"] + 2 * ODD_LLAMA["intermediate_size"]
    expected = 2 * 3 * 37 * hidden * outputs * ODD_LLAMA["num_hidden_layers"]
    flops = sum(rank["matmul_tflops"] * rank["matmul_ms"] * 1e9 for rank in record["ranks"])
    assert flops == pytest.approx(expected, rel=0.005)  # a record rounds each rate to a MFLOP/s


@pytest.mark.parametrize("zero", [1, 3])
def test_a_rank_with_the_smaller_share_of_an_uneven_batch_is_not_slow(bare, make_recipe, zero):
    recipe = make_recipe(parallel={"data": 2, "zero": zero}, batch__global_size=3, train__iterations=19)
    result = bare.train(recipe, entry=FIXED_TIME)
    assert (stragglers_of(result), result.records[-1].get("replica_speeds")) == ([], None)


def test_a_rank_with_popular_experts_is_not_slow(bare, make_recipe):
    recipe = make_recipe(batch__global_size=4, train__iterations=13, **EXPERTS)
    result = bare.train(recipe, entry="tests.support.entries:last_replica_has_popular_experts")
    first, last = (rank["compute_ms"] for rank in result.records[-1]["ranks"])
    assert last > 1.5 * first
    assert (stragglers_of(result), result.records[-1].get("replica_speeds")) == ([], None)


def test_a_rank_with_slow_products_is_named(bare, make_recipe):
    recipe = make_recipe(batch={"global_size": 2, "micro_size": 1}, train__iterations=13, **EXPERTS)
    result = bare.train(recipe, entry="tests.support.entries:last_replica_is_a_straggler")
    assert stragglers_of(result) == [(1, pytest.approx(3, abs=0.1))]
