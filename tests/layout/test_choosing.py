"""The chooser, against a search of every candidate and against what its choices promise."""

import json
import random
import subprocess
import sys
from dataclasses import replace

import pytest

from packtrain import Recipe
from packtrain.layout.assessing import Assessor, memory_of_a_rank
from packtrain.layout.candidates import SearchSpace
from packtrain.layout.choosing import Devices, LayoutChooser, Lessons, UsableNode
from packtrain.layout.exact_layouts import keeps_the_bits
from packtrain.layout.gpus import named_gpu
from packtrain.layout.memory import rank_memory, surely_needed
from packtrain.layout.ranks import check_layout
from packtrain.model.trained import trained_config
from packtrain.runs.lessons import read_lessons, write_lessons
from packtrain.storage.location import Location

GIB = 2**30
NOTHING = Lessons()
TINY = Recipe.load("quickstart", {"parallel": {"devices": [1, 6]}, "batch.global_size": 12})
SMALL = TINY.override({"model": {"preset": "benchmark"}, "data.seq_len": 512})
CONFIGS = {"tiny": trained_config(TINY), "benchmark": trained_config(SMALL)}
ROOMY = Devices((2, 2, 2), 8 * GIB)


def chooser_of(recipe, **options):
    return LayoutChooser(recipe, CONFIGS.get(recipe.model.preset) or trained_config(recipe), **options)


def tensor_bytes(recipe, choice, iteration=1):
    """Estimate from the recipe that the ranks would get, after it has passed validation."""
    phase = Recipe.model_validate(choice.applied_to(recipe).model_dump()).at(iteration)
    config = CONFIGS[recipe.model.preset]
    return rank_memory(phase, config, choice.layout, phase.batch.micro_size, "cpu", 4, capability=None).total


@pytest.mark.parametrize("seed", range(12))
def test_the_choice_fits_keeps_what_is_stated_and_is_as_fast_as_any_candidate(seed):
    draw = random.Random(seed)
    stated = draw.choice([{}, {}, {"parallel.zero": 2}, {"parallel.tensor": 2}, {"memory.recompute": "none"}])
    recipe = SMALL.override(stated | {"batch.global_size": draw.choice([1, 5, 7, 12])})
    devices = Devices(draw.choice([(2,), (2, 1), (2, 2), (4, 3), (2, 1, 1, 1)]), draw.randrange(1200, 2000) << 20)
    config = CONFIGS["benchmark"]
    choice = chooser_of(recipe).choose(devices, NOTHING)

    assessor = Assessor(recipe, config, None, "auto", None)
    space = SearchSpace([config], "cpu", 512, stated, lambda layout: True)
    times = [
        sum(assessor.parts(each, assessor.hardware(devices, layout.tensor, layout.world_size), deferred))
        for widest in space.widest_layouts(devices, 6, recipe.batch.global_size)
        for layout in (replace(widest, data=replicas) for replicas in range(1, widest.data + 1))
        for settings in space.all_settings(layout)
        for each in (settings._replace(micro_size=size) for size in assessor.micro_sizes(layout))
        if surely_needed(assessor.tensor_bytes(each), "cpu") <= memory_of_a_rank(layout, devices)
        for deferred in [assessor.deferred(each, devices)]
    ]
    assert min(times) <= choice.seconds <= 1.02 * min(times)
    layout = choice.layout
    assert surely_needed(tensor_bytes(recipe, choice), "cpu") <= memory_of_a_rank(layout, devices)
    assert layout.groups <= devices.groups(layout.tensor)
    assert layout.world_size <= 6
    concrete = choice.applied_to(recipe)
    assert concrete.parallel.devices is None
    assert stated.items() <= concrete.layout_settings().items()


def test_with_little_memory_more_than_the_replica_count_changes():
    chooser = chooser_of(SMALL)
    choices = [chooser.choose(Devices((1,) * count, 1450 << 20), NOTHING) for count in (4, 3, 1, 6)]
    assert [choice.layout.world_size for choice in choices] == [4, 3, 1, 6]
    assert len({choice.candidate._replace(layout=None, micro_size=0) for choice in choices}) > 1


