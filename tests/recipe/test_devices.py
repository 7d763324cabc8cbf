"""`parallel.devices`, and the keys that it leaves open."""

import pickle

import pytest

from packtrain import InputError, Recipe, Run
from packtrain.recipe.phases import CHOOSABLE_KEYS
from packtrain.runs.steering.commands import Commands
from packtrain.runs.steering.course import Course, Wish
from packtrain.runs.steering.settings import timeline, written

BASE = Recipe(model={"preset": "tiny"}, data={"sources": ["builtin:python-docs"]}, train={"iterations": 30})
OPEN = BASE.override({"parallel": {"devices": [1, 8], "zero": 1}, "memory.offload": False})
LEFT_OPEN = set(CHOOSABLE_KEYS) - {"parallel.zero", "memory.offload"}
LATER = BASE.override({"parallel.zero": 1, "memory.offload": False, "parallel.data": 2}).override(
    {"phases": [{"start": 10, "set": {"parallel.devices": [1, 8]}}]}
)


def in_a_run_folder(recipe, folder, overrides=()):
    (folder / "recipe.yaml").write_text(recipe.to_yaml())
    (folder / "run.json").write_text("{}")
    return Recipe.load(folder / "recipe.yaml", overrides)


def from_a_file(recipe, folder):
    (folder / "sent.yaml").write_text(recipe.to_yaml())
    return Recipe.load(folder / "sent.yaml")


def steered(recipe, had, earlier=None, done=5):
    course = Course(had, had, earlier or Commands(), Wish.of(recipe), done)
    return written(recipe, recipe.data.sources, course.past | course.future), course


JOURNEYS = {
    "an override": lambda recipe, _: recipe.override(["optim.lr=0.1"]),
    "a dump": lambda recipe, _: Recipe.model_validate(recipe.model_dump()),
    "a checkpoint": lambda recipe, _: Recipe.from_stored(recipe.model_dump(mode="json", exclude_none=True)),
    "a pickle": lambda recipe, _: pickle.loads(pickle.dumps(recipe)),
    "a file": from_a_file,
    "a run folder": in_a_run_folder,
    "one layout": lambda recipe, _: recipe.with_layout_of(20).override({}),
    "a first start": lambda recipe, _: steered(recipe, {}, done=0)[0],
    "steering": lambda recipe, _: steered(recipe.override(["optim.lr=0.1"]), timeline(recipe))[0],
}


@pytest.mark.parametrize("journey", JOURNEYS)
@pytest.mark.parametrize("recipe", [OPEN, LATER], ids=["from the start", "from a phase"])
def test_open_keys_stay_open_and_stated_defaults_stay_stated(recipe, journey, tmp_path):
    arrived = JOURNEYS[journey](recipe, tmp_path).at(20)
    assert (arrived.open_keys, arrived.parallel.device_range) == (LEFT_OPEN, (1, 8))


def test_a_recipe_without_devices_is_stored_with_every_key_and_no_new_one():
    stored = BASE.model_dump(mode="json", exclude_none=True)
    sizes = dict.fromkeys(("tensor", "pipeline", "data", "expert", "context", "zero"), 1)
    assert stored["parallel"] == sizes | {"sequence": False, "schedule": "auto"}
    assert stored["memory"] == {"recompute": "none", "offload": False, "offload_activations": False}
    assert not BASE.open_keys


def test_a_run_that_stated_its_layout_can_go_on_with_devices_and_back(tmp_path):
    stated = BASE.override({"parallel": {"tensor": 2, "data": 2}})
    course = Course({}, {}, Commands(), Wish.of(stated), 0)
    asked = in_a_run_folder(stated, tmp_path, ["parallel.devices=[2,8]"])
    opened, course = steered(asked, timeline(stated), course.remembered(stated))
    assert opened.at(6).open_keys == set(CHOOSABLE_KEYS) - {"parallel.tensor"}
    asked = in_a_run_folder(opened, tmp_path, ["parallel.data=3"])
    closed = steered(asked, timeline(opened), course.remembered(opened), done=9)[0].at(10)
    assert (closed.parallel.devices, closed.parallel.tensor, closed.parallel.replicas) == (None, 2, (3, 3))


def test_a_phase_that_states_or_opens_a_key_needs_new_ranks():
    phases = [{"start": 5, "set": {"parallel.tensor": 1}}, {"start": 9, "set": {"parallel.tensor": None}}]
    recipe = OPEN.override({"phases": phases})
    assert recipe.restarts == [5, 9]
    assert ["parallel.tensor" in recipe.at(iteration).open_keys for iteration in (4, 5, 9)] == [True, False, True]
    assert OPEN.override({"parallel.tensor": 1}) != OPEN == OPEN.override({})


@pytest.mark.parametrize(
    ("parallel", "message"),
    [
        ({"devices": 4, "data": 1}, "has both devices and data"),
        ({"devices": [8, 2]}, r"devices is \[8, 2\] but means \[min, max\]; use \[2, 8\]"),
        ({"devices": [5, 7], "tensor": 2, "pipeline": 2}, "tensor 2 x pipeline 2 needs .* use parallel.devices=8"),
        ({"devices": 0}, "parallel.devices: must be greater"),
        ({"devices": True}, "parallel.devices: must be a number"),
        ({"accelerators": [""]}, "parallel.accelerators.0"),
    ],
)
def test_a_range_that_cannot_work_is_refused_by_name(parallel, message):
    with pytest.raises(InputError, match=message):
        BASE.override({"parallel": parallel})


@pytest.mark.parametrize(
    ("parallel", "on_two_cores"),
    [({"devices": [1, 8]}, 2), ({"devices": [3, 8]}, 3), ({"devices": [1, 8], "tensor": 4}, 4), ({"data": [1, 8]}, 8)],
)
def test_on_one_machine_a_range_of_devices_stops_at_the_cores_but_its_minimum_runs(parallel, on_two_cores):
    assert BASE.override({"parallel": parallel}).parallel.most_devices_on(2) == on_two_cores


def test_a_resize_counts_devices_in_multiples_of_the_stated_sizes(tmp_path):
    in_a_run_folder(OPEN.override({"parallel.tensor": 2, "batch.global_size": 1}), tmp_path)
    (tmp_path / "run.json").write_text('{"state": "finished"}')
    for size, message in ((0, "no number of devices"), (3, "multiple of 2 devices; use 4"), (6, "parallel.devices=6")):
        with pytest.raises(InputError, match=message):
            Run(str(tmp_path)).resize(size)
