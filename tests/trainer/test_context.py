"""Samples that ranks share, or that come in tiles, train as Transformers trains them whole in one process."""

import copy
import functools

import pytest
import torch

from packtrain import InputError
from packtrain.metrics.log import Log
from packtrain.node.launch import TRAIN
from packtrain.preparation.prepared_run import PreparedRun
from packtrain.tools.eval import evaluate
from tests.support import reference
from tests.support.exact_runs import EXACT, bits
from tests.support.layout_changes import through
from tests.support.parity import assert_same_logits, curve, train_like
from tests.support.plain_dpo import dpo
from tests.support.prepared_data import batches
from tests.support.tiny_models import MODELS

TILES = "tests.support.entries:in_small_tiles"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return functools.cache(lambda name: reference.make_model(tmp_path_factory.mktemp(name), MODELS[name]))


@pytest.fixture(scope="module")
def recipe(make_recipe, folder):
    def make(name, **more):
        usual = {"model": {"source": folder(name), "tokenizer": "bytes"}, "optim__schedule": "constant"}
        return make_recipe(**usual | {"train__iterations": 2, "checkpoint__every": 2, "data__seq_len": 53} | more)

    return make


@pytest.mark.slow
def test_a_run_matches_transformers_through_context_sizes_above_its_heads(bare, recipe, folder, tmp_path):
    layouts = [{"context": 2, "zero": 0}, {"context": 5, "zero": 2}, {"context": 3, "zero": 3}]
    result, run = through(bare, recipe("two-heads"), [{"parallel": each} for each in layouts])
    expected = reference.load(folder("two-heads"))
    assert curve(result) == pytest.approx(train_like(expected, result), rel=1e-4)
    assert_same_logits(reference.load(run.export(tmp_path / "out")), expected)
    assert (result["cp"], result["world_size"]) == ([2, 2, 5, 5, 3, 3],) * 2
    assert set(result["tokens"]) == {7 * 53}


@pytest.mark.parametrize(
    "parallel",
    [
        pytest.param({"context": 3}, marks=pytest.mark.slow),
        pytest.param({"context": 2, "tensor": 2, "sequence": True}, marks=pytest.mark.soak),
    ],
)
def test_dpo_matches_plain_torch(bare, recipe, folder, preferences, parallel):
    settings = {"objective": {"kind": "dpo", "beta": 0.3}, "data": {"sources": preferences, "seq_len": 90}}
    settings |= {"parallel": parallel, "memory__recompute": "full", "batch__global_size": 3}
    result = bare.train(recipe("two-heads", **settings), entry=TILES)
    model, optim = reference.load(folder("two-heads")), result.prepared.recipe.optim
    initial, adam = copy.deepcopy(model), reference.adamw(list(model.parameters()), optim)
    for record, rows in zip(result.records, batches(result), strict=True):
        loss = dpo(model, initial, rows)[0]
        loss.backward()
        expected = [loss.item(), reference.step(adam, optim, record["lr"])]
        assert [record["loss"], record["grad_norm"]] == pytest.approx(expected, rel=1e-4)


def test_an_objective_of_ones_own_and_validation_are_as_in_one_process(bare, recipe):
    own = recipe("llama", objective="tests.support.toy_objective:Toy", data__validation=0.1, train__validate_samples=5)
    alone = bare.train(own)
    weights = alone.weights
    shared = bare.train(own.override({"parallel.context": 2, "memory.recompute": "full"}), entry=TILES)
    for key in ("loss", "grad_norm", "value_error", "trained_tokens", "validation_loss", "validation_tokens"):
        assert shared.records[-1][key] == pytest.approx(alone.records[-1][key], rel=1e-4)
    torch.testing.assert_close(shared.weights, weights, rtol=1e-4, atol=2e-5)


def test_eval_scores_alike_at_any_context_size(folder, corpus):
    settings = ["model.tokenizer=bytes", "data.seq_len=53", "train.validate_samples=5"]
    alone, shared = (evaluate(str(folder("llama")), str(corpus), [*settings, f"parallel.context={n}"]) for n in (1, 2))
    assert shared == pytest.approx(alone, rel=1e-5)


@pytest.mark.slow
def test_an_exact_run_keeps_its_bits_at_another_replica_count(bare, recipe):
    exact = recipe("two-heads", **EXACT | {"train__iterations": 4, "batch__global_size": 4})
    exact = exact.override({"memory.offload_activations": True})
    one = bare.train(exact.override({"parallel": {"context": 2}}), entry=TILES)
    two = bare.train(exact.override({"parallel": {"context": 2, "data": 2, "zero": 2}}), one.checkpoints[2], TILES)
    assert bits(two) == bits(one, 2)


@pytest.mark.parametrize(
    ("name", "parallel"),
    [
        ("gpt_oss", {"context": 3}),  # with a window and sinks
        pytest.param("gemma4_text", {"context": 2, "zero": 3}, marks=pytest.mark.slow),
        pytest.param("deepseek_v3", {"context": 2, "data": 2, "expert": 2}, marks=pytest.mark.soak),
    ],
)
def test_a_model_of_transformers_shares_its_samples(bare, recipe, folder, name, parallel):
    result = bare.train(recipe(name, parallel=parallel, memory__offload_activations=True), entry=TRAIN)
    assert result.prepared.config.implementation == "transformers"
    assert curve(result) == pytest.approx(train_like(reference.load(folder(name)), result), rel=1e-4)


def test_a_model_that_mixes_tokens_outside_attention_is_refused_by_name(recipe):
    with pytest.raises(InputError, match=r"parallel\.context is 2, .*NemotronHMamba2Mixer"):
        PreparedRun.prepare(recipe("nemotron_h", parallel__context=2), Log(quiet=True))


def test_a_phase_extends_the_context_as_transformers_would_with_the_new_rope(bare, recipe, folder, tmp_path):
    rope = {"rope_theta": 300.0, "rope_scaling": {"rope_type": "linear", "factor": 2.0}, "max_position_embeddings": 256}
    changes = {"data.seq_len": 101, "model.config": rope, "parallel.context": 2}
    extended = recipe("llama", train__iterations=4, checkpoint__every=0, phases=[{"start": 3, "set": changes}])
    first = bare.train(extended)
    second, run = bare.run(extended, first.checkpoints[2])
    assert (first["world_size"], second["world_size"], second["seq_len"]) == ([1, 1], [2, 2], [101, 101])

    model = reference.load(folder("llama"))
    later = reference.load(reference.make_model(tmp_path / "later", MODELS["llama"] | rope))
    adam = reference.adamw(list(model.parameters()), extended.optim)
    first.records += second.records
    for record, rows in zip(first.records, batches(first), strict=True):
        if record["iteration"] == 3:
            model.model.rotary_emb = later.model.rotary_emb
        total, count = reference.summed_loss(model, rows.input_ids, rows.labels, rows.position_ids)
        (total / count).backward()
        expected = [total.item() / count, reference.step(adam, extended.optim, record["lr"])]
        assert [record["loss"], record["grad_norm"]] == pytest.approx(expected, rel=1e-4)
    exported = reference.load(run.export(tmp_path / "out"))
    assert exported.config.max_position_embeddings == 256
    assert_same_logits(exported, model)