def test_devices_that_would_shorten_nothing_are_left_unless_the_range_asks_for_them():
    recipe = TINY.override({"batch.global_size": 4, "parallel.tensor": 1, "parallel.pipeline": 1})
    three = Devices((3,), GIB)
    assert chooser_of(recipe).choose(three, NOTHING).layout.data == 2
    assert chooser_of(recipe.override({"parallel.devices": 3})).choose(three, NOTHING).layout.data == 3
    too_many = chooser_of(recipe.override({"parallel.devices": 6}))
    assert too_many.choose(ROOMY, NOTHING).layout.data == 4
    assert too_many.choose(three, NOTHING) is None
    assert too_many.why_none(three, NOTHING) == "the recipe needs at least 6 devices, and the cluster has 3"


def test_a_trainer_uses_every_device_whatever_the_batch_size_says():
    recipe = SMALL.override({"data": {"seq_len": 512}, "batch.global_size": 7})
    assert chooser_of(recipe).choose(Devices((5,), 8 * GIB), NOTHING).layout.data == 5


def test_experts_are_divided_where_replicas_could_not_hold_them():
    recipe = Recipe.load("qwen3-30b-a3b", {"parallel": {"devices": 16, "tensor": 1, "pipeline": 1, "zero": 1}})
    choice = chooser_of(recipe).choose(Devices((8, 8), 80 * GIB, 256 * GIB, named_gpu("H100")), NOTHING)
    assert choice.layout.expert > 1
    assert not choice.memory.offload
    check_layout(Recipe.model_validate(choice.applied_to(recipe).model_dump()).parallel, trained_config(recipe))


def test_the_layout_suits_every_phase_up_to_the_next_restart():
    longer = {"start": 20, "set": {"data.seq_len": 2048}}
    recipe = SMALL.override({"phases": [longer]})
    devices = Devices((2,), 1000 << 20)
    alone = chooser_of(SMALL).choose(devices, NOTHING)
    choice = chooser_of(recipe).choose(devices, NOTHING)
    assert choice.candidate != alone.candidate
    assert all(surely_needed(tensor_bytes(recipe, choice, n), "cpu") <= devices.memory for n in (1, 20))
    restarting = recipe.override({"phases.0.set": longer["set"] | {"memory.recompute": "full"}})
    assert chooser_of(restarting).choose(devices, NOTHING) == alone
    assert chooser_of(recipe, last_iteration=19).choose(devices, NOTHING) == alone


def test_a_resident_teacher_takes_memory_from_the_student():
    devices = Devices((2,), 1600 << 20)
    alone = chooser_of(SMALL).choose(devices, NOTHING)
    beside = chooser_of(SMALL, teacher=CONFIGS["benchmark"]).choose(devices, NOTHING)
    assert tensor_bytes(SMALL, beside) < tensor_bytes(SMALL, alone)
    assert beside.needed_bytes <= memory_of_a_rank(beside.layout, devices)


@pytest.mark.parametrize(("kept", "micro_size"), [({}, 1), ({1: 3}, 3)])
def test_an_exact_run_keeps_its_bits_on_any_devices(kept, micro_size):
    recipe = SMALL.override({"train.exact": True, "train.exact_tensor": 2, "batch.global_size": 3})
    chooser = chooser_of(recipe, kept_micro_sizes=kept)
    for per_node in (1,), (3,), (4,), (6,):
        choice = chooser.choose(Devices(per_node, 8 * GIB), NOTHING)
        assert keeps_the_bits(recipe, CONFIGS["benchmark"], choice.layout)
        assert choice.applied_to(recipe).batch.micro_size == micro_size


