"""Samples that ranks share, or that come in tiles, train as Transformers trains them whole in one process."""

import copy
import functools
import random

import pytest
import torch

from packtrain import InputError
from packtrain.metrics.log import Log
from packtrain.model.trained import trained_config
from packtrain.node.messages import TRAIN
from packtrain.preparation.prepared_run import PreparedRun
from packtrain.tools.eval import evaluate
from tests.conftest import ODD_LLAMA
from tests.support import reference
from tests.support.balancing import Balanced
from tests.support.other_models import SMALL
from tests.trainer import test_experts, test_parity
from tests.trainer.test_dpo import batches, dpo
from tests.trainer.test_exact import EXACT, bits
from tests.trainer.test_experts import assert_same_records, through
from tests.trainer.test_lora import assert_same_logits, curve, every_target, peft_model, train_like

TILES = "tests.support.entries:in_small_tiles"
TILES_AS_ON_CUDA = "tests.support.entries:in_small_tiles_as_on_cuda"
MODELS = {
    **SMALL,
    **test_experts.MODELS,
    **{name: ODD_LLAMA | settings for name, settings in test_parity.MODELS.items()},
    # It caps its attention scores and its logits.
    "gemma2": SMALL["granite"] | {"model_type": "gemma2", "head_dim": 10, "final_logit_softcapping": 2.0},
    # Fewer heads than ranks, and a window in one of its two layers.
    "two-heads": ODD_LLAMA
    | test_parity.MODELS["qwen2"]
    | {"num_attention_heads": 2, "num_key_value_heads": 1, "hidden_size": 28},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return functools.cache(lambda name: reference.make_model(tmp_path_factory.mktemp(name), MODELS[name]))


@pytest.fixture(scope="module")
def recipe(make_recipe, folder):
    def make(name, **more):
        usual = {"model": {"source": folder(name), "tokenizer": "bytes"}, "optim__schedule": "constant"}
        return make_recipe(**usual | {"train__iterations": 2, "checkpoint__every": 2, "data__seq_len": 53} | more)

    return make


def test_a_run_matches_transformers_through_context_sizes_above_its_heads(bare, recipe, folder, tmp_path):
    layouts = [{"context": 2, "zero": 0}, {"context": 5, "zero": 2}, {"context": 3, "zero": 3}]
    result, run = through(bare, recipe("two-heads"), [{"parallel": each} for each in layouts])
    expected = reference.load(folder("two-heads"))
    assert curve(result) == pytest.approx(train_like(expected, result), rel=1e-4)
    assert_same_logits(reference.load(run.export(tmp_path / "out")), expected)
    assert (result["cp"], result["world_size"]) == ([2, 2, 5, 5, 3, 3],) * 2
    assert set(result["tokens"]) == {7 * 53}


def _combination(seed):
    draw = random.Random(seed)
    names = ["qwen3_moe", "gemma3", "phi3", "biased", "ministral3", "olmo2", "mixtral", "smollm2"]
    name = names[seed % len(names)]
    context = draw.choice([1, 2, 2, 3])
    axis = (
        ["expert", "tensor", "pipeline", "data"][seed % 4] if seed < 4 else draw.choice(["tensor", "pipeline", "data"])
    )
    axis = "expert" if name in test_experts.MODELS and axis == "data" else axis
    zero = draw.randint(0, 1 if axis == "pipeline" else 3)
    parallel = {"context": context, axis: 2, "zero": zero, "sequence": draw.random() < 0.6}
    memories = [{"recompute": "full"}, {"offload_activations": True}, {}, {"recompute": "selective"}]
    memory = memories[(seed + seed // 8) % (4 if context > 1 else 2)]
    settings = {
        "parallel": parallel | ({"data": 2} if axis == "expert" else {}),
        "memory": memory | {"offload": zero > 0 and draw.random() < 0.2},
        "train__exact": zero < 3 and draw.random() < 0.25,
        "batch": {"global_size": draw.choice([3, 5]), "micro_size": draw.randint(1, 2)},
    }
    if name in test_experts.MODELS:
        settings["moe"] = {"balance": draw.choice(["sample", "global"]), "balance_weight": 0.03}
    return name, settings, draw.choice(["lora", "frozen", "all", "all"]), draw.choice([TILES, TILES_AS_ON_CUDA])


@pytest.mark.parametrize("seed", [2, 3, *(pytest.param(n, marks=pytest.mark.soak) for n in (0, 1, *range(4, 48)))])
def test_a_random_combination_matches_transformers_and_peft(bare, recipe, folder, seed, tmp_path):
    name, settings, what, entry = _combination(seed)
    expected = reference.load(folder(name))
    config = trained_config(recipe(name))
    if what == "lora":
        expected = peft_model(folder(name), **every_target(config))
        expected.save_pretrained(tmp_path / "adapter")
        settings["lora"] = {"source": tmp_path / "adapter"}
    elif what == "frozen":
        settings["model__freeze"] = random.Random(seed).sample(list(config.parameters), len(config.parameters) // 2)
        for each in settings["model__freeze"]:
            expected.get_parameter(each).requires_grad_(False)
    result, run = bare.run(recipe(name, **settings), entry=entry)
    if "moe" in settings:
        assert_same_records(result, Balanced(expected, settings["moe"]["balance"], 0.03))
    else:
        assert curve(result) == pytest.approx(train_like(expected, result), rel=1e-4)
    assert_same_logits(reference.load(run.export(tmp_path / "out")), expected)


@pytest.mark.parametrize(
    "parallel", [{"context": 3}, pytest.param({"context": 2, "tensor": 2, "sequence": True}, marks=pytest.mark.soak)]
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
