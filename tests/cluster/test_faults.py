"""Real kills, on a cluster of several Ray nodes."""

import json
import subprocess
import time

import psutil
import pytest

from benchmarks.chaos import chaos_recipe, shake
from packtrain import Run
from tests.support.cluster import ROUTED, Cluster, descendants, has_namespaces, kill, linked_namespaces

pytestmark = pytest.mark.cluster


@pytest.mark.slow
def test_a_run_keeps_its_losses_through_every_kind_of_fault(cluster, bare, tmp_path):
    kinds = "rank_0 during_save during_recovery aggregator group_actor sigstop node join drain resize"
    summary = shake(cluster, chaos_recipe(tmp_path), tmp_path, kinds.split(), 0, bare)
    assert summary["iterations_by_replicas"].keys() == {1, 2, 3}
    events = Run(tmp_path / "run").events()
    faults = [event for event in events if event["event"] == "fault"]
    assert {"crash", "group", "hang", "node"} <= {fault["kind"] for fault in faults}
    assert (faults[0]["rank"], "SIGKILL" in faults[0]["cause"]) == (0, True)
    resumed = [event for event in events if event["event"] == "resumed"]
    planned = [event for event in resumed if any(word in event["cause"] for word in ("ready", "draining", "resize"))]
    assert len(planned) >= 4
    assert {(event["repeated_iterations"], event["source"]) for event in planned} == {(0, "snapshot")}
    assert all(event["stall_s"] > 0 for event in resumed)
    assert 0 < Run(tmp_path / "run").status()["goodput"] < 1


@pytest.mark.slow
@pytest.mark.soak
def test_a_run_keeps_its_losses_through_a_bad_node_and_every_kind_of_accident(cluster, bare, tmp_path):
    kinds = "bad_node cache_zeroed stdout_blocked folder_moved cache_deleted stdout_closed manifests_missing"
    shake(cluster, chaos_recipe(tmp_path), tmp_path, kinds.split(), 0, bare)


@pytest.mark.slow
def test_a_diverged_run_fails_and_keeps_its_last_good_checkpoint(cluster, start, endless):
    recipe = endless(checkpoint={"every": 3, "keep": 1})
    driver = start(recipe, cluster, "diverges_in_iteration_8")
    assert (driver.wait(), Run(recipe.run.dir).status()["state"]) == (1, "failed")
    assert [record["skipped"] for record in driver.metrics()] == [False] * 7 + [True] * 20
    assert f"The last good checkpoint is {driver.folder.checkpoints.folder(6)}" in driver.log.read_text()
    assert Run(recipe.run.dir).checkpoints() == [6]


def test_a_pipeline_recovers_a_rank_then_waits_for_a_whole_replica(cluster, start, endless, assert_undisturbed):
    parallel = {"tensor": 2, "pipeline": 2, "data": [1, 2]}
    recipe = endless(parallel=parallel, model__config__tie_word_embeddings=True, checkpoint__snapshot_budget=1)
    stale = autoscaler_demand(cluster)  # that of an earlier test's killed driver, until it expires
    driver = start(recipe, cluster)
    driver.advance(3, dp=1)
    before, since = driver.ranks(), time.time()
    kill(before[3]["pid"])
    assert driver.event("resumed", since)["source"] == "snapshot"
    assert [rank["group_pid"] for rank in driver.ranks()] == [rank["group_pid"] for rank in before]  # in place
    driver.advance(3)
    cluster.kill(before[3]["node"])
    assert driver.event("waiting", since)["minimum"] == 1
    driver.printed("waiting for nodes: the cluster has room for 0 replicas")
    driver.event("checkpoint", since)  # from the second copy, in case the wait is long
    assert autoscaler_demand(cluster) - 4 in (0, stale)
    cluster.add(2)
    driver.advance(2)
    assert_undisturbed(recipe, driver.stop())


def autoscaler_demand(cluster):
    """What `request_resources` has left for the autoscaler to read."""
    from ray._raylet import GcsClient

    request = GcsClient(address=cluster.address).internal_kv_get(b"autoscaler_resource_request", None)
    return json.loads(request or "[]").count({"CPU": 2})