def test_each_shortage_gives_a_leaner_choice_until_none_is_left(tmp_path):
    chooser = chooser_of(TINY)
    devices = Devices((2,), 8 * GIB)
    lessons = NOTHING
    sizes = []
    while choice := chooser.choose(devices, lessons):
        sizes.append(tensor_bytes(TINY, choice))
        lessons = lessons.after_running_out(choice, devices)
        if len(sizes) == 1:
            others = (replace(devices, per_node=(1,)), replace(devices, memory=9 * GIB))
            assert all(tensor_bytes(TINY, chooser.choose(each, lessons)) < sizes[0] for each in others)
    assert 3 < len(sizes) < 20
    assert sizes == sorted(set(sizes), reverse=True)
    assert "ran out of memory" in chooser.why_none(devices, lessons)
    assert chooser.choose(replace(devices, per_node=(1,)), lessons)
    assert Lessons.from_json(json.loads(json.dumps(lessons.to_json()))) == lessons
    write_lessons(Location.of(tmp_path), lessons)
    assert tensor_bytes(TINY, chooser.choose(devices, read_lessons(Location.of(tmp_path)))) == sizes[-1]


@pytest.mark.parametrize("content", ["{", "[]", '{"version": 2}', '{"version": 1, "timings": [{}]}'])
def test_unreadable_lessons_are_passed_over_with_a_warning(content, tmp_path):
    (tmp_path / "lessons.json").write_text(content)
    with pytest.warns(UserWarning, match="lessons.json"):
        assert read_lessons(Location.of(tmp_path)) == NOTHING


@pytest.mark.parametrize(
    ("settings", "tried"), [({}, [4, 2, 1]), ({"batch.micro_size": 4}, [4]), ({"train.exact": True}, [4])]
)
def test_a_recipe_without_devices_gets_whole_replicas_and_only_a_smaller_auto_micro_batch(settings, tried):
    recipe = TINY.override({"parallel": {"tensor": 2, "data": [1, 3]}} | settings)
    chooser = chooser_of(recipe)
    assert chooser.choose(Devices((3, 2, 1), 1), NOTHING).layout.data == 2
    assert chooser.choose(Devices((1, 1), GIB), NOTHING) is None
    assert chooser.choose(ROOMY, NOTHING).applied_to(recipe) == recipe
    lessons = NOTHING
    sizes = []
    while choice := chooser.choose(ROOMY, lessons):
        sizes.append(choice.micro_size)
        lessons = lessons.after_running_out(choice, ROOMY)
    assert sizes == tried


def test_measured_times_teach_the_model_that_tensor_parallelism_is_slow():
    chooser = chooser_of(Recipe.load("llama2-70b-elastic"))
    devices = Devices((8,) * 4, 80 * GIB, gpu=named_gpu("H100"))

    def real_seconds(choice):
        return 1.3 * choice.parts.computing + 20 * choice.parts.within_replicas + choice.parts.between_replicas

    first = chooser.choose(devices, NOTHING)
    lessons = NOTHING
    for _ in range(4):
        choice = chooser.choose(devices, lessons)
        lessons = lessons.after_timing(choice, devices, real_seconds(choice))
    assert real_seconds(choice) < 0.7 * real_seconds(first)
    for each in (first, choice):
        assert chooser.seconds(each, devices, lessons) == pytest.approx(real_seconds(each), rel=0.05)
    assert lessons.after_timing(choice, devices, 1.01 * real_seconds(choice)) is lessons
    assert lessons.corrections(replace(devices, gpu=named_gpu("A100"))) == (1, 1, 1)


def test_slow_cpu_ranks_alone_do_not_make_the_run_give_up_devices():
    chooser = chooser_of(TINY)
    choice = chooser.choose(ROOMY, NOTHING)
    assert choice.layout.world_size == 6
    assert chooser.choose(ROOMY, NOTHING.after_timing(choice, ROOMY, 30 * choice.seconds)) == choice


