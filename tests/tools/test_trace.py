"""The GPU path at full size on fake tensors, and the trace itself against real ranks."""

import functools
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from packtrain import Recipe
from packtrain.layout.ranks import Layout
from packtrain.model_files import model_config
from packtrain.node.fork_server import Child
from packtrain.recipe.paths import shipped_recipes
from packtrain.tools.plan import command as tool
from packtrain.tools.plan.trace import tracing

GPU_RECIPES = [name for name in shipped_recipes() if Recipe.load(name).train.device != "cpu"]
LLAMA3 = {"model.preset": "llama3.1-8b", "model.config.num_hidden_layers": 2, "data.seq_len": 8192}


@pytest.fixture
def traced(bare, monkeypatch):
    monkeypatch.setattr(tracing, "trace", functools.partial(tracing.trace, server=bare.server))
    return lambda recipe, gpu="H100": tool.plan(recipe, gpu, None, None, None, trace=True)["trace"]


@pytest.mark.slow
def test_each_shipped_gpu_recipe_fits_its_cards_as_estimated_and_its_host_waits_once(traced):
    recipes = [
        recipe.override({"model.preset": "llama3-8b"}) if recipe.model.source else recipe
        for recipe in map(Recipe.load, GPU_RECIPES)
    ]
    with ThreadPoolExecutor(2) as threads:  # a trace is a process of its own, on one core
        traces = dict(zip(GPU_RECIPES, threads.map(traced, recipes), strict=True))
    for name, trace in traces.items():
        assert (trace["fits"], trace["host_waits"]) == (True, 1), name
        assert trace["estimated_bytes"] == pytest.approx(trace["peak_bytes"], rel=0.05), name


def test_zero_1_sends_an_fp32_reduce_scatter_and_a_bf16_all_gather_and_sums_the_norms_once(traced):
    recipe = Recipe.load("llama2-13b", LLAMA3 | {"parallel.data": 31, "batch.micro_size": 1})
    trace, weights = traced(recipe), model_config(recipe.model).parameter_count / 2
    assert trace["sent_bytes"]["data"] == pytest.approx((4 + 2) * weights * 30 / 31, rel=1e-3)
    calls = {(each["axis"], each["collective"]): each["calls"] for each in trace["collectives"]}
    assert calls["tensor", "all-reduce"] == 2  # the norms' gradients, and the iteration's totals
    assert trace["waits"] == [{"place": trace["waits"][0]["place"], "count": 1}]
    assert trace["waits"][0]["place"].startswith("Rank._agree (rank.py:")


@pytest.mark.parametrize(
    ("gpu", "overrides"),
    [
        ("H100", {"parallel": {"data": 5, "zero": 3}, "memory.recompute": "full"}),
        ("A100", {"parallel": {"tensor": 2, "data": 4, "zero": 2}, "memory": {"offload": True}}),
        ("H100", {"parallel": {"tensor": 2, "data": 4}, "train.exact": True}),
        ("H100", {"parallel": {"tensor": 2, "data": 2}, "lora": {"rank": 16}, "memory.recompute": "none"}),
        ("V100", {"parallel": {"tensor": 4, "pipeline": 2, "data": 2, "zero": 0}, "data.seq_len": 2048}),
    ],
)
def test_other_settings_and_cards_wait_once_too_and_are_estimated_as_well(traced, gpu, overrides):
    trace = traced(Recipe.load("llama2-13b", LLAMA3 | overrides), gpu)
    assert trace["host_waits"] == 1
    assert trace["estimated_bytes"] == pytest.approx(trace["peak_bytes"], rel=0.05)


def test_a_wait_that_is_added_to_the_step_shows_with_its_place(traced, monkeypatch):
    entry = "tests.support.entries:trace_with_a_wait"
    monkeypatch.setattr(tracing, "Child", lambda address, _, arguments: Child(address, entry, arguments))
    trace = traced(Recipe.load("llama2-7b-tp1-dp8", {"model.config.num_hidden_layers": 1, "batch.micro_size": 1}))
    assert trace["host_waits"] == 1 + 256 // 8
    assert "entries.py" in trace["waits"][0]["place"]


@pytest.mark.parametrize(
    ("parallel", "precision"),
    [
        ({"tensor": 2, "data": 2, "sequence": True}, "fp32"),
        ({"pipeline": 2, "data": 2, "zero": 0}, "bf16"),
        ({"data": 3, "zero": 2}, "fp32"),
        ({"data": 2, "zero": 3}, "bf16"),
    ],
)
def test_the_trace_has_the_collectives_and_the_peak_of_real_ranks(bare, make_recipe, tmp_path, parallel, precision):
    (tmp_path / "ids.jsonl").write_text("".join(json.dumps({"input_ids": [n] * 64}) + "\n" for n in range(99)))
    sizes = {"hidden_size": 162, "intermediate_size": 503, "vocab_size": 2003, "num_hidden_layers": 6}
    sizes["tie_word_embeddings"] = True
    recipe = make_recipe(
        parallel=parallel,
        train__precision=precision,
        data={"sources": tmp_path / "ids.jsonl", "seq_len": 64},
        batch={"global_size": 15, "micro_size": 2},
        **{f"model__config__{key}": value for key, value in sizes.items()},
    )
    result = bare.train(recipe, entry="tests.support.measuring:two_iterations")
    layout = Layout(recipe.parallel.tensor, recipe.parallel.pipeline, recipe.parallel.data)
    trace = tracing.trace(recipe, result.prepared.config, layout, 2, precision, None, bare.server)
    real = {each["rank"]: each for each in result.others if isinstance(each, dict)}
    assert trace["collectives"] == real[trace["rank"]]["collectives"] != []
    assert trace["peak_bytes"] == pytest.approx(max(each["peak_bytes"] for each in real.values()), rel=0.05)


def test_the_command_traces_for_an_h100_where_there_is_no_gpu_and_says_what_does_not_fit():
    command = [sys.executable, "-m", "packtrain", "plan", "llama2-7b-tp1-dp8", "--trace"]
    command += ["model.config.num_hidden_layers=1", "batch.micro_size=32", "data.seq_len=32768"]
    text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "Traced: TP1 x PP1 x DP8 with micro-batches of 32" in text
    assert "that does not fit in" in text
    assert "data  reduce-scatter" in text
