"""Runs that choose their own layouts as nodes come and go, in the processes that they already have."""

import json
import time
from pathlib import Path

import pytest

from packtrain import Run, Trainer
from packtrain.cluster.ray_internals import on_loopback
from tests.support import reference
from tests.support.cluster import Cluster, eventually
from tests.support.rollouts import PlainLoop, assert_agrees, rollouts
from tests.support.tiny_models import MODELS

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


@pytest.mark.soak
def test_only_the_stated_accelerators_are_used_and_an_exact_run_keeps_to_one_kind(start, endless):
    with Cluster(is_warm=True) as cluster:
        old = cluster.add(1, 2, labels={"ray.io/accelerator-type": "A100"})
        recipe = endless(parallel={"devices": [1, 4], "accelerators": ["H100"]})
        driver = start(recipe, cluster)
        driver.event("waiting")
        driver.printed("parallel.accelerators allows H100, and the nodes have A100")
        new = cluster.add(1, labels={"ray.io/accelerator-type": "H100"})
        driver.advance(2)
        assert [rank["node"] for rank in driver.ranks()] == new
        driver.stop()
        driver = start(endless(parallel={"devices": [1, 4]}, train__exact=True), cluster)
        driver.advance(2, dp=2)
        time.sleep(3)
        assert {rank["node"] for event in driver.events("layout") for rank in event["ranks"]} == set(old)
        driver.stop()


class ShrinkingAndGrowing:
    """A cluster that goes from 4 devices to 3, 1 and 6. Beside its process, a rank has 8 MiB, which is tight."""

    def __init__(self, cluster):
        self.cluster = cluster
        self.nodes = self._add(1, 4)

    def _add(self, cpus, count=1):
        return self.cluster.add(cpus, count, memory=cpus * (448 << 20))

    def sizes(self):
        yield 4
        self.cluster.kill(self.nodes[0])
        yield 3
        self.cluster.kill(*self.nodes[1:3])
        yield 1
        self._add(5)
        yield 6

    def assert_changed_more_than_the_replicas(self, run):
        layouts = [each for each in run.events() if each["event"] == "layout"]
        reasons = [each["reason"] for each in run.events() if each["event"] == "layout_chosen"]
        assert (
            len({(each["zero"], "recomputation" in reason) for each, reason in zip(layouts, reasons, strict=True)}) > 1
        )
        assert {each["source"] for each in layouts[1:]} == {"snapshot"}
        assert len({rank["pid"] for each in layouts for rank in each["ranks"] if rank["node"] == self.nodes[3]}) == 1


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", pytest.param("qwen3_moe", marks=pytest.mark.soak)])
def test_a_recipe_without_a_layout_uses_every_device_of_a_changing_cluster(start, endless, assert_undisturbed, family):
    recipe = endless(
        model__config=MODELS[family] | {"num_hidden_layers": 9},
        parallel={"devices": [1, 6]},
        batch={"global_size": 12},
        checkpoint__snapshot_budget=1,
    )
    with Cluster(is_warm=True) as cluster:
        changing, driver = ShrinkingAndGrowing(cluster), start(recipe, cluster)
        for size in changing.sizes():
            driver.until(lambda: [each["world_size"] for each in driver.metrics()[-3:]] == [size] * 3, f"{size} ranks")  # noqa: B023
        records = driver.stop()
    changing.assert_changed_more_than_the_replicas(Run(recipe.run.dir))
    assert_undisturbed(recipe, records)


@pytest.mark.soak
def test_a_trainer_without_a_layout_uses_every_device_of_a_changing_cluster(recipe, tmp_path, monkeypatch):
    source = reference.make_model(tmp_path / "model", MODELS["llama"] | {"num_hidden_layers": 9})
    recipe = recipe.override({"model.source": source, "parallel.devices": [1, 6], "batch.global_size": 12})
    recipe = recipe.override({"checkpoint.snapshot_budget": 1})
    plain = PlainLoop(reference.load(source), recipe)
    with Cluster(is_warm=True) as cluster:
        changing = ShrinkingAndGrowing(cluster)
        for name, value in cluster.environment.items():
            monkeypatch.setenv(name, value)
        with on_loopback(), Trainer(recipe) as trainer:

            def ranks():
                return len([each for each in trainer.run.events() if each["event"] == "layout"][-1]["ranks"])

            for size in changing.sizes():
                eventually(lambda: ranks() == size, f"{size} ranks")  # noqa: B023
                for _ in range(3):
                    record = trainer.step(rows := rollouts(trainer.iteration, 11))
                    assert_agrees(record, plain.step(rows, record["lr"]))
                assert record["world_size"] == size
    changing.assert_changed_more_than_the_replicas(trainer.run)