def test_the_present_layout_stays_until_another_is_clearly_faster_or_it_is_out_of_range():
    recipe = SMALL.override({"parallel.devices": [1, 64], "batch.global_size": 4096})
    chooser = chooser_of(recipe)
    current = chooser.choose(Devices((32,), 8 * GIB), NOTHING)
    one_more, twice = Devices((33,), 8 * GIB), Devices((64,), 8 * GIB)
    assert chooser.choose(one_more, NOTHING) != current == chooser.choose(one_more, NOTHING, current)
    assert chooser.choose(twice, NOTHING, current).layout.world_size == 64
    resized = chooser_of(recipe.override({"parallel.devices": [1, 31]}))
    assert resized.choose(twice, NOTHING, current).layout.world_size == 31


def test_a_smallest_size_that_cannot_fit_is_named_with_a_range_that_does():
    like = Devices((1,), 1000 << 20)
    problem = chooser_of(SMALL).smallest_size_problem(like)
    assert problem.startswith("parallel.devices starts at 1, but no layout fits 1 device: the leanest")
    fixed = SMALL.override([problem.rpartition("use ")[2]])
    assert chooser_of(fixed).smallest_size_problem(like) is None
    assert chooser_of(SMALL).choose(like.resized(fixed.parallel.device_range[0] - 1), NOTHING) is None
    assert "No size up to 6 fits" in chooser_of(SMALL).smallest_size_problem(replace(like, memory=GIB // 4))


def test_mixed_and_unknown_gpus_count_as_the_least_of_each():
    cards = [("NVIDIA H100 80GB HBM3", 80, 9), ("Some Future Card", 48, 8)]
    facts = [{"gpus": [{"name": name, "memory": size * GIB, "capability": [major, 0]}]} for name, size, major in cards]
    devices = Devices.of_nodes("cuda", [UsableNode(facts[0], 2, 512 * GIB), UsableNode(facts[1], 4, 256 * GIB)])
    assert (devices.per_node, devices.memory, devices.host_memory, devices.capability) == (
        (4, 2),
        48 * GIB,
        256 * GIB,
        8,
    )
    assert chooser_of(SMALL).choose(devices, NOTHING).needed_bytes < 48 * GIB


def test_a_plainly_small_model_is_placed_without_importing_torch():
    program = """if True:
        import sys
        from packtrain.layout.choosing import Devices, LayoutChooser, Lessons
        from packtrain.model.trained import trained_config
        from packtrain.recipe.recipe import Recipe
        for parallel in "{devices: [1, 6]}", "{pipeline: 2, data: [1, 3]}":
            recipe = Recipe.load("quickstart", [f"parallel={parallel}"])
            chooser, devices = LayoutChooser(recipe, trained_config(recipe)), Devices((2, 2, 1), 2**31)
            assert chooser.choose(devices, Lessons()) and not chooser.smallest_size_problem(devices)
        assert "torch" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("parallel", [{"devices": [1, 6]}, {"data": 2}])
def test_running_out_of_memory_in_a_later_phase_makes_that_phase_leaner(parallel):
    phases = [{"start": 5, "set": {"data.seq_len": 512}}]
    recipe = TINY.override({"parallel": parallel, "batch.global_size": 48, "data.seq_len": 16, "phases": phases})
    chooser = chooser_of(recipe)
    later = chooser.in_phase_of(9)
    first = chooser.choose(ROOMY, NOTHING)
    failed = later.carried_over(first, ROOMY, NOTHING)
    assert (failed, failed.shape.seq_len, failed.seconds > 4 * first.seconds) == (first, 512, True)
    assert (chooser.in_phase_of(4), later.in_phase_of(4)) == (chooser, chooser)
    leaner = later.choose(ROOMY, NOTHING.after_running_out(failed, ROOMY))

    def in_the_later_phase(choice):
        concrete = choice.applied_to(recipe).at(9)
        return rank_memory(concrete, CONFIGS["tiny"], choice.layout, choice.micro_size, "cpu", 4, capability=None).total

    assert in_the_later_phase(failed) / 4 < in_the_later_phase(leaner) < in_the_later_phase(failed)
