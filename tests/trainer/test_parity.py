"""Every layout trains as Transformers does in one process."""

import functools

import pytest
import torch

from packtrain.data.order.samples import Samples
from packtrain.node.launch import TRAIN
from tests.support import reference
from tests.support.parity import assert_same_logits, curve, rates, train_like
from tests.support.tiny_models import MODELS


@pytest.fixture(scope="module")
def check(bare, make_recipe, tmp_path_factory):
    @functools.cache
    def folder(model):
        return reference.make_model(tmp_path_factory.mktemp(model), MODELS[model])

    expected = {}

    def check(model, entry=TRAIN, iterations=4, **overrides):
        recipe = make_recipe(model__source=folder(model), model__config={}, train__iterations=iterations, **overrides)
        result = bare.train(recipe, entry=entry)
        if (model, iterations) not in expected:
            samples = Samples(result.prepared.data.plan, result.prepared.data.root)
            batches = [samples.train(range(n * 7, n * 7 + 7)) for n in range(iterations)]
            expected[model, iterations] = reference.train(folder(model), batches, recipe.optim, rates(iterations))
        losses, norms, weights = expected[model, iterations]
        assert min(norms) > recipe.optim.clip
        assert result["loss"] == pytest.approx(losses, rel=1e-4)
        assert result["grad_norm"] == pytest.approx(norms, rel=1e-4)
        torch.testing.assert_close(result.weights, weights, rtol=1e-4, atol=2e-5)

    return check


@pytest.mark.parametrize(
    ("tp", "dp", "zero"),
    [
        (1, 1, 0),
        (1, 2, 1),
        pytest.param(3, 2, 2, marks=pytest.mark.slow),
        pytest.param(4, 1, 3, marks=pytest.mark.slow),
        pytest.param(4, 2, 1, marks=pytest.mark.slow),
    ],
)
def test_tensor_and_data_parallelism_match_transformers(check, tp, dp, zero):
    check("llama", iterations=8, parallel={"tensor": tp, "data": dp, "zero": zero})


def test_exact_mode_matches_transformers(check):
    check("smollm2", parallel={"tensor": 2, "pipeline": 2, "data": 2, "sequence": True}, train__exact=True)


@pytest.mark.parametrize(
    "zero", [pytest.param(0, marks=pytest.mark.slow), pytest.param(1, marks=pytest.mark.slow), 2, 3]
)
def test_tied_embeddings_match_transformers(check, zero):
    check("smollm2", parallel={"tensor": 2, "data": 2, "zero": zero})


@pytest.mark.parametrize("family", ["llama2", "llama3", "biased", "mistral", "qwen2", "qwen3"])
def test_each_family_matches_transformers(check, family):
    check(family, parallel={"tensor": 2})


@pytest.mark.parametrize(
    "settings",
    [
        {"parallel": {"tensor": 2, "sequence": True}},
        pytest.param({"parallel": {"pipeline": 2}}, marks=pytest.mark.slow),
        pytest.param(
            {"parallel": {"tensor": 2, "data": 2, "zero": 3}, "memory": {"recompute": "full"}}, marks=pytest.mark.slow
        ),
    ],
    ids=["uneven tensor and sequence", "pipeline", "zero 3 and recomputation"],
)
def test_gemma_3_matches_transformers(check, settings):
    check("gemma3", **settings)


@pytest.mark.parametrize(
    "family",
    [
        "phi3",
        pytest.param("olmo2", marks=pytest.mark.slow),
        pytest.param("olmo3", marks=pytest.mark.slow),
        pytest.param("ministral3", marks=pytest.mark.slow),
    ],
)
def test_a_family_matches_transformers_through_changes_of_layout_and_so_does_its_export(
    bare, make_recipe, tmp_path, family
):
    base = reference.make_model(tmp_path / "base", MODELS[family])
    recipe = make_recipe(model={"source": base, "tokenizer": "bytes"}, optim__schedule="constant", checkpoint__every=2)
    layouts = {2: {"tensor": 2, "sequence": True}, 4: {"pipeline": 2}, 6: {"tensor": 2, "data": 2, "zero": 3}}
    records, checkpoint = [], None
    for last, parallel in layouts.items():
        result, run = bare.run(recipe.override({"parallel": parallel, "train.iterations": last}), checkpoint)
        records, checkpoint = records + result.records, result.checkpoints[last]
    result.records = records
    expected = reference.load(base)
    assert curve(result) == pytest.approx(train_like(expected, result), rel=1e-4)
    assert_same_logits(reference.load(run.export(tmp_path / "out")), expected)


@pytest.mark.slow
def test_more_ranks_than_kv_heads_match_transformers(check):
    check("one-kv-head", parallel={"tensor": 3, "data": 2, "zero": 3})


@pytest.mark.parametrize(
    ("model", "parallel"),
    [
        pytest.param("smollm2", {"tensor": 2, "pipeline": 2, "data": 2}, marks=pytest.mark.slow),
        ("seven-layers", {"pipeline": 3}),
        pytest.param("seven-layers", {"pipeline": 2, "schedule": "1f1b"}, marks=pytest.mark.slow),
        pytest.param("seven-layers", {"pipeline": 4, "data": 2, "zero": 0}, marks=pytest.mark.slow),
    ],
)
def test_pipelines_match_transformers(check, model, parallel):
    check(model, parallel=parallel)


@pytest.mark.parametrize(
    ("model", "parallel"),
    [
        ("biased", {"tensor": 2}),
        pytest.param("qwen3", {"tensor": 2, "data": 3, "zero": 3}, marks=pytest.mark.slow),
        pytest.param("smollm2", {"tensor": 4, "zero": 2}, marks=pytest.mark.slow),
    ],
)
def test_sequence_parallelism_matches_transformers(check, model, parallel):
    check(model, parallel=parallel | {"sequence": True})


@pytest.mark.parametrize("recompute", ["selective", "full"])
@pytest.mark.parametrize(
    "parallel", [{"tensor": 2, "sequence": True}, pytest.param({"data": 2, "zero": 3}, marks=pytest.mark.slow)]
)
def test_recomputation_matches_transformers(check, recompute, parallel):
    check("qwen3", parallel=parallel, memory={"recompute": recompute})


@pytest.mark.parametrize(
    "parallel",
    [
        pytest.param({"pipeline": 2, "data": 2}, marks=pytest.mark.slow),
        {"tensor": 2, "data": 2, "zero": 2},
        pytest.param({"tensor": 2, "data": 2, "zero": 3}, marks=pytest.mark.slow),
    ],
)
def test_offload_matches_transformers(check, parallel):
    check("smollm2", parallel=parallel, memory={"offload": True})


@pytest.mark.parametrize(
    ("model", "parallel"),
    [
        pytest.param("llama", {"tensor": 2, "data": 2, "zero": 0}, marks=pytest.mark.slow),
        pytest.param("smollm2", {"tensor": 2, "pipeline": 2, "data": 2, "sequence": True}, marks=pytest.mark.slow),
        ("smollm2", {"data": 3, "zero": 2}),
        ("qwen3", {"tensor": 2, "data": 2, "zero": 3, "sequence": True}),
    ],
)
def test_collectives_that_overlap_the_passes_match_transformers(check, model, parallel):
    check(model, "tests.support.entries:overlapping_as_on_cuda", parallel=parallel, batch__micro_size=4)
