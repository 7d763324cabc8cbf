import pytest

from tests.support.cluster import kill

pytestmark = pytest.mark.cluster


@pytest.mark.slow
def test_dpo_in_four_bits_keeps_its_curve_through_a_node_lost_while_scoring_and_one_while_training(
    cluster, start, endless, odd_llama, preferences, assert_undisturbed
):
    cluster.add(2)
    recipe = endless(
        model={"source": odd_llama, "tokenizer": "bytes", "quantize": "nf4"},
        lora={"rank": 3},
        objective="dpo",
        data={"sources": preferences, "seq_len": 90},
        parallel={"tensor": 2, "data": [1, 3]},
        checkpoint__snapshot_budget=1,
    )
    run = start(recipe, cluster, "scores_slowly")
    stored = run.until(lambda: [each for each in run.events("reference") if each["done"]], "stored scores")[0]
    cluster.kill(run.ranks()[-1]["node"])
    run.advance(3, dp=2)
    again = run.events("reference", run.event("fault")["time"])
    assert stored["done"] <= again[0]["done"] < again[-1]["done"] == stored["total"]
    cluster.kill(run.ranks()[0]["node"])
    run.advance(3, dp=1)
    kill(run.ranks()[0]["pid"])
    run.until(lambda: len(run.events("fault")) == 3, "the third fault")
    run.advance(3)
    assert (run.events("reference")[-1], run.events("layout")[-1]["source"]) == (again[-1], "snapshot")
    assert_undisturbed(recipe, run.stop())
