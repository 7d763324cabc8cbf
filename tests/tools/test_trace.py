"""The GPU path at full size on fake tensors, and the trace itself against real ranks."""

import functools
import json
import re
import subprocess
import sys

import pytest

from benchmarks import gpu_paths
from benchmarks.gpu_rehearsal.recipes import gpu_recipes
from packtrain import Recipe
from packtrain.layout.gpus import named_gpu
from packtrain.layout.host_memory import host_memory
from packtrain.layout.memory import needed_memory
from packtrain.layout.ranks import Layout
from packtrain.layout.speed_model import Hardware
from packtrain.model.files import model_config
from packtrain.model.trained import trained_config
from packtrain.node.fork_server import Child
from packtrain.tools.plan import command as tool
from packtrain.tools.plan.trace import tracing
from packtrain.tools.plan.trace.matching import CollectiveCall, first_mismatch
from tests.support.combinations.checks import unexpected_waits

LLAMA3 = {"model.preset": "llama3.1-8b", "model.config.num_hidden_layers": 2, "data.seq_len": 8192}


@pytest.fixture
def traced(bare, monkeypatch):
    monkeypatch.setattr(tracing, "trace", functools.partial(tracing.trace, server=bare.server))

    def trace(recipe, gpu="H100"):
        cluster = Hardware.of_gpus(named_gpu(gpu), 64, 8, recipe.train.precision, None)
        return tool.trace_recipe(recipe, trained_config(recipe), cluster)

    return trace


@pytest.fixture
def planted(monkeypatch):
    def plant(name):
        entry = f"tests.support.entries:{name}"
        monkeypatch.setattr(tracing, "Child", lambda address, _, arguments: Child(address, entry, arguments))

    return plant


def small_trace(bare, layout, **overrides):
    """Of every rank."""
    settings = {"model.preset": "smollm2-135m", "model.config.num_hidden_layers": 2, "data.seq_len": 512}
    parallel = {"tensor": layout.tensor, "pipeline": layout.pipeline, "data": layout.data}
    recipe = Recipe.load("llama2-13b", settings | {"parallel": parallel, "batch.global_size": 4} | overrides)
    config = trained_config(recipe)
    return tracing.trace(recipe, config, layout, 1, "bf16", named_gpu("H100"), bare.server, every_rank=True)


@pytest.mark.slow
@pytest.mark.soak
@pytest.mark.parametrize("name", gpu_recipes())
def test_each_shipped_gpu_recipe_fits_its_cards_as_estimated_and_its_host_waits_once(traced, name):
    recipe = gpu_recipes()[name]
    # A pipeline's stages are traced one by one, so here it has fewer layers. `make gpu-rehearsal` has them all.
    trace = traced(recipe.override({"model.config.num_hidden_layers": 12} if recipe.parallel.pipeline > 1 else {}))
    assert (trace["fits"], unexpected_waits(trace, recipe, named_gpu("H100")), trace["problems"]) == (True, 1, [])
    assert trace["estimated_bytes"] == pytest.approx(trace["peak_bytes"], rel=0.05)


@pytest.mark.parametrize(("expert", "waits"), [(1, 0), pytest.param(2, 2 * 2, marks=pytest.mark.slow)])
def test_routing_makes_the_host_wait_once_a_layer_and_micro_batch_and_only_where_tokens_travel(bare, expert, waits):
    settings = {"model.config.num_hidden_layers": 2, "batch.global_size": 4, "moe.balance": "sample"}
    recipe = Recipe.load("qwen3-30b-a3b", settings | {"parallel": {"data": 2, "expert": expert}})
    layout = Layout.of(recipe.parallel, 2)
    trace = tracing.trace(
        recipe, trained_config(recipe), layout, 1, "bf16", named_gpu("H100"), bare.server, 0, expert > 1
    )
    assert (recipe.memory.recompute, trace["host_waits"], trace["problems"]) == ("full", 1 + waits, [])
    assert trace["estimated_bytes"] == pytest.approx(trace["peak_bytes"], rel=0.05)


