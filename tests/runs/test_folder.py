import pytest

from packtrain import InputError
from packtrain.metrics.log import Log
from packtrain.preparation.prepared_run import PreparedRun
from packtrain.runs.folder import RunFolder
from packtrain.runs.lock import RunLock, live_driver
from packtrain.runs.recorder import Recorder
from packtrain.runs.records.journal import Journal, read_lines
from packtrain.runs.records.writer import Writer
from packtrain.storage.location import Location


def test_a_journal_drops_a_torn_line_and_rolls_back(tmp_path):
    location, writer = Location.of(tmp_path / "metrics.jsonl"), Writer()
    journal = Journal(location, writer)
    for iteration in range(1, 6):
        journal.append({"iteration": iteration, "ranks": "x" * 50_000 * iteration})
    writer.drain(10)
    with open(location.path, "ab") as file:
        file.write(b'{"iteration": 6')
    journal = Journal(location, writer)
    assert journal.last_at_opening["iteration"] == 5
    journal.cut(lambda record: record["iteration"] > 2)
    journal.append({"iteration": 3})
    writer.drain(10)
    assert [record["iteration"] for _, record in read_lines(location)] == [1, 2, 3]


def test_one_driver_at_a_time_holds_a_folder(tmp_path):
    location = Location.of(tmp_path)
    with RunLock(location), pytest.raises(InputError, match="another driver is writing"):
        RunLock(location).__enter__()
    assert live_driver(location) is None
    with RunLock(location) as lock:
        assert live_driver(location)["token"] == lock.token


def test_files_that_were_in_the_run_folder_before_are_not_lost(make_recipe):
    prepared = PreparedRun.prepare(make_recipe(), log := Log(quiet=True))
    folder = RunFolder(Location.of(prepared.recipe.run.dir))
    folder.recipe.write(b"# mine")
    folder.metrics.write(b'{"step": 1}\n')
    with RunLock(folder.location) as lock:
        with pytest.raises(InputError, match="was not written by Packtrain"):
            Recorder(prepared, folder, lock, log, print, False)
        folder.metrics.remove()
        with Recorder(prepared, folder, lock, log, print, False):
            assert (folder.location / "recipe.original.yaml").read() == b"# mine"
