"""The stored steps of the user's own loop, without ranks."""

import pytest

import packtrain
from packtrain import InputError, Recipe
from packtrain.data.step_source import ReplaySource
from packtrain.data.steps.store import StepStore
from packtrain.recipe.schedule import learning_rate
from packtrain.storage.location import Location
from packtrain.tools.plan.command import plan
from tests.support.rollouts import rollouts
from tests.support.step_logs import opened


@pytest.fixture
def recipe(make_recipe):
    return make_recipe(data={"seq_len": 37}, train={}, objective="policy")


@pytest.mark.parametrize("in_a_bucket", [False, True])
def test_only_steps_that_count_come_back_and_a_rollback_sets_the_later_ones_aside(recipe, in_a_bucket, request):
    recipe = recipe.override({"run.dir": str(request.getfixturevalue("bucket") / "loop")}) if in_a_bucket else recipe
    _, step = opened(recipe)
    for counts in (True, True, True, False):
        step(counts=counts)
    log, _ = opened(recipe)
    assert (log.counted, log.rows(2).ids.tolist()) == (3, [each for row in rollouts(2, 3) for each in row["input_ids"]])
    store, aside = StepStore(Location.of(recipe.run.dir)), StepStore(Location.of(recipe.run.dir) / "aside")
    for _ in range(2):
        store.set_aside_after(1, aside)
    assert (opened(recipe)[0].counted, aside.read_index().steps, store.file(2).size()) == (1, range(2, 4), None)
    assert aside.read(3).count == 3


def test_the_bound_spares_the_steps_that_recovery_needs(recipe):
    recipe, kept = recipe.override({"data.keep_steps": 2}), []
    _, step = opened(recipe)
    for checkpoint in (0, 0, 0, 1, 1, 5, 5, 7):
        step(checkpoint)
        kept.append(sorted(int(name[:-4]) for name in StepStore(Location.of(recipe.run.dir)).file(1).parent.names()))
    assert kept[2:] == [[1, 2, 3], [2, 3, 4], [2, 3, 4, 5], [5, 6], [6, 7], [7, 8]]
    with pytest.raises(InputError, match="has its steps from 7 on, and step 6 is needed"):
        opened(recipe, checkpoint=5)


@pytest.mark.parametrize(
    ("change", "named"),
    [({"optim.clip": 9}, "optim.clip"), ({"seed": 1}, "seed"), ({"train.iterations": 4}, "the learning rate")],
)
def test_steps_that_are_in_no_checkpoint_keep_their_recipe(recipe, change, named):
    _, step = opened(recipe)
    for _ in range(3):
        step()
    with pytest.raises(InputError, match=rf"steps 2 to 3 with another recipe \({named}\)"):
        opened(recipe.override(change), checkpoint=1)
    later = [{"start": 4, "set": {"optim.lr": 1}}]
    assert opened(recipe.override({"parallel.data": 64, "phases": later}), checkpoint=1)[0].counted == 3


def test_a_damaged_step_a_newer_format_and_another_tokenizer_are_named(recipe, tmp_path):
    log, step = opened(recipe)
    step()
    replay = recipe.override({"data.replay": recipe.run.dir, "run.dir": tmp_path, "model.add_tokens": ["<a>"]})
    with pytest.raises(InputError, match="had another tokenizer"):
        opened(replay, source=ReplaySource)
    file = StepStore(Location.of(recipe.run.dir)).file(1)
    file.write(file.read()[:200] + b"?" + file.read()[201:])
    with pytest.raises(InputError, match=r"1\.npz is missing or damaged"):
        log.rows(1)
    (file.parent.parent / "index.json").write_json({"version": 3})
    with pytest.raises(InputError, match="has format 3"):
        opened(recipe)


def test_a_loop_needs_only_a_model_and_train_says_what_it_lacks(tmp_path):
    recipe = Recipe(model={"preset": "llama3.2-1b"}, objective="policy", run={"dir": tmp_path})
    assert {learning_rate(recipe.optim, iteration, 1 << 62) for iteration in (1, 10**9)} == {recipe.optim.lr}
    assert plan(recipe, "H100", 1, 2, None)["layouts"][0]["seconds_to_finish"] is None
    with pytest.raises(InputError, match=r"data\.sources is missing"):
        packtrain.train(recipe)
    for change, message in {
        "optim.schedule=wsd": "needs the run's length",
        "train.epochs=1": "data.sources is missing",
        "data.validation=0.1": "no sources to hold a share of",
        "phases=[{start: 2, set: {data.sources.0: a.txt}}]": "no phase can add a source",
    }.items():
        with pytest.raises(InputError, match=message):
            recipe.override([change])
