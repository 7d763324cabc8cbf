from unittest import mock

import pytest

from packtrain.layout.ranks import Layout
from packtrain.metrics.log import Log
from packtrain.preparation.launch_plans import LaunchPlanner
from packtrain.preparation.prepared_run import PreparedRun
from packtrain.runs.commits import exactness
from packtrain.runs.folder import RunFolder
from packtrain.runs.upgrades import defaults
from packtrain.storage.location import Location
from packtrain.tools.replay import with_micro_sizes
from tests.support.tiny_models import ODD_QWEN_MOE

NODE = {"gpus": [], "cpu": "Some CPU", "cpu_capability": "AVX2", "cuda": None, "packages": {"torch": "2.13.0"}}


@pytest.fixture(scope="module")
def prepared(make_recipe):
    recipe = make_recipe(train__exact=True, batch={"global_size": 24}, parallel__data=[1, 4])
    return PreparedRun.prepare(recipe, Log(quiet=True))


def conditions(prepared, layout, node=NODE, memory=1 << 40, **more):
    return exactness.conditions(LaunchPlanner(prepared, "cpu", "bf16").plan(layout, memory, **more), [node])


def test_the_micro_batch_size_is_resolved_once_for_all_replica_counts(prepared):
    first = conditions(prepared, Layout(1, 1, 1))
    assert first == conditions(prepared, Layout(1, 1, 3))
    assert (kept := exactness.kept_micro_sizes(first)) == {1: 6}
    assert conditions(prepared, Layout(1, 1, 2), memory=1, kept_micro_sizes=kept) == first


def test_what_the_bits_depend_on_is_named_when_it_changes(prepared):
    before = conditions(prepared, Layout(1, 1, 1))
    now = conditions(prepared, Layout(3, 1, 1), NODE | {"packages": {"torch": "2.14.1"}}, memory=1)
    assert exactness.changes(before, now, 5) == [
        "train.exact_tensor: 1 before, 3 now",
        "torch's version: 2.13.0 before, 2.14.1 now",
        "batch.micro_size: 6 before, 1 now",
    ]
    assert (exactness.changes(None, now, 5), exactness.changes(None, None, 5)) == (
        ["train.exact: false before, true now"],
        [],
    )


def test_no_layout_that_keeps_the_bits_changes_a_condition(make_recipe):
    recipe = make_recipe(train__exact=True, train__exact_tensor=6, model__config=ODD_QWEN_MOE)
    other = {"parallel": {"tensor": 3, "sequence": True, "data": 2, "expert": 2, "zero": 3}, "memory.recompute": "full"}
    before, now = (PreparedRun.prepare(each, Log(quiet=True)) for each in (recipe, recipe.override(other)))
    assert conditions(before, Layout(2, 2)) == conditions(now, Layout(3, 1, 2, 2))


def test_a_run_keeps_the_exact_tensor_of_its_first_start_while_its_tensor_size_divides_that(make_recipe):
    recipe = make_recipe(train__exact=True, parallel__tensor=4)
    folder = RunFolder(Location.of(recipe.run.dir))
    prepared = PreparedRun.prepare(recipe, Log(quiet=True))
    folder.write_recipe(prepared.recipe, None)
    with mock.patch.object(defaults, "about_the_run", return_value=prepared.about("fp32", 1)):
        later = (recipe.override({"parallel.tensor": size}) for size in (1, 2, 3))
        kept = [defaults.with_the_defaults_it_began_with(each, folder).train.exact_tensor for each in later]
    assert kept == [4, 4, None]


def test_a_replay_from_the_start_has_each_phases_micro_batch_size(prepared):
    recipe = prepared.recipe.override({"phases": [{"start": 3, "set": {"batch.global_size": 8}}]})
    sizes = (
        LaunchPlanner(PreparedRun.prepare(recipe, Log(quiet=True)), "cpu", "bf16")
        .plan(Layout(1, 1, 4), 1 << 40)
        .micro_sizes
    )
    alone = PreparedRun.prepare(with_micro_sizes(recipe.override({"parallel.data": 1}), sizes), Log(quiet=True))
    assert LaunchPlanner(alone, "cpu", "bf16").plan(Layout(1, 1, 1), 1 << 40).micro_sizes == sizes == {1: 6, 3: 2}
