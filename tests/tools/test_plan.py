import json
import re
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from packtrain import InputError, Recipe
from packtrain.cli.tools_text import layouts as layouts_text
from packtrain.data.order.plan import DataPhase, DataPlan, Standing
from packtrain.layout.gpus import find_gpu, named_gpu
from packtrain.layout.memory import most_deferred, needed_memory
from packtrain.layout.ranks import Layout, check_layout
from packtrain.layout.speed_model import Hardware, iteration_time
from packtrain.model.files import model_config
from packtrain.node.launch import LayoutPlan, RunSpec
from packtrain.preparation.launch_plans import memory_warnings
from packtrain.tools.plan import command as tool
from packtrain.tools.plan import layouts as ranking
from packtrain.tools.plan.ranges import elasticity_rank
from packtrain_models.families.presets import PRESETS

SEVEN = Recipe.load("llama2-7b-tp1-dp8")
A100 = Hardware.of_gpus(named_gpu("A100-80GB"), 8, 8, "auto", None)


@pytest.mark.parametrize(
    ("name", "found"),
    [
        ("A100-80GB", ("A100", 80)), ("NVIDIA A100-SXM4-40GB", ("A100 40GB", 40)), ("a100-40g", ("A100 40GB", 40)),
        ("NVIDIA A100 80GB PCIe", ("A100 PCIe", 80)), ("NVIDIA A100-PCIE-40GB", ("A100 PCIe", 40)),
        ("Tesla V100-SXM2-16GB", ("V100", 16)), ("NVIDIA H100 80GB HBM3", ("H100", 80)), ("a10g", ("A10G", 22.5)),
    ],
)  # fmt: skip
def test_a_gpu_is_found_under_its_usual_names(name, found):
    assert (find_gpu(name).name, find_gpu(name).memory) == found


@pytest.mark.parametrize(
    ("name", "nodes"),
    [("llama2-7b-tp1-dp8", 1), ("llama2-13b", 3), pytest.param("llama2-70b-elastic", 512, marks=pytest.mark.soak)],
)
def test_every_planned_layout_is_a_valid_recipe_that_fits_and_the_fastest_comes_first(name, nodes):
    recipe = Recipe.load(name)
    recipe = recipe.override({"parallel": {"tensor": 8, "pipeline": 4, "data": [1, 8]}} if "70b" in name else {})
    layouts = tool.plan(recipe, "A100-80GB", nodes, 8, None)["layouts"]
    for each in layouts:
        parallel = recipe.override(each["overrides"]).parallel
        check_layout(parallel, model_config(recipe.model))
        replicas = each["settings"]["parallel.data"]
        assert parallel.replicas[0] <= replicas <= parallel.replicas[1]
        assert each["devices"] == Layout.of(parallel, replicas).world_size <= 8 * nodes
        *parts, total = each["memory_bytes"].values()
        assert sum(parts) == total < 80 * 2**30
        assert each["seconds_to_finish"] == 1000 * each["seconds"]["total"]
    assert sorted(layouts, key=lambda each: (elasticity_rank(each), each["seconds"]["total"])) == layouts
    assert 0.3 < layouts[0]["mfu"] < 0.7


LONG = Recipe.load("llama3.1-8b-128k", {"model.preset": "llama3.1-8b"})


def test_the_longest_sample_fits_and_a_longer_one_or_less_host_memory_does_not():
    found = tool.plan(LONG, "H100", 1, 1, None, host_memory_gib=512, longest=True)
    best, length = found["layouts"][0], found["longest"]
    assert (length > 600 << 10, LONG.override(best["overrides"]).data.seq_len) == (True, length)
    assert best["host_bytes"]["activations"] == 32 * length * 4096 * 2
    assert f"{length:,} tokens" in layouts_text(found, 1)
    with pytest.raises(InputError, match="no layout fits"):
        tool.plan(LONG.override({"data.seq_len": int(1.02 * length)}), "H100", 1, 1, None, host_memory_gib=512)
    assert tool.plan(LONG, "H100", 1, 1, None, host_memory_gib=200, longest=True)["longest"] < length / 2


def test_a_phase_with_a_layout_of_its_own_is_planned_by_itself():
    phase = {"start": 401, "set": {"data.seq_len": 1 << 22, "batch.global_size": 1, "parallel.context": 8}}
    recipe = LONG.override({"data.seq_len": 8192, "parallel": {"data": 1}, "phases": [phase]})
    found = tool.plan(recipe, "H100", 4, 8, None)
    (later,) = found["later"]
    planned = recipe.override([*found["layouts"][0]["overrides"], *later["layouts"][0]["overrides"]])
    assert planned.at(400).parallel.context == 1 < planned.at(401).parallel.context
    assert later["layouts"][0]["seconds_to_finish"] == 100 * later["layouts"][0]["seconds"]["total"]
    assert "phases.0.set.parallel.context=" in layouts_text(found, 1).splitlines()[-1]