def test_tiles_with_offload_wait_once_race_nowhere_and_pin_what_plan_says(bare):
    settings = {"model.preset": "llama3.2-1b", "model.config.num_hidden_layers": 3, "data.seq_len": 70_001}
    settings |= {"parallel": {"context": 2, "zero": 2}, "memory.offload_activations": True, "batch.global_size": 1}
    recipe = Recipe.load("llama3.1-8b-128k", settings)
    config, layout = trained_config(recipe), Layout(context=2)
    trace = tracing.trace(recipe, config, layout, 1, "bf16", named_gpu("H100"), bare.server, 0, every_rank=True)
    assert (trace["host_waits"], trace["problems"]) == (1, [])
    assert trace["estimated_bytes"] == pytest.approx(trace["peak_bytes"], rel=0.05)
    host = host_memory(recipe, config, layout, 2, 1, 2)
    of_both_ranks = host.activations + host.snapshots / 2  # a trace takes one snapshot, and so pins one of two slots
    assert trace["pinned_host_bytes"] == pytest.approx(of_both_ranks / 2, rel=0.01)


@pytest.mark.slow
def test_a_replica_with_a_row_less_can_be_the_fullest_in_a_pipeline(bare):
    """Its last micro-batch, beside which the most are waiting, is a full one."""
    settings = {"batch": {"global_size": 17, "micro_size": 4}, "model.config.num_hidden_layers": 2}
    settings |= {"model.preset": "smollm2-135m", "data.seq_len": 4096, "parallel": {"pipeline": 2, "data": 2}}
    recipe = Recipe.load("llama2-13b", settings)
    trace = tracing.trace(recipe, trained_config(recipe), Layout(1, 2, 2), 4, "bf16", named_gpu("H100"), bare.server, 2)
    assert trace["rank"] == 3
    assert trace["estimated_bytes"] == pytest.approx(trace["peak_bytes"], rel=0.05)


@pytest.mark.parametrize(
    "frozen",
    [{"lora": {"rank": 16}}, pytest.param({"model.freeze": "*_proj"}, marks=pytest.mark.slow)],
    ids=["lora", "frozen"],
)
def test_full_recomputation_keeps_only_each_layers_input_where_weights_are_frozen(traced, frozen):
    settings = LLAMA3 | frozen | {"parallel": {}, "memory.recompute": "full", "batch": {"global_size": 1}}
    two, four = (Recipe.load("llama2-13b", settings | {"model.config.num_hidden_layers": count}) for count in (2, 4))
    weights = 2 * sum(model_config(two.model).layer_weights)
    inputs = 2 * 2 * 8192 * 4096
    assert traced(four)["peak_bytes"] - traced(two)["peak_bytes"] - weights < 1.5 * inputs


