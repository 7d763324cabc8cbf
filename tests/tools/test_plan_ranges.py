"""`plan` for an elastic recipe, and for a cluster of several kinds of GPU."""

import pytest

from packtrain import InputError, Recipe
from packtrain.cli.tools_text import layouts as layouts_text
from packtrain.tools.plan.command import plan


@pytest.fixture(scope="module")
def elastic():
    """Its ZeRO state fits on 4 replicas of 80 GB GPUs, and not on 1."""
    recipe = Recipe.load("llama2-7b-tp1-dp8", {"parallel.data": [1, 4], "parallel.zero": 3})
    return recipe, plan(recipe, "A100-80GB", 1, 4, None)


def fits(recipe, replicas):
    return plan(recipe.override({"parallel.data": replicas}), "A100-80GB", 1, 4, None)["recipe"]["fits"]


def test_a_range_fits_only_if_its_smallest_size_does_and_the_advised_one_fits(elastic):
    recipe, found = elastic
    fewest, most = found["recipe"]["fitting_replicas"]
    assert (found["recipe"]["fits"], most) == (False, 4)
    assert [fits(recipe, each) for each in (fewest - 1, fewest, [fewest, most])] == [False, True, True]
    assert f"It fits with 'parallel.data=[{fewest},4]'" in layouts_text(found, 3)


def test_the_suggestion_for_an_elastic_recipe_is_a_range_that_fits(elastic):
    recipe, found = elastic
    suggested = recipe.override(found["layouts"][0]["overrides"])
    fewest, most = suggested.parallel.replicas
    assert (fewest < most, fits(suggested, fewest)) == (True, True)


def test_a_mixed_cluster_is_planned_for_its_weakest_card():
    recipe = Recipe.load("llama2-7b-tp1-dp8", {"parallel.data": 2})
    mixed, weakest = (plan(recipe, gpu, 1, 2, None)["recipe"] for gpu in ("H100,A100-40GB", "A100-40GB"))
    assert (mixed["seconds"], mixed["fits"]) == (weakest["seconds"], False)
    with pytest.raises(InputError, match="names H100 and A100; name one"):
        plan(recipe, "H100 + A100", 1, 2, None)
