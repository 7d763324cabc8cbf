"""Runs that lose their driver, their head, or a node together with those that hold its copies."""

import re
import signal
import subprocess
import time

import psutil
import pytest

from packtrain import Run
from tests.support.cluster import (
    RESCUER,
    ROUTED,
    Cluster,
    descendants,
    eventually,
    has_namespaces,
    kill,
    linked_namespaces,
    living,
    title,
)

pytestmark = pytest.mark.cluster
# Iterations of this size are long enough for the default budget to pay for a snapshot of each.
LONG_ITERATIONS = {"batch": {"global_size": 300, "micro_size": 8}}


def last_printed(driver):
    return int(re.findall(r"iteration (\d+)/", driver.log.read_text())[-1])


def continued(start, recipe, lost, *arguments, **options):
    """Run the same command again, and check that it repeats at most one of the iterations that had been trained."""
    driver = start(recipe, *arguments, **options)
    layout = driver.event("layout", driver.started)
    assert (driver.event("rescued", driver.started)["iteration"] + 1, layout["source"]) == (
        layout["iteration"],
        "checkpoint",
    )
    assert layout["iteration"] >= last_printed(lost)
    driver.advance(3)
    return driver


def test_a_killed_drivers_nodes_save_their_snapshot_and_free_their_devices(cluster, start, endless, assert_undisturbed):
    recipe = endless(
        parallel={"tensor": 2, "data": 2}, batch={"global_size": 100, "micro_size": 8}, checkpoint__snapshot_budget=1
    )
    driver = start(recipe, cluster)
    driver.advance(4)
    driver.process.kill()
    eventually(lambda: not cluster.leftovers(), "end to the run's processes")
    records = continued(start, recipe, driver, cluster).stop()
    assert_undisturbed(recipe, records)
    assert Run(recipe.run.dir).checkpoints() == [len(records)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("in_a_bucket", "budget"),
    [
        (True, {"checkpoint__snapshot_budget": 1}),
        # On a busy machine, a snapshot can take so long that the default budget skips the next ones.
        pytest.param(False, {}, marks=pytest.mark.soak),
        pytest.param(True, {}, marks=pytest.mark.soak),
    ],
)
def test_a_run_outlives_its_driver_and_then_its_head(start, endless, assert_undisturbed, request, in_a_bucket, budget):
    recipe = endless(parallel__data=2, **LONG_ITERATIONS, **budget)
    if in_a_bucket:
        recipe = recipe.override({"run.dir": str(request.getfixturevalue("bucket") / "run")})
    with Cluster(is_warm=True) as first:
        first.add(1, 2)
        driver = start(recipe, first)
        driver.until(lambda: driver.log.read_text().count("lm loss") > 5, "a few iterations")
        driver.process.kill()
        driver = continued(start, recipe, driver, first)  # at once, and so in the middle of the rescue
        for process in (driver.process, *descendants(first.head.pid)):
            kill(process.pid)
        driver = continued(start, recipe, driver, request.getfixturevalue("cluster"))
        assert first.leftovers() == first.processes("ray::Aggregator", "ray::RankGroup")
    assert_undisturbed(recipe, driver.stop())


@pytest.mark.soak
def test_an_embedded_run_outlives_its_driver_and_then_its_head(start, endless, assert_undisturbed):
    recipe = endless(parallel__data=2, **LONG_ITERATIONS)
    driver = start(recipe)
    for with_the_head in (False, True):
        driver.advance(5)
        processes = descendants(driver.process.pid)
        head = [each for each in processes if each.name() in ("gcs_server", "raylet")] if with_the_head else []
        for process in (driver.process, *head):
            kill(process.pid)
        driver = continued(start, recipe, driver)
        eventually(lambda: not living(processes), "end to the old cluster", 20)  # noqa: B023
    assert_undisturbed(recipe, driver.stop())


@pytest.mark.skipif(not has_namespaces(), reason="needs root and iproute2")
@pytest.mark.slow
@pytest.mark.soak
def test_nodes_notice_a_head_that_falls_silent_but_not_a_driver_that_is_suspended(
    start, endless, assert_undisturbed, cluster
):
    recipe = endless(parallel__data=1, **LONG_ITERATIONS)
    with linked_namespaces() as (near, far), Cluster(**near.node_options) as apart:
        (node,) = apart.add(1, **far.node_options)
        driver = start(recipe, apart, environment=ROUTED, prefix=near.prefix)
        driver.advance(2)
        (rescuer,) = (each for each in descendants(apart.nodes[node].pid) if RESCUER in title(each))
        ranks = [psutil.Process(rank["pid"]) for rank in driver.ranks()]
        for process in (driver.process, *ranks):  # the rank only so that the reference has less to train
            kill(process.pid, signal.SIGSTOP)
        time.sleep(32)
        assert living([rescuer, *ranks]) == [rescuer, *ranks]
        subprocess.run([*near.prefix, "ip", "link", "set", "near", "down"], check=True)
        driver.process.kill()
        kill(ranks[0].pid, signal.SIGCONT)
        eventually(lambda: not living(ranks), "end to the ranks", 40)  # Ray itself would take a minute
        following = continued(start, recipe, driver, cluster)
    assert_undisturbed(recipe, following.stop())


@pytest.mark.soak
def test_a_node_lost_with_all_of_its_copies_costs_at_most_the_interval(start, endless, assert_undisturbed):
    recipe = endless(parallel__data=[1, 4], checkpoint={"interval": 8, "snapshot_budget": 1}, **LONG_ITERATIONS)
    with Cluster(is_warm=True) as cluster:
        nodes = cluster.add(1, 4)
        driver = start(recipe, cluster)
        driver.until(lambda: len(driver.events("checkpoint")) >= 2, "two checkpoints")
        cluster.kill(*nodes[:2])  # of three copies, one is left
        assert driver.event("resumed")["source"] == "snapshot"
        nodes = nodes[2:] + cluster.add(1, 2)
        driver.advance(1, dp=4)
        driver.event("checkpoint", time.time())
        time.sleep(4)
        before, since = driver.metrics(), time.time()
        cluster.kill(*nodes)
        cluster.add(1)
        layout = driver.event("layout", since, source="checkpoint")
        assert since - before[layout["iteration"] - 2]["time"] < 8
        driver.advance(2)
        records = driver.stop()
    assert_undisturbed(recipe, records)
    assert Run(recipe.run.dir).checkpoints() == [len(records)]
