"""The number of an exact run's leaves, and the layouts that keep its bits."""

import pytest

from packtrain import InputError, Recipe
from packtrain.layout.exact_layouts import keeps_the_bits, with_exact_tensor
from packtrain.layout.ranks import Layout
from packtrain.layout.teacher import teacher_layout
from packtrain.model.trained import trained_config
from packtrain_models.registry import read_config
from tests.support import toy_family
from tests.support.tiny_models import MODELS, ODD_LLAMA


def recipe_of(preset="llama3.1-8b", **overrides):
    sections = {"model": {"preset": preset}, "data": {"sources": ["text.jsonl"], "seq_len": 64}}
    recipe = Recipe(**sections, batch={"global_size": 64}, train={"iterations": 9, "exact": True})
    return recipe.override({key.replace("__", "."): value for key, value in overrides.items()})


def settled(recipe, config=None):
    return with_exact_tensor(recipe, config or trained_config(recipe)).train.exact_tensor


def later(tensor):
    return [{"start": 5, "set": {"parallel.tensor": tensor}}]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, 1),
        ({"train__exact": False, "parallel__tensor": 4}, None),
        ({"parallel__tensor": 4}, 4),
        ({"parallel__tensor": 2, "phases": later(3)}, 6),
        ({"parallel__tensor": 7, "phases": later(5)}, None),  # the model has only 32 heads
        ({"parallel__devices": [2, 64]}, 8),
        ({"parallel__devices": [1, 5]}, 4),
        ({"parallel__devices": [2, 64], "parallel__tensor": 2}, 2),
        ({"parallel__devices": [2, 64], "preset": "benchmark"}, 2),  # its hidden size is 512
        ({"parallel__devices": [2, 64], "train__exact_tensor": 3}, 3),
    ],
)
def test_the_default_follows_the_tensor_sizes_that_the_run_may_use(settings, expected):
    assert settled(recipe_of(**settings)) == expected


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train__exact_tensor": 64}, "train.exact_tensor is 64, but this model allows .* at most 32"),
        ({"train__exact_tensor": 4, "phases": later(3)}, r"parallel.tensor is 3, which does not divide .* \(4\)"),
    ],
)
def test_a_stated_size_that_cannot_work_is_refused_by_name(settings, message):
    with pytest.raises(InputError, match=message):
        settled(recipe_of(**settings))


def test_a_part_from_outside_gets_one_leaf_on_each_rank():
    config = toy_family.FAMILY.read(ODD_LLAMA | {"model_type": "banks"})
    recipe = recipe_of(parallel__tensor=2, train__exact_tensor=2)
    assert [keeps_the_bits(recipe, config, Layout(tensor)) for tensor in (1, 2)] == [False, True]
    with pytest.raises(InputError, match="make the two equal"):
        settled(recipe.override({"train.exact_tensor": 4}), config)


def test_only_the_tensor_size_and_the_context_size_limit_the_layouts():
    config = trained_config(recipe := recipe_of(train__exact_tensor=6))
    assert [size for size in range(1, 13) if keeps_the_bits(recipe, config, Layout(size, 3, 4, 2))] == [1, 2, 3, 6]
    assert not keeps_the_bits(recipe, config, Layout(context=2))
    assert keeps_the_bits(recipe.override({"train.exact": False}), config, Layout(5, context=2))


def test_a_teacher_with_fewer_heads_than_leaves_takes_only_layouts_that_keep_its_scores():
    recipe = recipe_of(train__exact_tensor=6, parallel={"tensor": 3, "context": 2})
    chosen = teacher_layout(recipe, read_config(MODELS["two-heads"]), Layout(3, context=2), 1, "cpu", 4, None, 1 << 40)
    assert (chosen.layout.tensor, chosen.layout.context, chosen.layout.world_size) == (1, 2, 6)
