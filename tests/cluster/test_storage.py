"""Run folders in an object store, on a full disk, and out of the nodes' sight."""

import os
import shutil
import time
from pathlib import Path

import pytest

from packtrain import InputError, Run, RunError
from packtrain.metrics.log import Log
from packtrain.preparation.prepared_run import PreparedRun
from packtrain.runs import lock as locks
from packtrain.runs.folder import RunFolder
from packtrain.runs.lock import RunLock
from packtrain.runs.recorder import Recorder
from packtrain.runs.records.journal import Journal, last_line, read_lines
from packtrain.runs.records.writer import Writer
from packtrain.storage import location as storage
from packtrain.storage.location import Location
from packtrain.tools.listing import list_runs
from tests.support import reference
from tests.support.cluster import Cluster, eventually, has_namespaces, kill, namespace

pytestmark = pytest.mark.cluster
needs_namespaces = pytest.mark.skipif(not has_namespaces(), reason="needs root and iproute2")


@pytest.mark.slow
def test_a_run_in_s3_outlives_its_driver_and_a_damaged_checkpoint(
    cluster, start, endless, bucket, corpus, assert_undisturbed, tmp_path
):
    Location.of(corpus).copy_to(bucket / "corpus/part-0.jsonl")
    overrides = {"data__sources": str(bucket / "corpus/*.jsonl"), "checkpoint": {"every": 20, "keep": 2}}
    recipe = endless(parallel={"data": 2}, run__dir=str(bucket / "run"), **overrides)
    driver = start(recipe, cluster)
    store = driver.folder.checkpoints
    driver.until(lambda: time.sleep(0.5) or store.iterations()[-1:] >= [60], "a third checkpoint")
    second = start(recipe, cluster)
    assert (second.wait(), "another driver is writing" in second.log.read_text()) == (2, True)
    cluster.end_rescuers()  # as if the nodes were lost too
    driver.process.kill()
    eventually(lambda: not cluster.leftovers(), "end to the ranks")
    *_, older, newest = store.iterations()
    assert older > 20
    assert 20 not in store.iterations()
    shard = store.folder(newest) / store.open(newest).state.shards[1].location
    shard.write(shard.read()[:-4] + b"oops")
    driver = start(recipe.override({"parallel": {"tensor": 2, "zero": 3}, "checkpoint.every": 0}), cluster)
    driver.printed(f"continuing from the checkpoint of iteration {older}")
    driver.printed(f"warning: the checkpoint of iteration {newest} is damaged")
    driver.printed("lm loss")
    run = Run(recipe.run.dir)
    run.stop()
    assert (run.wait(60)["state"], driver.wait()) == ("stopped", 0)
    assert run.checkpoints() == [older, run.status()["iteration"]]
    assert "driver" in {event["kind"] for event in driver.events("fault")}
    assert_undisturbed(recipe, run.metrics())
    assert reference.load(run.export(tmp_path / "model")).config.vocab_size == 263


@pytest.mark.slow
@pytest.mark.soak
def test_training_goes_on_through_a_frozen_store_and_ends_clearly_past_the_limit(
    cluster, start, endless, store, assert_undisturbed
):
    checkpoint = {"every": 10, "snapshot_budget": 1, "storage_timeout": 25}
    recipe = endless(parallel={"data": 2}, run__dir=str(store.bucket / "frozen"), checkpoint=checkpoint)
    driver = start(recipe, cluster)

    def logged(text):
        return driver.log.read_text().count(text)

    driver.event("checkpoint")
    victim = driver.ranks()[1]["pid"]
    with store.frozen():
        driver.until(lambda: logged("does not answer"), "a word on the outage")
        kill(victim)
        driver.until(lambda: logged("training again"), "a recovery")
        before = logged("lm loss")
        driver.until(lambda: logged("lm loss") > before + 3, "iterations")
    back = driver.event("storage_back")
    assert driver.event("resumed")["source"] == "snapshot"
    saved = driver.event("checkpoint", back["time"])["iteration"]
    with store.frozen():
        assert driver.wait() == 1
    assert (logged("has not answered for"), logged("checkpoint.storage_timeout"), logged("Traceback")) == (1, 1, 0)
    assert driver.folder.checkpoints.iterations()[-1] >= saved
    assert_undisturbed(recipe, driver.metrics()[:saved])


def test_a_journal_in_a_store_goes_on_after_a_rollback(bucket):
    journal = Journal(location := bucket / "journal.jsonl", writer := Writer())
    for iteration in (1, 2, 3):
        journal.append({"iteration": iteration})
    journal.cut(lambda record: record["iteration"] > 1)
    for iteration in (2, 3, 4):
        journal.append({"iteration": iteration})
    journal.publish(durable=True)
    assert writer.drain(30)
    assert [record["iteration"] for _, record in read_lines(location)] == [1, 2, 3, 4]