@pytest.mark.parametrize(
    ("card", "remedy"),
    [("H200 200GB", "lora=true$"), ("H100", "lora=true model.quantize=nf4$"), ("H100 50GB", "nf4 memory.offload=true")],
)
def test_where_nothing_fits_it_names_the_least_of_lora_four_bits_and_offload_that_would(card, remedy, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(PRESETS["llama3.1-70b"]))
    recipe = SEVEN.override({"model.source": tmp_path, "parallel": {}, "data.seq_len": 2048})
    with pytest.raises(InputError, match=remedy):
        tool.plan(recipe, card, 1, 1, None)


def test_a_model_that_cannot_fit_says_how_far_it_is():
    with pytest.raises(InputError, match=r"no layout fits 2 x T4 of 15 GiB: the leanest, .* needs \d+ GiB"):
        tool.plan(Recipe.load("llama2-70b-elastic"), "T4", 1, 2, None)


@given(st.sampled_from([1, 2, 4, 8]), st.integers(1, 7), st.integers(1, 13), st.integers(1, 3), st.integers(0, 3))
def test_a_slower_link_never_helps_and_no_layout_beats_the_peak(tp, pp, dp, micro, zero):
    recipe, config = SEVEN.override({"parallel.zero": zero}), model_config(SEVEN.model)
    time = iteration_time(recipe, config, Layout(tp, pp, dp), micro, A100)
    slower = replace(A100, link=A100.link / 3, network=A100.network / 3)
    assert iteration_time(recipe, config, Layout(tp, pp, dp), micro, slower).total >= time.total
    assert time.total > config.flops([4096] * 256, 4096 * 256) / (tp * pp * dp * 312e12)
    assert (time.bubble > 1e-9, time.tensor_communication > 0, time.data_communication > 0) == (pp > 1, tp > 1, dp > 1)


def test_the_bubble_is_a_stage_for_each_further_stage():
    time = iteration_time(SEVEN.override({"parallel.zero": 1}), model_config(SEVEN.model), Layout(1, 4, 8), 1, A100)
    assert time.bubble / time.compute == pytest.approx(3 / 32, rel=0.1)


def warnings_of(recipe, memory):
    phases = tuple(DataPhase(Standing(start - 1, 0, 0, ()), 1, 1, 1000) for start in recipe.by_phase())
    config, micro = model_config(recipe.model), dict.fromkeys(recipe.by_phase(), 1)
    run = RunSpec(recipe, config, DataPlan(0, phases), 1000, "cuda", "bf16")
    return list(memory_warnings(LayoutPlan(run, Layout(1, 1, 8), micro), 1, memory * 2**30))


def test_train_warns_of_the_same_shortage_that_plan_sees():
    own = tool.plan(SEVEN, "A100-40GB", 1, 8, None)["recipe"]
    assert not own["fits"]
    assert f"weights {own['memory_bytes']['weights'] / 2**30:.1f}" in warnings_of(SEVEN, 40)[0]
    assert warnings_of(SEVEN, 80) == []


def test_a_later_phase_counts_for_the_fit_and_the_time():
    recipe = SEVEN.override({"phases": [{"start": 901, "set": {"data.seq_len": 16384}}]})
    plain, result = (tool.plan(each, "A100-80GB", 1, 8, None) for each in (SEVEN, recipe))
    assert ([each["fits"] for each in result["recipe"]["phases"]], result["recipe"]["fits"]) == ([True, False], False)
    assert result["recipe"]["seconds_to_finish"] > 1.3 * plain["recipe"]["seconds_to_finish"]
    assert all(phase["fits"] for each in result["layouts"] for phase in each["phases"])
    assert ["in the phase from iteration 901" in each for each in warnings_of(recipe, 80)] == [True]


def lora_70b(**overrides):
    return Recipe.load("llama3-8b-lora", {"model.preset": "llama2-70b", "model.tokenizer": "bytes"} | overrides)


def test_no_layout_is_recommended_that_would_not_fit_if_its_estimate_were_five_percent_low():
    layouts = tool.plan(lora_70b(), "H100", 1, 2, None)["layouts"]
    tensors = [each["memory_bytes"]["total"] - each["memory_bytes"]["runtime"] for each in layouts]
    assert 60 < max(needed_memory(size / 0.95, "cuda") for size in tensors) / 2**30 <= 80