@pytest.mark.slow
def test_a_slow_save_is_left_alone_a_stuck_rank_is_restarted_and_bad_code_ends_the_run(
    cluster, start, endless, assert_undisturbed
):
    recipe = endless(parallel__data=2, checkpoint__every=2, train__hang_timeout=3)
    driver = start(recipe, cluster, "stuck_then_bad_code")
    assert driver.wait() == 1
    hang, in_kept_processes, in_new_ones = driver.events("fault")
    assert (in_kept_processes["kind"], in_new_ones["kind"]) == ("error", "error")
    assert (hang["kind"], hang["rank"], hang["iteration"]) == ("hang", 1, 7)
    log = driver.log.read_text()
    assert (log.count("no such key"), "Traceback" in log, len(driver.events("layout"))) == (3, False, 3)
    assert "error: rank 1: KeyError: 'no such key'" in log
    assert (Run(recipe.run.dir).status()["state"], len(driver.metrics()) >= 10) == ("failed", True)
    assert_undisturbed(recipe, driver.metrics())


@pytest.mark.slow
def test_running_out_of_memory_stays_the_cause_when_the_rank_is_slow_to_die(cluster, start, endless):
    driver = start(endless(parallel__data=2), cluster, "slow_to_die_after_running_out_of_memory")
    assert driver.wait() == 1
    assert [(fault["kind"], fault["rank"]) for fault in driver.events("fault")] == [("memory", 1)]
    assert driver.events("fault")[0]["time"] - driver.metrics()[-1]["time"] > 7  # it waited for the memory


@pytest.mark.soak
def test_a_slow_node_is_named_and_set_aside(cluster, start, endless):
    sizes = {"model__config__hidden_size": 288, "model__config__intermediate_size": 1009, "data__seq_len": 128}
    recipe = endless(parallel={"data": 2}, batch={"global_size": 8, "micro_size": 4}, **sizes)
    driver = start(recipe, cluster)  # on one of the two nodes, so that the other is a spare
    driver.advance(1)
    slow, cores = driver.ranks()[-1], psutil.Process().cpu_affinity()
    for rank in driver.ranks():
        psutil.Process(rank["pid"]).cpu_affinity(cores[-1:] if rank == slow else cores[:1])
    command = ["taskset", "-c", str(cores[-1]), "sh", "-c", "while :; do :; done"]
    # The kernel shares a core by session. The other worker's tests crowd onto the healthy rank's core, so the slow
    # rank needs several times as many neighbours as they can be.
    hogs = [subprocess.Popen(command, start_new_session=True) for _ in range(11)]
    try:
        event, aside = driver.event("straggler"), driver.event("node_set_aside")
    finally:
        for hog in hogs:
            hog.kill()
            hog.wait()
    assert (event["rank"], event["node"]) == (1, slow["node"])
    nodes = {rank["node"] for rank in driver.event("layout", aside["time"])["ranks"]}
    assert (aside["node"], nodes, driver.events("fault")) == (slow["node"], cluster.nodes.keys() - {slow["node"]}, [])


@pytest.mark.soak
@pytest.mark.skipif(not has_namespaces(), reason="needs root and iproute2")
def test_a_run_survives_a_cut_link_and_then_the_loss_of_its_head(start, endless, assert_undisturbed, cluster):
    recipe = endless(parallel__data=[1, 2], checkpoint={"every": 10, "snapshot_budget": 1})
    with linked_namespaces() as (near, far):
        impatient = {"gcs_rpc_server_reconnect_timeout_s": 5}  # else Ray waits a minute for its head
        with Cluster(_system_config=impatient, **near.node_options) as apart:
            apart.add(1, **near.node_options)
            (cut_off,) = apart.add(1, **far.node_options)
            driver = start(recipe, apart, environment=ROUTED, prefix=near.prefix)
            driver.advance(12, dp=2)
            since = time.time()
            subprocess.run([*far.prefix, "ip", "link", "set", "far", "down"], check=True)
            resumed = driver.event("resumed", since)
            assert (resumed["source"], cut_off[:8] in resumed["cause"]) == ("snapshot", True)
            driver.advance(12, dp=1)
            for process in descendants(apart.head.pid):
                kill(process.pid)
            assert driver.wait() != 0
    driver = start(recipe, cluster)
    assert driver.event("layout", driver.started)["source"] == "checkpoint"
    driver.advance(2)
    assert_undisturbed(recipe, driver.stop())