@pytest.mark.parametrize(
    ("bug", "layout", "found"),
    [
        pytest.param(
            "trace_with_swapped_sums",
            Layout(2, 1, 2),
            r"deadlock: rank 0 .* tensor axis.* rank 1 .* data axis",
            marks=pytest.mark.slow,
        ),
        ("trace_with_a_send_before_each_receive", Layout(1, 2, 1), r"deadlock: rank 0 .* 0 to 1 .*rank 1 .* 1 to 0"),
        ("trace_without_waiting_for_the_weights", Layout(1, 1, 2), "reads a tensor that the data axis's NCCL stream"),
        pytest.param(
            "trace_with_a_snapshot_that_does_not_wait_for_the_step",
            Layout(1, 1, 1),
            "GpuFiller.fill.*the compute stream",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_planted_deadlock_or_race_is_found(bare, planted, bug, layout, found):
    planted(bug)
    assert re.search(found, small_trace(bare, layout)["problems"][0])


def test_ranks_that_send_different_sizes_are_named():
    programs = {
        rank: [CollectiveCall("data", (0, 1), f"all-reduce of {size} float32", "f")] for rank, size in enumerate((5, 7))
    }
    assert re.match("rank 0 calls all-reduce of 5 .* where rank 1 calls all-reduce of 7", first_mismatch(programs))
    assert "rank 1 has made its last call" in first_mismatch(programs | {1: []})


@pytest.mark.slow
def test_zero_3_on_one_replica_waits_once_and_so_do_a_snapshot_and_a_digest(bare):
    assert small_trace(bare, Layout(1, 1, 1), **{"parallel.zero": 3})["host_waits"] == 1
    occasional = small_trace(bare, Layout(1, 1, 2), **{"train.exact": True})["occasional_waits"]
    assert [(each["occasion"], each["count"]) for each in occasional] == [
        ("snapshot", 1),
        ("cross-check", 1),
        ("digest", 1),
    ]


@pytest.mark.parametrize(("vocabulary", "tp"), [pytest.param(128258, 1, marks=pytest.mark.slow), (128256, 7)])
def test_products_are_aligned_at_any_vocabulary_and_split(traced, vocabulary, tp):
    shape = {"num_hidden_layers": 1, "vocab_size": vocabulary, "intermediate_size": 11008, "num_key_value_heads": 32}
    settings = {"model.config": shape, "parallel": {"tensor": tp}, "batch": {"global_size": 1}}
    assert traced(Recipe.load("llama2-13b", LLAMA3 | settings))["misaligned_share"] < 1e-3


def test_the_host_memory_of_offload_is_what_the_ranks_pin_and_as_much_again_for_adams_moments(traced):
    recipe = Recipe.load(
        "llama2-13b", LLAMA3 | {"parallel": {"data": 8}, "memory.offload": True, "batch.global_size": 8}
    )
    stated = tool.plan(recipe, "H100", 1, 8, None)["recipe"]["host_bytes"]["offload"]
    assert stated == pytest.approx(2 * 8 * traced(recipe)["pinned_host_bytes"], rel=1e-3)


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
        pytest.param("H100", {"parallel": {"data": 5, "zero": 3}, "memory.recompute": "full"}, marks=pytest.mark.slow),
        ("A100", {"parallel": {"tensor": 2, "data": 4, "zero": 2}, "memory": {"offload": True}}),
        pytest.param("H100", {"parallel": {"tensor": 2, "data": 4}, "train.exact": True}, marks=pytest.mark.slow),
        pytest.param(
            "H100",
            {"parallel": {"tensor": 2, "data": 2}, "lora": {"rank": 16}, "memory.recompute": "none"},
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "V100",
            {"parallel": {"tensor": 4, "pipeline": 2, "data": 2, "zero": 0}, "data.seq_len": 2048},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_other_settings_and_cards_wait_once_too_and_are_estimated_as_well(traced, gpu, overrides):
    trace = traced(Recipe.load("llama2-13b", LLAMA3 | overrides), gpu)
    assert trace["host_waits"] == 1
    assert trace["estimated_bytes"] == pytest.approx(trace["peak_bytes"], rel=0.05)


def test_a_wait_that_is_added_to_the_step_shows_with_its_place(traced, planted):
    planted("trace_with_a_wait")
    trace = traced(Recipe.load("llama2-7b-tp1-dp8", {"model.config.num_hidden_layers": 1, "batch.micro_size": 1}))
    assert trace["host_waits"] == 1 + 256 // 8
    assert "entries.py" in trace["waits"][0]["place"]


@pytest.mark.parametrize(
    ("parallel", "precision"),
    [
        pytest.param({"tensor": 2, "data": 2, "sequence": True}, "fp32", marks=pytest.mark.slow),
        pytest.param({"pipeline": 2, "data": 2, "zero": 0}, "bf16", marks=pytest.mark.slow),
        ({"data": 3, "zero": 2}, "fp32"),
        pytest.param({"data": 2, "zero": 3}, "bf16", marks=pytest.mark.soak),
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
    trace = tracing.trace(
        recipe, result.prepared.config, layout, 2, precision, None, bare.server, deferred=layout.pipeline
    )
    real = {each["rank"]: each for each in result.others if isinstance(each, dict)}
    assert trace["collectives"] == real[trace["rank"]]["collectives"] != []
    assert trace["peak_bytes"] == pytest.approx(max(each["peak_bytes"] for each in real.values()), rel=0.05)


@pytest.mark.slow
def test_the_command_traces_for_an_h100_where_there_is_no_gpu_and_says_what_does_not_fit():
    command = [sys.executable, "-m", "packtrain", "plan", "llama2-7b-tp1-dp8", "--trace"]
    command += ["model.config.num_hidden_layers=1", "batch.micro_size=32", "data.seq_len=32768"]
    text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "Traced: TP1 x PP1 x DP8 with micro-batches of 32" in text
    assert "that does not fit in" in text
    assert "data  reduce-scatter" in text


@pytest.mark.slow
def test_llama_3_8b_with_lora_at_length_4096_fits_a_card_of_24_gib(traced):
    settings = {"model.preset": "llama3.1-8b", "data.seq_len": 4096, "memory.recompute": "full", "batch.micro_size": 1}
    assert needed_memory(traced(Recipe.load("llama3-8b-lora", settings))["peak_bytes"], "cuda") < 24 << 30


FROZEN_FIRST_LAYERS = {
    "model.config.num_hidden_layers": 4,
    "model.freeze": ["model.embed_tokens", "model.layers.[01]"],
    "memory.offload_activations": True,
}


def test_only_the_inputs_that_a_backward_pass_takes_back_are_offloaded(bare):
    trace = small_trace(bare, Layout(), **FROZEN_FIRST_LAYERS)
    copies = next(each["launches"] for each in trace["work"] if each["function"] == "Offloader._copy")
    assert (trace["problems"], copies) == (
        [],
        4 * 3,
    )  # two layers' inputs go out, and the last has not left by its turn


def test_memory_that_is_freed_while_it_is_pinned_or_being_copied_to_is_found(bare, planted):
    planted("trace_that_offloads_and_forgets_frozen_inputs")
    problems = " ".join(small_trace(bare, Layout(), **FROZEN_FIRST_LAYERS)["problems"])
    assert "is freed while it is still registered" in problems
    assert re.search(r"a tensor is freed while the stream from Offloader.* may still be using it", problems)


def test_the_counted_flops_are_the_models_and_a_weight_gradient_moves_its_factors_and_its_total(bare):
    trace = small_trace(bare, Layout(), **{"model.config.tie_word_embeddings": False})
    config = model_config(Recipe.load("llama2-13b", {"model.preset": "smollm2-135m"}).model)
    layer = config.layer_weights[0]
    assert trace["flops"] == 4 * 6 * (512 * 2 * layer + 511 * config.vocab_size * config.hidden_size)
    gradients = next(each for each in trace["work"] if each["function"] == "add_product_")
    totals = 2 * layer + config.vocab_size * config.hidden_size  # in fp32: written four times, and read three
    assert 7 * 4 * totals < gradients["traffic_bytes"] < 2 * 7 * 4 * totals


@pytest.mark.slow
@pytest.mark.parametrize("gpu", ["A100", "RTX 5090"])
def test_the_experts_launches_do_not_grow_with_their_number_and_the_host_does_not_wait_for_them(bare, gpu):
    few, many = (
        gpu_paths.one_micro_batch(gpu_paths.Case(gpu_paths.QWEN3_30B | {"num_experts": count}, gpu, 512), bare.server)
        for count in (9, 128)
    )
    launches = [sum(n for (_, field), n in work.items() if field == "launches") for work, *_ in (few, many)]
    assert (launches[0], few[1], many[1]) == (launches[1], 0, 0)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sinks", "cap-context"])
def test_attention_with_sinks_or_a_cap_makes_no_matrix_of_scores(bare, name):
    """Such a matrix would make the traffic grow with the square of the length.

    A rank's share is a whole number of tiles and of Gemma 2's windows, since a partial one adds traffic in a step.
    """
    case = gpu_paths.CASES[name]
    works = (gpu_paths.one_micro_batch(case._replace(seq_len=n * 16384), bare.server)[0] for n in (1, 2, 3))
    short, middle, long = (sum(n for (_, field), n in each.items() if field == "traffic_bytes") for each in works)
    assert long - middle == pytest.approx(middle - short, rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["delta-rule", "mamba"])
def test_a_recurrent_layer_calls_each_kernel_once_a_pass_whatever_the_documents(bare, name):
    work = gpu_paths.one_micro_batch(gpu_paths.CASES[name], bare.server)[0]
    assert (work["fla.causal_conv1d", "launches"], work["fla.chunk_scan", "launches"]) == (2, 2)
