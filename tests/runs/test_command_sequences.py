"""What the user typed is what happens. `benchmarks.sequences` runs many more of the random sequences."""

import io
from collections import Counter

import pytest

from packtrain import InputError, Recipe, Run
from packtrain.metrics.log import Log
from packtrain.preparation.prepared_run import PreparedRun
from packtrain.recipe.schedule import learning_rate
from packtrain.runs.folder import RunFolder
from packtrain.storage.location import Location
from tests.support.sequences import Sequences, commit, course_of, recipe_of, started


@pytest.mark.parametrize(("seeds", "least"), [(8, 1), pytest.param(40, 10, marks=pytest.mark.slow)])
def test_random_sequences_of_commands_train_what_their_user_meant(tmp_path, seeds, least):
    sequences = Sequences(tmp_path)
    happened = sum((sequences.run(seed, 8) for seed in range(seeds)), Counter())
    assert min(happened[each] for each in ("branches", "rollbacks", "kills", "refusals", "moves and removals")) >= least


@pytest.fixture
def train(tmp_path, corpus, monkeypatch):
    """`packtrain train`, with a checkpoint after each iteration, and killed after `until`."""
    monkeypatch.chdir(tmp_path)
    recipe = recipe_of(corpus, {}).override({"run.dir": tmp_path / "run", "train.iterations": 8, "checkpoint.keep": 99})
    (tmp_path / "file.yaml").write_text(recipe.to_yaml())

    def train(command, until=None):
        source, *words = command.removesuffix(" --accept-changes").split()
        with (
            Log(output := io.StringIO()) as log,
            started(Recipe.load(source, words), "--accept-changes" in command, log) as recorder,
            recorder,
        ):
            prepared = recorder.prepared
            for iteration in range(recorder.checkpoints.iteration + 1, (until or prepared.data.iterations) + 1):
                commit(recorder, iteration, course_of(prepared, 1, iteration))
        train.printed = output.getvalue()
        return prepared

    return train


def rates(prepared):
    return [rate for _, _, rate in course_of(prepared, 1, prepared.data.iterations)]


def test_annealing_from_a_lengthened_run_ends_where_the_command_says(train):
    first = train("file.yaml")
    train("run train.iterations=20")
    annealed = train("run run.from=run@6 run.dir=annealed optim.schedule=wsd optim.decay_start=7 train.iterations=10")
    decay = [3e-3 * (0.1 + 0.9 * left / 4) for left in (3, 2, 1, 0)]
    assert rates(annealed) == pytest.approx(rates(first)[:6] + decay, rel=1e-12)
    assert "from iteration 7: " in train.printed


@pytest.mark.parametrize("back", ["file.yaml", "file.yaml optim.lr=3e-3", "run optim.lr=3e-3"])
def test_a_value_can_be_changed_back(train, back):
    train("file.yaml", until=2)
    train("file.yaml optim.lr=1e-3 --accept-changes", until=4)
    with pytest.raises(InputError, match=r"optim\.lr: 0\.001 before, 0\.003 now"):
        train(back)
    prepared = train(f"{back} --accept-changes")
    assert [prepared.recipe.at(n).optim.lr for n in range(1, 9)] == [3e-3] * 2 + [1e-3] * 2 + [3e-3] * 4
    assert "from iteration 5: optim.lr: 0.001 before, 0.003 now" in train.printed


@pytest.mark.parametrize("killed_after", [8, 11])
def test_a_lengthened_run_can_be_shortened_again(train, killed_after):
    train("file.yaml")
    train("run train.iterations=60", until=killed_after)
    prepared = train("run train.iterations=16")
    assert (prepared.data.iterations, rates(prepared)[-1]) == (16, learning_rate(prepared.recipe.optim, 16, 16))
    assert f"from iteration {killed_after + 1}: train.iterations: " in train.printed


def test_a_rollback_to_before_another_seed_undoes_that(train):
    first = train("file.yaml", until=4)
    train("file.yaml seed=4 --accept-changes", until=6)
    folder = RunFolder(Location.of("run"))
    Run("run").rollback(5)
    assert (folder.stored_recipe().seed, folder.last_unreplayable_iteration()) == (4, 4)
    Run("run").rollback(3)
    assert (folder.stored_recipe().seed, folder.last_unreplayable_iteration()) == (0, -1)
    assert course_of(train("run"), 1, 8) == course_of(first, 1, 8)
    assert "no setting changes from iteration 4 to 8" in train.printed


@pytest.mark.parametrize("later", ["", "checkpoint.keep_every=3"])
def test_what_was_kept_for_good_stays_without_its_key(train, later):
    train("file.yaml checkpoint.keep=1 checkpoint.keep_every=2", until=5)
    for length in (9, 11):
        train(f"file.yaml checkpoint.keep=1 train.iterations={length} {later}")
    assert Run("run").checkpoints() == ([2, 4, 6, 9, 11] if later else [2, 4, 11])


def test_a_branch_replays_from_the_checkpoint_that_it_began_from_or_is_refused(train, tmp_path):
    train("file.yaml")
    train("file.yaml run.from=run@6 run.dir=branch")
    digest = RunFolder(Location.of("run")).checkpoints.open(6).digest
    Run("run").rollback(2)
    train("run optim.lr=0.1 --accept-changes")
    replay = Recipe.load("branch", {"run.dir": "replay"})
    with started(replay, False, Log(quiet=True)) as recorder:
        assert recorder.checkpoints.newest.digest == digest != RunFolder(Location.of("run")).checkpoints.open(6).digest
    next(tmp_path.glob("run/checkpoints/*6/manifest.rolled-back-1.json")).unlink()
    with pytest.raises(InputError, match=r"run\.from: .*run\.from=null"), started(replay, False, Log(quiet=True)):
        pass
    assert PreparedRun.prepare(replay.override({"run.from": None}), Log(quiet=True)).recipe.optim.lr == 3e-3