def test_a_best_layout_that_its_trace_does_not_fit_gives_way_to_the_next(monkeypatch):
    monkeypatch.setattr(tool, "_WORTH_TRACING", 0)
    first, second, *_ = tool.plan(lora_70b(), "H100", 1, 4, None)["layouts"]
    refused = lora_70b().override(first["overrides"])
    monkeypatch.setattr(tool, "trace_recipe", lambda recipe, *_: {"fits": recipe != refused})
    assert tool.plan(lora_70b(), "H100", 1, 4, None, trace=True)["layouts"][0] == second


def test_the_host_memory_of_offload_and_snapshots_is_stated_and_checked():
    recipe = Recipe.load("llama2-70b-elastic")
    result, count = tool.plan(recipe, "H100", 1, 8, None), model_config(recipe.model).parameter_count
    best = result["layouts"][0]
    assert best["settings"]["memory.offload"]
    assert best["host_bytes"]["offload"] == pytest.approx(16 * count, rel=0.01)
    assert best["host_bytes"]["snapshots"] == pytest.approx(2 * 12 * count, rel=0.01)
    assert re.search(r"needs 1,0\d\d GiB of host memory on a node.*\n.*not checked", layouts_text(result, 3))
    assert "a fault may go back" in layouts_text(tool.plan(recipe, "H100", 1, 8, None, host_memory_gib=2000), 3)
    with pytest.raises(InputError, match=r"only memory\.offload fits them, and it needs 1,0\d\d GiB .* there are 512"):
        tool.plan(recipe, "H100", 1, 8, None, host_memory_gib=512)


def test_each_remedy_that_is_named_works_and_none_is_named_that_does_not():
    with pytest.raises(InputError, match=r"It fits with 2 such devices, 2 a node, or with model\.quantize=nf4$"):
        tool.plan(lora_70b(), "H100", 1, 1, None)  # the weights alone are too large
    assert tool.plan(lora_70b().override({"model.quantize": "nf4"}), "H100", 1, 1, None)["layouts"]
    long = SEVEN.override({"data.seq_len": 1 << 20})
    with pytest.raises(InputError) as refusal:
        tool.plan(long, "H100", 1, 1, None)
    devices, length = re.search(r"with (\d+) such devices.* data\.seq_len=(\d+)", str(refusal.value)).groups()
    assert tool.plan(long, "H100", 1, int(devices), None)["layouts"]
    assert tool.plan(long.override({"data.seq_len": length}), "H100", 1, 1, None)["layouts"]


def test_a_pipeline_defers_as_much_as_its_memory_allows_and_its_bubble_shrinks():
    recipe, config, layout = SEVEN.override({"parallel.zero": 1}), model_config(SEVEN.model), Layout(1, 4, 8)
    counts = [most_deferred(recipe, config, layout, 1, "cuda", 2, gib << 30, capability=9) for gib in range(10, 80)]
    assert (counts == sorted(counts), counts[0], counts[-1], len(set(counts)) > 2) == (True, 0, 4, True)
    assert (
        most_deferred(
            recipe.override({"parallel.schedule": "1f1b"}), config, layout, 1, "cuda", 2, 1 << 50, capability=9
        )
        == 0
    )
    plain, deferring = (iteration_time(recipe, config, layout, 1, A100, count).bubble for count in (0, 4))
    assert 1 / 3 < deferring / plain < 0.6


def test_the_expert_size_is_searched_and_the_imbalance_that_it_allows_for_is_stated():
    recipe = Recipe.load("qwen3-30b-a3b")
    result = tool.plan(recipe, "H100", 1, 8, None)
    assert {each["settings"]["parallel.expert"] for each in result["layouts"]} == {1, 2, 4, 8}
    assert recipe.override(result["layouts"][0]["overrides"]).parallel == recipe.parallel
    assert "gets 1.5x its even share" in layouts_text(result, 3)


@pytest.mark.parametrize("phases", [[], [{"start": 900, "set": {"data.seq_len": 8192}}]], ids=["one phase", "two"])
def test_the_search_finds_what_trying_all_settings_would_with_far_fewer_estimates(phases, monkeypatch):
    recipe = SEVEN.override({"phases": phases})
    config, hardware = model_config(recipe.model), replace(A100, nodes=1, per_node=4)
    predict, estimates = ranking.predict, []
    monkeypatch.setattr(ranking, "predict", lambda *given: estimates.append(given) or predict(*given))
    found = ranking.fitting_layouts(recipe, config, hardware)
    count = len(estimates)
    monkeypatch.setattr(ranking, "_least_seconds", lambda *_: 0)
    monkeypatch.setattr(ranking, "_has_room_for_the_state", lambda *_: True)
    assert ranking.fitting_layouts(recipe, config, hardware) == found != []
    assert count < 0.6 * (len(estimates) - count)
