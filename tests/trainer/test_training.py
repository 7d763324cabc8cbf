"""Continuing, precision, skipped iterations and what the records say, with real ranks."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch

from packtrain import RunError
from packtrain.data.order.samples import Samples
from packtrain.metrics.fields import TIMERS
from packtrain.node.messages import Notice
from tests.support.bare import weights_of

TP2_DP2 = {"tensor": 2, "data": 2, "zero": 2}


@pytest.fixture(scope="module")
def whole(bare, make_recipe):
    return bare.train(make_recipe(parallel=TP2_DP2, checkpoint__every=4, data__validation=0.1, train__validate_every=4))


@pytest.fixture(scope="module")
def again(bare, make_recipe):
    def train(restore=None, entry="packtrain.trainer.main:train", **overrides):
        return bare.train(make_recipe(data__validation=0.1, train__validate_every=4, **overrides), restore, entry)

    return train


def test_the_same_layout_continues_bit_for_bit(whole, again):
    continued = again(whole.checkpoints[4], parallel=TP2_DP2)
    assert continued["iteration"] == [5, 6, 7, 8]
    assert (continued["loss"], continued["grad_norm"]) == (whole["loss"][4:], whole["grad_norm"][4:])
    for kind in ("weight", "exp_avg", "exp_avg_sq"):
        ours, theirs = (weights_of(run.checkpoints[8], kind) for run in (continued, whole))
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize("parallel", [{"data": 3, "zero": 3}, {"tensor": 3, "zero": 0}])
def test_another_layout_continues_the_same_run(whole, again, parallel):
    continued = again(whole.checkpoints[4], parallel=parallel, batch__micro_size=3)
    assert continued["loss"] == pytest.approx(whole["loss"][4:], rel=1e-4)
    assert continued["grad_norm"] == pytest.approx(whole["grad_norm"][4:], rel=1e-4)
    torch.testing.assert_close(continued.weights, whole.weights, rtol=1e-4, atol=2e-5)
    assert continued.records[-1]["validation_loss"] == pytest.approx(whole.records[-1]["validation_loss"], rel=1e-5)


@pytest.mark.slow
def test_a_run_goes_from_a_pipeline_to_tensor_parallelism_and_back(whole, again):
    first = again(parallel={"pipeline": 2}, checkpoint__every=2)
    second = again(first.checkpoints[2], parallel={"tensor": 2}, checkpoint__every=2)
    third = again(second.checkpoints[6], parallel={"pipeline": 2, "data": 2})
    assert first["loss"][:2] + second["loss"][:4] + third["loss"] == pytest.approx(whole["loss"], rel=1e-4)
    torch.testing.assert_close(third.weights, whole.weights, rtol=1e-4, atol=2e-5)
    assert third.records[-1]["validation_loss"] == pytest.approx(whole.records[-1]["validation_loss"], rel=1e-5)


def test_validation_counts_every_held_out_token_once(whole, tmp_path):
    from packtrain.checkpoint.model_folder import ModelFolderContents, write_model
    from tests.support import reference

    data = whole.prepared.data
    rows = Samples(data.plan, data.root).validation(range(data.plan.phases[0].validation_samples))
    write_model(ModelFolderContents.of(whole.checkpoints[8]), tmp_path, "fp32", shard_bytes=60_000)
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    total, count = reference.summed_loss(reference.load(tmp_path), rows.input_ids, rows.labels, rows.position_ids)
    last = whole.records[-1]
    assert [record["iteration"] for record in whole.records if "validation_loss" in record] == [4, 8]
    assert rows.tokens == data.report["validation"]["tokens"]
    assert last["validation_tokens"] == count
    assert last["validation_loss"] == pytest.approx(total.item() / count, rel=1e-5)
    assert last["validation_perplexity"] == pytest.approx(math.exp(last["validation_loss"]))


@pytest.mark.slow
def test_two_replicas_of_64_equal_one_of_128(bare, make_recipe):
    common = {"batch__global_size": 128, "data__seq_len": 16}
    two = bare.train(make_recipe(parallel__data=2, batch__micro_size=64, **common))
    one = bare.train(make_recipe(batch__micro_size=128, **common))
    assert two["loss"] == pytest.approx(one["loss"], rel=1e-5)
    assert two["grad_norm"] == pytest.approx(one["grad_norm"], rel=1e-5)


def test_tokens_are_counted_once_and_without_padding(bare, make_recipe, tmp_path):
    (tmp_path / "short.txt").write_text("a" * 49)  # with its end token, a full sample and 13 tokens of another
    overrides = {"data__sources": tmp_path / "short.txt", "batch__global_size": 2, "train__iterations": 2}
    record = bare.train(make_recipe(parallel={"tensor": 2, "data": 2}, **overrides)).records[-1]
    assert (record["tokens"], record["trained_tokens"]) == (50, 49)
    assert record["tokens_per_s"] == pytest.approx(50_000 / record["iteration_ms"])
    assert record["tokens_per_s_per_device"] == pytest.approx(record["tokens_per_s"] / 4)
    assert 0 < record["mfu"] < 1
    assert [rank["rank"] for rank in record["ranks"]] == [0, 1, 2, 3]


@pytest.mark.parametrize(("precision", "bound"), [("bf16", 5e-3), ("fp16", 1e-3)])
@pytest.mark.parametrize(
    "zero", [pytest.param(0, marks=pytest.mark.slow), 1, pytest.param(2, marks=pytest.mark.slow), 3]
)
def test_half_precision_tracks_fp32(whole, again, precision, bound, zero):
    entry = "tests.support.entries:" + ("reports_its_engine" if precision == "bf16" else "quick_loss_scale")
    half = again(entry=entry, parallel={"tensor": 1 + zero % 2, "data": 2, "zero": zero}, train__precision=precision)
    assert half["loss"] == pytest.approx(whole["loss"], rel=bound)
    assert half["grad_norm"] == pytest.approx(whole["grad_norm"], rel=10 * bound)
    assert any((weight != weight.bfloat16()).any() for weight in half.weights.values())  # the masters are fp32
    if precision == "fp16":
        assert half["loss_scale"] == [512, 512, 1024, 1024, 2048, 2048, 4096, 4096]
    else:
        reports = [each for each in half.others if isinstance(each, dict)]
        assert reports[0] == {
            "optimised": 0.5 if zero else 1,
            "held_whole": zero < 3,
            "dtypes": ("torch.bfloat16", "torch.float32"),
            "misaligned": 0,
            "ray": False,
        }


@pytest.mark.slow
def test_a_tied_pipeline_tracks_fp32_in_bf16(again):
    tied = {"model__config__tie_word_embeddings": True}
    half, full = again(parallel={"pipeline": 2, "data": 2}, train__precision="bf16", **tied), again(**tied)
    assert half["loss"] == pytest.approx(full["loss"], rel=5e-3)
    assert half["grad_norm"] == pytest.approx(full["grad_norm"], rel=5e-2)


@pytest.mark.parametrize(
    ("zero", "precision"),
    [
        pytest.param(0, "fp32", marks=pytest.mark.slow),
        (1, "fp32"),
        pytest.param(2, "fp32", marks=pytest.mark.slow),
        pytest.param(3, "fp32", marks=pytest.mark.slow),
        (0, "bf16"),
        pytest.param(1, "bf16", marks=pytest.mark.slow),
        (3, "fp16"),
    ],
)
def test_a_gradient_that_is_not_finite_skips_the_iteration_on_every_rank(bare, make_recipe, zero, precision):
    parallel = {"tensor": 2, "data": 2, "zero": zero}
    recipe = make_recipe(parallel=parallel, train__iterations=4, train__precision=precision, checkpoint__every=1)
    result = bare.train(recipe, entry="tests.support.entries:nan_on_one_rank")
    assert result["skipped"] == [False, False, True, False]
    assert result["skipped_iterations"] == [0, 0, 1, 1]
    assert result["grad_norm"][2] is None
    assert result["loss_scale"][3] == (256 if precision == "fp16" else 1)
    for kind in ("weight", "exp_avg", "exp_avg_sq"):
        before, after = (weights_of(result.checkpoints[n], kind) for n in (2, 3))
        torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert all(weight.isfinite().all() for weight in result.weights.values())


def test_the_chosen_iterations_and_ranks_are_traced_and_the_phases_add_up(again):
    result = again(parallel={"data": 2}, profile={"iterations": [2], "ranks": [1]}, train__iterations=3)
    (trace,) = Path(result.prepared.recipe.run.dir, "profiles").iterdir()
    assert trace.name == "iteration-2-rank-1.json"
    assert "ChunkedLoss" in {event.get("name") for event in json.loads(trace.read_text())["traceEvents"]}
    record = result.records[0]
    own = sum(rank["iteration_ms"] for rank in record["ranks"]) / 2
    assert 0.5 * own < sum(record[f"{timer}_ms"] for timer in TIMERS) <= own


@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler on a CPU")
@pytest.mark.slow
def test_compiled_kernels_give_the_same_result(whole, again):
    compiled = again(parallel={"data": 1}, train__compile=True)
    assert compiled["loss"] == pytest.approx(whole["loss"], rel=1e-4)
    assert compiled["grad_norm"] == pytest.approx(whole["grad_norm"], rel=1e-4)


@pytest.mark.slow
def test_nothing_is_compiled_again_for_validation_a_one_row_chunk_or_an_empty_micro_batch(bare, make_recipe):
    qwen3 = {"model__config__model_type": "qwen3", "model__config__head_dim": 10}  # one rank gets one KV head
    recipe = make_recipe(
        parallel={"tensor": 2, "data": 2, "zero": 2},
        batch={"global_size": 5, "micro_size": 2},
        train={"iterations": 6, "compile": True, "validate_every": 2, "validate_samples": 6},
        data__validation=0.1,
        **qwen3,
    )
    result = bare.train(recipe, entry="tests.support.entries:counts_its_compiles")
    assert {each for each in result.others if isinstance(each, tuple | Notice)} == {("compiled in", 1)}


@pytest.mark.slow
def test_a_group_that_does_not_connect_names_its_nodes_and_the_interface(bare, make_recipe):
    expected = r"data group did not connect \(no answer in 3 s\).* local \(.*, interface lo\); set GLOO_SOCKET_IFNAME"
    with pytest.raises(RunError, match=expected):
        bare.train(make_recipe(parallel={"data": 2}), entry="tests.support.entries:never_connects")


@pytest.mark.skipif(torch.cuda.device_count() < 1, reason="needs a GPU")
@pytest.mark.parametrize("zero", [0, 1, 2, 3])
def test_cuda_gives_the_cpus_result(whole, make_recipe, zero):
    from tests.support.bare import Bare

    parallel = {"data": min(torch.cuda.device_count(), 2), "zero": zero}
    gpu = Bare("cuda")
    result = gpu.train(make_recipe(data__validation=0.1, parallel=parallel), snapshots=True)
    gpu.server.close()
    assert result["loss"] == pytest.approx(whole["loss"], rel=1e-4)
    torch.testing.assert_close(result.weights, whole.weights, rtol=1e-4, atol=2e-5)


def test_an_override_that_deepspeed_no_longer_has_ends_the_start_by_name(again):
    with pytest.raises(RunError, match=r"has no DeepSpeedEngine\._broadcast_model, which Packtrain overrides"):
        again(entry="tests.support.entries:meets_a_deepspeed_with_another_name")
