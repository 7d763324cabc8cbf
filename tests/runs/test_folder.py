import pytest

from packtrain import InputError
from packtrain.checkpoint.state import Progress, SavedState
from packtrain.checkpoint.store import Checkpoint
from packtrain.metrics.log import Log
from packtrain.preparation import PreparedRun
from packtrain.runs.folder import RunFolder
from packtrain.runs.journal import Journal, read_lines
from packtrain.runs.lock import RunLock, live_driver
from packtrain.runs.recorder import Recorder
from packtrain.runs.writer import Writer
from packtrain.storage import Location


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


@pytest.fixture(scope="module")
def changes(make_recipe):
    def prepared(**overrides):
        return PreparedRun.prepare(make_recipe(**overrides), Log(quiet=True))

    checkpoint = Checkpoint(SavedState(Progress(4), (), ""), prepared().about("fp32"), prepared().config.parameters)
    return lambda accepted=False, **overrides: prepared(**overrides).changes_since(checkpoint, accepted)


@pytest.mark.parametrize(
    ("key", "value"),
    [("seed", 1), ("batch.global_size", 8), ("optim.lr", 0.1), ("optim.betas", [0.9, 0.99]), ("data.seq_len", 38),
     ("data.sources", "builtin:python-docs"), ("data.validation", 0.1), ("model.config.rope_theta", 5.0)],
)  # fmt: skip
def test_a_change_to_the_result_is_refused_by_name_unless_accepted(changes, key, value):
    with pytest.raises(InputError, match=rf"\({key}: .*--accept-changes"):
        changes(**{key: value})
    assert len(changes(accepted=True, **{key: value})) == 1


def test_other_initial_weights_are_a_change_and_another_shape_is_never_accepted(changes, odd_llama):
    with pytest.raises(InputError, match=r"model\.source: the initial weights differ"):
        changes(model__source=odd_llama)
    with pytest.raises(InputError, match="do not fit this model"):
        changes(accepted=True, model__config__intermediate_size=103)


def test_the_layout_the_length_and_a_files_name_are_no_change(changes, corpus, tmp_path):
    (tmp_path / "moved.json").write_text("".join(reversed(corpus.read_text().splitlines(keepends=True))))
    free = {"parallel": {"tensor": 3, "data": 2, "zero": 3}, "batch__micro_size": 1, "train__iterations": 99}
    assert changes(data__sources=tmp_path / "moved.json", **free) == []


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
