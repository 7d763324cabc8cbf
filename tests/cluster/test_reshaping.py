"""Runs that choose their own layouts as nodes come and go, in the processes that they already have."""

import json
import time
from pathlib import Path

import pytest

from packtrain import Run
from tests.support.cluster import Cluster

pytestmark = pytest.mark.cluster


def pids_by_node(layout):
    return {(rank["node"], rank["pid"]) for rank in layout["ranks"]}


def test_survivors_keep_their_processes_through_a_lost_node_a_join_and_a_resize(
    cluster, start, endless, assert_undisturbed
):
    recipe = endless(parallel={"devices": [1, 4], "tensor": 2}, batch__micro_size="auto", checkpoint__snapshot_budget=1)
    driver = start(recipe, cluster)
    driver.advance(2, dp=2)
    first = driver.events("layout")[-1]
    cluster.kill(lost := first["ranks"][0]["node"])
    driver.advance(2, dp=1)
    survivors = {each for each in pids_by_node(first) if each[0] != lost}
    cluster.add(2)
    driver.advance(2, dp=2)
    assert survivors < pids_by_node(before := driver.events("layout")[-1])
    Run(recipe.run.dir).resize(2)
    driver.advance(2, dp=1)
    assert pids_by_node(driver.events("layout")[-1]) < pids_by_node(before)
    assert len(driver.events("layout_chosen")) == len(driver.events("layout"))
    assert_undisturbed(recipe, driver.stop())


@pytest.mark.slow
@pytest.mark.parametrize("parallel", [{"data": 2}, {"devices": 2}])
def test_running_out_of_memory_takes_leaner_settings_and_remembers_them(
    cluster, start, endless, assert_undisturbed, parallel
):
    recipe = endless(parallel=parallel, batch={"global_size": 16, "micro_size": "auto"})
    driver = start(recipe, cluster, "runs_out_of_memory_above_two_samples")
    driver.until(lambda: len(driver.metrics()) > 12, "twelve iterations")
    driver.stop()
    assert {fault["kind"] for fault in driver.events("fault")} == {"memory"}
    assert "ran out of memory" in driver.events("layout_chosen")[-1]["reason"]
    driver = start(recipe, cluster, "runs_out_of_memory_above_two_samples")
    driver.advance(2)
    assert_undisturbed(recipe, driver.stop())
    assert driver.events("fault", driver.started) == []
    assert json.loads((Path(recipe.run.dir) / "lessons.json").read_text())["shortages"]


@pytest.mark.slow
def test_only_the_stated_accelerators_are_used_and_an_exact_run_keeps_to_one_kind(start, endless):
    with Cluster(is_warm=True) as cluster:
        old = cluster.add(1, 2, labels={"ray.io/accelerator-type": "A100"})
        recipe = endless(parallel={"devices": [1, 4], "accelerators": ["H100"]})
        driver = start(recipe, cluster)
        driver.event("waiting")
        assert "parallel.accelerators allows H100, and the nodes have A100" in driver.log.read_text()
        new = cluster.add(1, labels={"ray.io/accelerator-type": "H100"})
        driver.advance(2)
        assert [rank["node"] for rank in driver.ranks()] == new
        driver.stop()
        driver = start(endless(parallel={"devices": [1, 4]}, train__exact=True), cluster)
        driver.advance(2, dp=2)
        time.sleep(3)
        assert {rank["node"] for event in driver.events("layout") for rank in event["ranks"]} == set(old)
        driver.stop()
