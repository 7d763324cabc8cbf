import pytest

from packtrain import InputError
from packtrain.checkpoint.state import Progress, SavedState
from packtrain.checkpoint.store import Checkpoint
from packtrain.metrics.log import Log
from packtrain.runs.claim import Claim, live_driver
from packtrain.runs.folder import RunFolder
from packtrain.runs.job import Job
from packtrain.runs.journal import Journal, read_lines
from packtrain.runs.recorder import Recorder
from packtrain.storage import Place


def test_a_journal_drops_a_torn_line_and_rolls_back(tmp_path):
    place = Place.of(tmp_path / "metrics.jsonl")
    journal = Journal(place)
    for iteration in range(1, 6):
        journal.append({"iteration": iteration, "ranks": "x" * 50_000 * iteration})
    with open(place.path, "ab") as file:
        file.write(b'{"iteration": 6')
    journal = Journal(place)
    assert journal.last()["iteration"] == 5
    journal.cut(lambda record: record["iteration"] > 2)
    journal.append({"iteration": 3})
    assert [record["iteration"] for _, record in read_lines(place)] == [1, 2, 3]


def test_one_driver_at_a_time_holds_a_folder(tmp_path):
    place = Place.of(tmp_path)
    with Claim(place), pytest.raises(InputError, match="another driver is writing"):
        Claim(place).__enter__()
    assert live_driver(place) is None
    with Claim(place) as claim:
        assert live_driver(place)["token"] == claim.token


@pytest.fixture(scope="module")
def changes(make_recipe):
    def job(**overrides):
        return Job.prepare(make_recipe(**overrides), Log(quiet=True))

    checkpoint = Checkpoint(SavedState(Progress(4), (), ""), job().about("fp32"))
    return lambda accepted=False, **overrides: job(**overrides).changes_since(checkpoint, accepted)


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
    job = Job.prepare(make_recipe(), log := Log(quiet=True))
    folder = RunFolder(Place.of(job.recipe.run.dir))
    folder.recipe.write(b"# mine")
    folder.metrics.write(b'{"step": 1}\n')
    with Claim(folder.place) as claim:
        with pytest.raises(InputError, match="was not written by Packtrain"):
            Recorder(job, folder, claim, log, print, False)
        folder.metrics.remove()
        with Recorder(job, folder, claim, log, print, False):
            assert (folder.place / "recipe.original.yaml").read() == b"# mine"
