"""A stored run keeps the defaults that it began with, and a new run of the same recipe gets today's."""

import json
from pathlib import Path

import pytest

from packtrain import InputError, Recipe, Run
from tests.support.released_runs import copied
from tests.support.sequences import start

FOLDER = Path(__file__).parent / "10c6302-defaults"
RELEASED = json.loads((FOLDER / "released.json").read_text())


@pytest.fixture
def stored(tmp_path):
    return copied(FOLDER, tmp_path)


@pytest.mark.parametrize("name", RELEASED)
@pytest.mark.parametrize("way", ["its recipe", "its folder", "a branch"])
def test_a_stored_run_goes_on_with_the_losses_of_its_release(bare, stored, name, way):
    done = Run(stored / name).checkpoints()[-1]
    branch = {"run.from": f"{stored / name}@{done}", "run.dir": stored / "branch"} if way == "a branch" else {}
    recorder = start(Recipe.load(stored / (name if way == "its folder" else f"{name}.yaml"), branch))
    recipe = Run(recorder.prepared.recipe.run.dir).recipe
    assert (recipe.defaults_version, recipe.checkpoint.best_kept) == (1, 0)
    records = bare.train(recipe, recorder.checkpoints.newest).records
    found = [record.get(key) for record in records for key in ("loss", "validation_loss")]
    assert found == [each and pytest.approx(each, rel=1e-5) for pair in RELEASED[name][done:] for each in pair]


@pytest.mark.parametrize(("name", "message"), [("prose", "holds the splits"), ("chat", "conversations are longer")])
def test_a_new_run_of_the_same_recipe_is_refused_unless_it_asks_for_the_first_defaults(stored, name, message):
    recipe = Recipe.load(stored / f"{name}.yaml", {"run.dir": stored / "new"})
    with pytest.raises(InputError, match=message):
        start(recipe)
    identity = start(Recipe.load(stored / name)).prepared.identity
    assert start(recipe.override({"defaults_version": 1})).prepared.identity == identity
