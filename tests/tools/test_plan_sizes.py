"""`plan` for a recipe with `parallel.devices`."""

import json
import re

import pytest

from packtrain import InputError, Recipe
from packtrain.cli.tools_text import layouts as layouts_text
from packtrain.layout.choosing import Devices, LayoutChooser, Lessons
from packtrain.layout.gpus import named_gpu
from packtrain.model.trained import trained_config
from packtrain.runs.lessons import write_lessons
from packtrain.storage.location import Location
from packtrain.tools.plan.command import plan
from packtrain.tools.plan.sizes import sizes_to_plan

SEVEN = Recipe.load("llama2-7b-tp1-dp8", {"parallel": {"devices": [1, 4], "tensor": 1}, "memory.offload": False})


def what_the_run_chooses(recipe, count):
    devices = Devices((count,), 80 << 30, gpu=named_gpu("H100"))
    return LayoutChooser(recipe, trained_config(recipe)).choose(devices, Lessons()), devices


def test_each_size_gets_the_runs_own_choice_and_one_that_cannot_fit_is_named():
    result = json.loads(json.dumps(plan(SEVEN, "H100", None, None, None)))
    assert [(size["devices"], size["fits"]) for size in result["sizes"]] == [
        (1, False),
        (2, True),
        (3, True),
        (4, True),
    ]
    for size in result["sizes"][1:]:
        choice = what_the_run_chooses(SEVEN, size["devices"])[0]
        fixed = SEVEN.override(size["overrides"])
        assert (fixed.parallel, fixed.batch.micro_size) == (choice.parallel, choice.micro_size)
        assert size["seconds"] == pytest.approx(choice.seconds)
    text = layouts_text(result, 8)
    assert re.search(r"^1 +nothing fits\n2 +TP1", text, re.MULTILINE)
    assert "use parallel.devices=[2,4]" in text


def test_a_runs_recipe_is_planned_with_what_the_run_has_measured(tmp_path):
    choice, devices = what_the_run_chooses(SEVEN, 4)
    write_lessons(Location.of(tmp_path), Lessons().after_timing(choice, devices, 2 * choice.seconds))
    (tmp_path / "recipe.yaml").write_text(SEVEN.to_yaml())
    (tmp_path / "run.json").write_text("{}")
    result = plan(Recipe.load(tmp_path / "recipe.yaml"), "H100", None, None, None)
    assert result["sizes"][-1]["seconds"] == pytest.approx(2 * choice.seconds, rel=0.05)
    assert "layouts timed: 1" in layouts_text(result, 8)


def test_a_phase_may_be_the_first_to_have_devices():
    phases = [{"start": 9, "set": {"parallel.devices": 2}}]
    recipe = Recipe.load("quickstart", {"train.device": "cuda", "parallel": {}, "phases": phases})
    result = plan(recipe, "H100", 1, 2, None)
    (size,) = result["later"][0]["sizes"]
    assert "sizes" not in result
    assert recipe.override(size["overrides"]).at(9).parallel.device_range == (2, 2)


def test_where_only_the_stated_keys_prevent_a_fit_the_error_says_so():
    with pytest.raises(InputError, match=r"no layout fits 1 device: .* Remove the other keys of parallel and memory"):
        plan(SEVEN.override({"parallel.devices": 1}), "H100", None, None, None)


def test_a_long_range_is_thinned_to_whole_nodes_and_keeps_its_ends():
    assert sizes_to_plan(3, 100, 8) == [3, *range(8, 97, 8), 100]
    thinned = sizes_to_plan(8, 100_000, 8)
    assert (thinned[0], thinned[-1], {size % 8 for size in thinned}) == (8, 100_000, {0})
    assert 30 < len(thinned) <= 66


@pytest.mark.slow
def test_the_shipped_elastic_recipe_fits_at_every_size_and_uses_nearly_all_devices():
    sizes = plan(Recipe.load("llama2-70b-elastic"), "H100", None, None, None)["sizes"]
    assert [size["devices"] for size in sizes] == list(range(32, 257, 8))
    assert all(size["needed_bytes"] < 80 << 30 and size["used_devices"] > 0.9 * size["devices"] for size in sizes)