def test_a_reader_of_a_store_finds_the_events_that_came_before_a_record(bucket, make_recipe):
    prepared = PreparedRun.prepare(make_recipe(run__dir=str(bucket / "in-step")), log := Log(quiet=True))
    folder = RunFolder(bucket / "in-step")
    with RunLock(folder.location) as lock, Recorder(prepared, folder, lock, log, print, False) as recorder:
        recorder.events.journal.publish(durable=True)  # their next upload is then ten seconds away
        recorder.events.add("layout", None)
        recorder.iterations.journal.append({"iteration": 1})
        recorder.wait_for_storage(30)
        recorder.publish()
        recorder.wait_for_storage(30)
        assert (last_line(folder.metrics), last_line(folder.events)["event"]) == ({"iteration": 1}, "layout")


@pytest.mark.parametrize("name", ["driver.json", "run.json"])
def test_a_run_is_still_running_when_its_file_grows_between_the_two_requests_of_a_read(bucket, monkeypatch, name):
    folder = bucket / f"grows-{name}"
    contents = {"run.json": {"state": "running"}, "driver.json": {"space": "another host", "renewed": time.time()}}
    for each, content in contents.items():
        (folder / each).write_json(content)
    system, path = (folder / name)._resolve()
    replacements = [contents[name] | {"longer": True}]

    class Overtaken:
        def __getattr__(self, method):
            return getattr(system, method)

        def open_input_file(self, opened):
            file = system.open_input_file(opened)
            if opened == path and replacements:
                (folder / name).write_json(replacements.pop())
            return file

    monkeypatch.setattr(storage, "_file_system", lambda _: (Overtaken(), "runs"))
    assert ([run["state"] for run in list_runs(str(folder))], replacements) == (["running"], [])


def test_the_usual_variable_names_another_s3_server(bucket, monkeypatch):
    (bucket / "hello").write(b"there")
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://" + bucket.query.split("&")[0].split("=")[1])
    assert Location.of("s3://runs/hello").read() == b"there"


def test_a_lease_from_another_host_runs_out_and_its_holder_learns_of_it(bucket, monkeypatch):
    monkeypatch.setattr(locks, "RENEW_SECONDS", 0.2)
    monkeypatch.setattr(locks, "LEASE_SECONDS", 2.0)
    first = RunLock(bucket / "lease")
    first.holder["space"] = "another host"
    with first:
        with pytest.raises(InputError, match="another driver"):
            RunLock(bucket / "lease").__enter__()
        monkeypatch.setattr(first, "_write", lambda: first._released.wait())  # it stops renewing, as if cut off
        (bucket / "lease").guard_writes(None)  # the second driver would be another process
        with RunLock(bucket / "lease"), pytest.raises(RunError, match="taken over"):
            first.confirm()


@pytest.mark.slow
@needs_namespaces
def test_a_full_disk_is_a_clear_error_and_the_last_checkpoint_stays(cluster, start, make_recipe, tmp_path):
    recipe = make_recipe(checkpoint__every=2, train__iterations=50)  # a checkpoint takes 0.9 MB
    with namespace("--mount", setup=f"mkdir {tmp_path}/disk && mount -t tmpfs -o size=1500k none {tmp_path}/disk") as (
        pid,
        _,
    ):
        os.makedirs(recipe.run.dir)
        Path(recipe.run.dir, "checkpoints").symlink_to(f"/proc/{pid}/root{tmp_path}/disk")
        driver = start(recipe, cluster)
        assert driver.wait() == 1
        assert "the disk is full; free space" in driver.log.read_text()
        assert "Traceback" not in driver.log.read_text()
        assert driver.folder.checkpoints.root.names() == ["iteration-00000002"]
        assert driver.folder.checkpoints.open(2).iteration == 2


@pytest.mark.soak
@needs_namespaces
def test_a_node_fetches_the_files_that_it_lacks_but_must_see_the_run_folder(
    start, make_recipe, odd_llama, tmp_path, assert_undisturbed
):
    (private := tmp_path / "private").mkdir()
    (private / "model").symlink_to(odd_llama)
    with namespace("--mount", setup=f"mount -t tmpfs none {private}") as (_, prefix), Cluster() as cluster:
        cluster.add(2, prefix=prefix, environment={"PACKTRAIN_CACHE": str(tmp_path / "node-cache")})
        recipe = make_recipe(model={"source": private / "model", "tokenizer": "bytes"}, data__cache=private / "cache")
        recipe = recipe.override({"optim.schedule": "constant"})
        unseen = start(recipe.override({"run.dir": private / "run"}), cluster)
        assert unseen.wait() == 2
        assert f"cannot see run.dir {private}/run" in unseen.log.read_text()
        assert not unseen.events("layout")
        driver = start(recipe, cluster)
        assert driver.wait() == 0
        assert {path.name for path in (tmp_path / "node-cache").iterdir()} == {"tokens-v1", "weights"}
        for folder in (tmp_path / "node-cache", Path(recipe.run.dir, "weights"), private / "cache"):
            shutil.rmtree(folder)
        recipe = recipe.override({"train.iterations": 9})
        driver = start(recipe, cluster)
        assert driver.wait() == 0
    assert {path.name for path in (tmp_path / "node-cache").iterdir()} == {"tokens-v1"}
    assert not list(private.glob("cache/*/spans/*"))  # the new head read no source
    assert_undisturbed(recipe, driver.metrics())
