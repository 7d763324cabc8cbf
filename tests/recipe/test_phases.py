import pytest

from packtrain import InputError, Recipe
from packtrain.recipe.learning import Optim
from packtrain.recipe.length import run_lengths
from packtrain.recipe.schedule import learning_rate

BASE = (
    "model: {preset: tiny}\ndata: {sources: [a.txt], seq_len: 10}\nbatch: {global_size: 4}\ntrain: {iterations: 50}\n"
)


@pytest.fixture
def load(tmp_path):
    def load(*phases, overrides=()):
        (path := tmp_path / "steered.yaml").write_text(BASE + "phases:\n" + "".join(f"  - {each}\n" for each in phases))
        return Recipe.load(path, overrides)

    return load


def test_each_phase_builds_on_the_one_before_and_survives_a_round_trip(load, tmp_path):
    (tmp_path / "b.txt").write_text("b")
    recipe = load(
        "{start: 5, set: {batch.global_size: 8, Optim: {lr: 1e-2}}}",
        "{start: 9, set: {data.sources.1: b.txt, data.sources.0.weight: 3}}",
        overrides=["phases.0.set.batch.global_size=6"],
    )
    assert [recipe.at(n).batch.global_size for n in (1, 4, 5, 9)] == [4, 4, 6, 6]
    assert [(each.path, each.weight) for each in recipe.at(9).data.sources] == [
        ("a.txt", 3),
        (f"{tmp_path}/b.txt", None),
    ]
    assert (recipe.at(9).optim.lr, len(recipe.at(8).data.sources)) == (0.01, 1)
    (tmp_path / "again.yaml").write_text(recipe.to_yaml())
    assert Recipe.load(tmp_path / "again.yaml") == recipe


@pytest.mark.parametrize(
    ("phase", "message"),
    [
        ("{start: 9, set: {batch.globl_size: 8}}", r"phases.1.set.batch.globl_size: .*did you mean batch.global_size"),
        ("{start: 9, set: {seed: 1}}", "phases.1.set.seed: a phase cannot set this key"),
        ("{start: 9, set: {parallel.data: 5}}", "phases.1: parallel.data asks for 5 replicas"),
        ("{start: 9, set: {model.config.hidden_size: 8}}", "hidden_size: a phase cannot set"),
        ("{start: 9, set: {model.config.rope_scaling.factor: 2}}", "sets model.config.rope_scaling whole"),
        ("{start: 9, set: {data.seq_len: 16777216, batch: {global_size: 128, micro_size: 128}}}", "use 127 or less"),
        ("{start: 5, set: {optim.lr: 1}}", "phases.1.start: is 5, but the phase before starts at 5"),
        ("{start: 9, set: {batch.global_size: 0}}", "phases.1.set.batch.global_size: must be greater"),
        ("{start: 9, set: {data.sources.0.path: b}}", "sources.0.path: .*only a source's weight.*data.sources.1"),
        ("{start: 9, set: {data.sources.3: b}}", "there are 1 sources, so a new one is data.sources.1"),
        ("{start: 9, set: {data.sources.1.weight: 1}}", "sources.1: needs either a path"),
        ("{start: 9, set: {data.sources.0.weight: 0}}", "every source has weight 0"),
        ("{start: 9}", "phases.1.set: is missing"),
    ],
)
def test_a_bad_phase_is_refused_with_its_line_and_key(load, phase, message):
    with pytest.raises(InputError, match=f"line 7: .*{message}"):
        load("{start: 5, set: {optim.lr: 0.1}}", phase)


def test_skipped_ranges_are_merged_and_two_bare_numbers_are_not_guessed_at(load):
    assert load(overrides=["data.skip=[[9, 12], [3], 13, [10, 11]]"]).data.skip == ((3, 3), (9, 13))
    with pytest.raises(InputError, match=r"data.skip: could mean a range .*\[\[3, 9\]\]"):
        load(overrides=["data.skip=[3, 9]"])
    with pytest.raises(InputError, match=r"data.skip: has \[9, 3\]"):
        load(overrides=["data.skip=[[9, 3]]"])


@pytest.mark.parametrize(
    ("length", "phase", "expected"),
    [
        ("train.tokens=1000", "{start: 11, set: {batch.global_size: 8, data.seq_len: 25}}", {1: 13, 11: 13}),
        ("train.epochs=2", "{start: 11, set: {batch.global_size: 16}}", {1: 20, 11: 20}),
        ("train.iterations=10", "{start: 11, set: {train.iterations: 30}}", {1: 10, 11: 30}),
        ("train.iterations=10", "{start: 11, set: {optim.lr: 1}}", {1: 10}),
        ("train.iterations=10", "{start: 12, set: {train.iterations: 30}}", {1: 10}),
    ],
)
def test_the_runs_length_counts_its_phases(load, length, phase, expected):
    assert run_lengths(load(phase, overrides=[length]).by_phase(), lambda _: 100) == expected


def test_a_decay_can_start_at_a_stated_iteration():
    optim = Optim(lr=1, schedule="wsd", warmup=0, decay_start=7, min_lr_ratio=0)
    assert [learning_rate(optim, n, 10) for n in range(5, 11)] == [1, 1, 0.75, 0.5, 0.25, 0]
