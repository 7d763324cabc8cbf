"""What people and machines do to a run folder. The same with real drivers is in `benchmarks/chaos.py`."""

import errno
import json
import os
import shutil
import threading
from pathlib import Path

import pytest

from packtrain import InputError, Recipe, Run, RunError
from packtrain.checkpoint.state import Progress
from packtrain.metrics.log import Log
from packtrain.node.messages import Saved
from packtrain.preparation.prepared_run import PreparedRun
from packtrain.recipe.running import Checkpoint as Policy
from packtrain.runs.commits.committing import Committer
from packtrain.runs.folder import RunFolder
from packtrain.runs.lock import RunLock
from packtrain.runs.recorder import Recorder
from packtrain.runs.records import writer as writers
from packtrain.runs.records.writer import Writer
from packtrain.storage.location import Location
from packtrain.tools.report.run_data import load
from tests.support.cluster import eventually
from tests.support.made_up import record, run_folder


@pytest.fixture(scope="module")
def trained(bare, make_recipe):
    return bare.run(make_recipe(checkpoint__every=3, train__iterations=6))[1].dir


@pytest.fixture
def copy(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "copy")


def open_for_training(folder):
    prepared = PreparedRun.prepare(Recipe.load(folder / "recipe.yaml", {"train.iterations": 9}), log := Log(quiet=True))
    with (
        RunLock(Location.of(folder)) as lock,
        Recorder(prepared, RunFolder(Location.of(folder)), lock, log, print, False) as recorder,
    ):
        return recorder


@pytest.mark.parametrize("lost", ["*", "*6"])
def test_a_partial_copy_is_refused_and_nothing_is_deleted(copy, lost):
    for manifest in copy.glob(f"checkpoints/{lost}/manifest.json"):
        manifest.unlink()
    before = set(copy.glob("checkpoints/*/*"))
    with pytest.raises(InputError, match=r"iteration-00000006 has weights but no manifest\.json"):
        open_for_training(copy)
    assert set(copy.glob("checkpoints/*/*")) == before


def test_a_run_whose_checkpoints_are_gone_does_not_start_afresh(copy):
    (copy / "events.jsonl").write_text(json.dumps({"event": "checkpoint", "iteration": 6, "time": 0}) + "\n")
    shutil.rmtree(copy / "checkpoints")
    with pytest.raises(InputError, match="had a checkpoint of iteration 6 and now has none"):
        open_for_training(copy)


def test_a_runs_own_recipe_continues_the_folder_that_it_lies_in(copy, tmp_path):
    assert Recipe.load(copy / "recipe.yaml").run.dir == Run(copy).recipe.run.dir == str(copy)
    assert Recipe.load(copy / "recipe.yaml", {"run.dir": tmp_path / "other"}).run.dir == str(tmp_path / "other")
    assert open_for_training(copy).checkpoints.iteration == 6


def test_records_that_were_cut_short_are_reported(copy):
    (copy / "metrics.jsonl").write_text("".join(json.dumps(record(n)) + "\n" for n in (1, 2)))
    (leftover := copy / "run.json.0123abcd.tmp").write_text("{")
    open_for_training(copy)
    (event,) = (each for each in Run(copy).events() if each["event"] == "records_missing")
    assert (event["first"], event["last"], leftover.exists()) == (3, 6, False)


def test_readers_go_past_a_gap(tmp_path):
    whole, holed = (
        run_folder(tmp_path / str(len(each)), list(map(record, each))) for each in (range(1, 9), (1, 2, 7, 8))
    )
    assert [each["iteration"] for each in Run(holed).stream()] == [1, 2, 7, 8]
    whole, holed = (load(RunFolder(Location.of(folder))).summary for folder in (whole, holed))
    assert (holed["tokens"], holed["iterations without a record"][0]) == (whole["tokens"], "4")


@pytest.mark.parametrize("accident", ["moved", "deleted"])
def test_nothing_is_written_to_a_folder_that_has_vanished(tmp_path, accident):
    folder = Location.of(tmp_path / "a")
    with RunLock(folder):
        os.rename(folder.path, tmp_path / "b") if accident == "moved" else shutil.rmtree(folder.path)
        with pytest.raises(RunError, match=f"was {accident}"):
            (folder / "run.json").write(b"{}")
    assert not Path(folder.path).exists()


def test_storage_that_cannot_keep_up_gets_the_newest_checkpoints_and_no_growing_queue(copy):
    folder, writer, back = RunFolder(Location.of(copy)), Writer(), threading.Event()
    newest = folder.checkpoints.open(6)
    committer, committed = Committer(folder, newest.parameters, Policy(), writer), []
    writer.submit(back.wait)
    for iteration in range(7, 30):
        committer.add_shard(Saved(0, Progress(iteration), newest.state.shards[0]))
        progress, _ = committer.take_complete(1, iteration)
        committer.commit(progress, lambda iteration=iteration: committed.append(iteration), {})
    back.set()
    assert (writer.drain(10), committed) == (True, [26, 27, 28, 29])


def test_writes_wait_in_order_behind_an_outage_and_stop_behind_an_error(monkeypatch):
    monkeypatch.setattr(writers, "_RETRY_SECONDS", 0.01)
    writer, done, back = Writer(), [], threading.Event()

    def write(name, error=None):
        if not back.is_set() or error:
            raise OSError(error or errno.EIO, "no")
        done.append(name)

    for task in (
        lambda: write("first"),
        lambda: write("second"),
        lambda: write("", errno.ENOSPC),
        lambda: write("last"),
    ):
        writer.submit(task)
    assert (writer.drain(0.2), writer.stalled_for >= 0.2, done) == (False, True, [])
    back.set()
    assert eventually(lambda: writer.is_idle and writer.error, "an error").errno == errno.ENOSPC
    assert done == ["first", "second"]
