"""The SDK in the caller's own process, after the caller's own `ray.init`."""

import io
from concurrent.futures import ThreadPoolExecutor

import datasets
import pytest
import ray

import packtrain
from packtrain.cluster import tokenizing
from packtrain.data.cache import reading, spans
from packtrain.elastic import copies
from packtrain.metrics.log import Log
from packtrain.tools import data
from packtrain.tools import verify as verifying
from tests.support.cluster import eventually
from tests.support.prepared_data import epoch

pytestmark = pytest.mark.cluster


@pytest.mark.slow
def test_a_callback_stops_a_run_and_the_same_call_continues_it(connected, make_recipe, monkeypatch, assert_undisturbed):
    import datasets

    seen = []

    def stop_early(record):
        seen.append(record["iteration"])
        if record["iteration"] == 2:
            raise packtrain.StopRun

    dataset = datasets.Dataset.from_dict({"text": [f"document {n}" for n in range(99)]})
    recipe = make_recipe(data__sources=[dataset], train__iterations=80, optim__lr=1e-4)
    monkeypatch.setattr(copies, "SNAPSHOT_SHARE", 0)  # as if host memory were short
    run = packtrain.train(recipe, callbacks=[stop_early], log=(log := io.StringIO()))
    assert (run.status()["state"], run.checkpoints()) == ("stopped", [len(seen)])
    assert "host memory is too short for snapshots" in log.getvalue()
    with pytest.raises(packtrain.InputError, match="seed: 0 before, 1 now"):
        packtrain.train(recipe.override({"seed": 1}))
    run = packtrain.train(recipe, callbacks=[stop_early], log=log)
    assert (run.status()["state"], seen) == ("finished", list(range(1, 81)))
    assert_undisturbed(recipe, packtrain.Run(run.dir).metrics())
    packtrain.train(recipe, log=log)
    assert "is at iteration 80 already" in log.getvalue()


def test_a_tensor_size_beyond_the_largest_node_is_refused(connected, make_recipe):
    with pytest.raises(packtrain.InputError, match=r"parallel\.tensor is 4 but the largest node has 2 CPUs; use 2"):
        packtrain.train(make_recipe(parallel__tensor=4), log=io.StringIO())


@pytest.mark.parametrize("kind", ["files", "dataset"])
def test_tokenising_on_the_cluster_gives_the_same_samples(connected, make_recipe, corpus, monkeypatch, tmp_path, kind):
    monkeypatch.setattr(spans, "SPAN_BYTES", 3001)
    monkeypatch.setattr(tokenizing, "_TASK_BYTES", 4000)
    source = corpus if kind == "files" else {"dataset": datasets.Dataset.from_json(str(corpus), cache_dir=tmp_path)}
    here = data.prepare(make_recipe(data__sources=[source], data__cache=tmp_path / "here"), on_cluster=False)
    monkeypatch.setattr(tokenizing, "_WORTH_A_CLUSTER", 0)
    monkeypatch.setattr(reading, "tokenize", None)  # this process can no longer do it
    if kind == "files":
        monkeypatch.setattr(reading.SpanReader, "read", None)
    there = data.prepare(make_recipe(data__sources=[source], data__cache=tmp_path / "there"), on_cluster=True)
    assert len(here.files()) > 6 or kind == "dataset"
    assert (epoch(here).input_ids == epoch(there).input_ids).all()
    assert epoch(here).documents == epoch(there).documents


@pytest.mark.soak
def test_a_node_that_is_lost_while_it_reads_costs_only_its_spans(
    connected, cluster, make_recipe, monkeypatch, tmp_path
):
    import ray

    monkeypatch.setattr(spans, "SPAN_BYTES", 1 << 20)
    monkeypatch.setattr(tokenizing, "_TASK_BYTES", 1 << 20)
    (path := tmp_path / "big.txt").write_text("".join(f"{n} {'x' * 999}\n" for n in range(40_000)))
    recipe = make_recipe(data__sources=path, data__cache=tmp_path / "cache")
    with ThreadPoolExecutor(1) as thread:
        preparing = thread.submit(data.prepare, recipe, on_cluster=True)
        done = eventually(lambda: list(tmp_path.glob("cache/*/spans/*.sum")), "a span")
        times = [each.stat().st_mtime_ns for each in done]
        assert not preparing.done()
        cluster.kill(min(cluster.nodes.keys() - {ray.get_runtime_context().get_node_id()}))
        cluster.add(2)
        assert preparing.result().report["sources"][0]["documents"] == 40_000
    assert [each.stat().st_mtime_ns for each in done] == times


def test_tasks_fill_a_store_and_name_the_line_of_an_error(connected, make_recipe, corpus, monkeypatch, tmp_path):
    monkeypatch.setattr(spans, "SPAN_BYTES", 3001)
    monkeypatch.setattr(tokenizing, "_TASK_BYTES", 4000)
    monkeypatch.setattr(tokenizing, "_WORTH_A_CLUSTER", 0)
    lines = corpus.read_text().splitlines()
    (path := tmp_path / "a.jsonl").write_text("\n".join([*lines[:-2], "{oops", *lines[-2:]]))
    recipe = make_recipe(data__sources=path, data__cache=tmp_path / "cache", data__store=tmp_path / "store")

    def prepare_on_the_cluster(recipe):
        """Without a free CPU the driver reads by itself, and the tasks of the call before may still hold them."""
        eventually(lambda: ray.available_resources().get("CPU") == 4, "free CPUs", 60)
        return data.prepare(recipe, on_cluster=True)

    with pytest.raises(packtrain.InputError, match=rf"a\.jsonl, line {len(lines) - 1}: not valid JSON"):
        prepare_on_the_cluster(recipe)
    there = prepare_on_the_cluster(recipe.override({"data.broken": "skip"}))
    assert not list(there.root.glob("parts/*"))
    assert (epoch(there).input_ids == epoch(data.prepare(make_recipe(), on_cluster=False)).input_ids).all()


@pytest.mark.slow
def test_verify_passes_a_sound_layout_and_names_the_tensor_whose_reduction_is_gone(connected, make_recipe):
    recipe = make_recipe(parallel={"tensor": 2, "pipeline": 2, "sequence": True})
    sound = verifying.verify(recipe.override({"model": {"preset": "llama2-7b"}}), Log(quiet=True), 2)
    assert (sound["ok"], sound["shrunken"], sound["layout"]) == (True, True, "TP2 x PP2 x DP1")
    recipe = recipe.override({"parallel.pipeline": 1})
    broken = verifying.verify(recipe, Log(quiet=True), 1, entry="tests.support.entries:forgets_a_reduction")
    assert not broken["ok"]
    assert {each["name"] for each in broken["differences"]} <= {"model.norm.weight", "grad_norm"}
    assert broken["differences"][0]["name"] == "model.norm.weight"
