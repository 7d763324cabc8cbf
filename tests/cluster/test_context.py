"""Context parallelism through faults on a cluster."""

import pytest

pytestmark = [pytest.mark.cluster, pytest.mark.slow]


@pytest.mark.soak
def test_a_run_keeps_its_curve_through_a_lost_node_in_a_context_group_and_at_another_size(
    cluster, start, endless, assert_undisturbed
):
    recipe = endless(parallel={"context": 3, "zero": 2}, checkpoint__snapshot_budget=1)
    run = start(recipe, cluster)
    run.advance(3, dp=1)
    nodes = [rank["node"] for rank in run.ranks()]
    assert len(set(nodes)) == 2
    cluster.kill(nodes[0])
    cluster.add(2)
    run.until(lambda: len(run.events("layout")) == 2, "second layout")
    run.advance(3, dp=1)
    assert run.events("layout")[-1]["source"] == "snapshot"
    run.stop()
    run = start(recipe.override({"parallel": {"context": 2, "data": 2}}), cluster)
    run.advance(2, dp=2)
    assert_undisturbed(recipe, run.stop())
