"""Another loss, an added weight and frozen weights, none of which the rest of the package knows about."""

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from packtrain import InputError
from packtrain.data.order.samples import Samples
from packtrain.layout.memory import rank_memory
from packtrain.layout.ranks import Layout
from packtrain.metrics.log import Log
from packtrain.model.exported import export_model
from packtrain.preparation.prepared_run import PreparedRun
from packtrain.storage.location import Location
from packtrain_models.boxes import Box
from packtrain_models.files.weights import RandomWeights
from tests.support import reference
from tests.support.bare import steered, weights_of
from tests.support.toy_objective import is_frozen, toy_loss

TOY = "tests.support.toy_objective:Toy"


@pytest.fixture(scope="module")
def recipe(make_recipe, odd_llama):
    return lambda **more: make_recipe(
        model__source=odd_llama, model__config={}, checkpoint__every=4, **{"objective": TOY} | more
    )


@pytest.fixture(scope="module")
def whole(bare, recipe):
    return bare.train(recipe(parallel={"tensor": 2, "data": 2, "sequence": True}), snapshots=True)


def test_it_trains_as_plain_torch_does(whole, odd_llama):
    prepared, model = whole.prepared, reference.load(odd_llama)
    RandomWeights(prepared.config, 0).read("value_head.weight", Box(0, 1, 0, 54), head := torch.empty(1, 54))
    weights = dict(model.named_parameters()) | {"value_head.weight": head.requires_grad_()}
    trained = [each for name, each in weights.items() if each.requires_grad_(not is_frozen(name)).requires_grad]
    optim, samples = prepared.recipe.optim, Samples(prepared.data.plan, prepared.data.root)
    adam = reference.adamw(trained, optim)
    for record in whole.records:
        sums = [0, 0, 0]
        rows = samples.train(range(record["consumed_samples"] - 7, record["consumed_samples"]))
        for ids, labels in reference.documents(rows.input_ids, rows.labels, rows.position_ids):
            hidden, targets = model.model(ids[None]).last_hidden_state[0][labels != -100], labels[labels != -100]
            parts = toy_loss(F.cross_entropy(model.lm_head(hidden), targets, reduction="none"), hidden, targets, head)
            sums = [total + part for total, part in zip(sums, parts, strict=True)]
        total, weight, error = sums
        (total / weight).backward()
        norm = reference.step(adam, optim, record["lr"])
        expected = total.item() / weight, norm, error.item() / weight
        assert (record["loss"], record["grad_norm"], record["value_error"]) == pytest.approx(expected, rel=1e-4)
    expected = {name: each.detach() for name, each in weights.items() if not is_frozen(name)}
    torch.testing.assert_close(whole.weights, expected, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize(
    "parallel",
    [
        pytest.param({"tensor": 2}, marks=pytest.mark.slow),
        pytest.param({"tensor": 2, "data": 3, "zero": 3}, marks=pytest.mark.slow),
        {"pipeline": 2, "data": 2},
        pytest.param({"data": 2, "zero": 2}, marks=pytest.mark.slow),
    ],
)
def test_it_resumes_at_any_layout(bare, recipe, whole, parallel):
    continued = bare.train(recipe(parallel=parallel), whole.checkpoints[4])
    for key in ("loss", "grad_norm", "value_error"):
        assert continued[key] == pytest.approx(whole[key][4:], rel=1e-4)
    torch.testing.assert_close(continued.weights, whole.weights, rtol=1e-4, atol=2e-5)


def test_checkpoints_the_export_and_the_estimate_follow_the_table(whole, recipe, tmp_path):
    checkpoint, plain = whole.checkpoints[8], PreparedRun.prepare(recipe(objective="lm"), Log(quiet=True))
    assert checkpoint.parameters == whole.prepared.config.parameters
    assert weights_of(checkpoint, "exp_avg").keys() == whole.weights.keys()
    run = Location.of(whole.prepared.recipe.run.dir)
    for name, content in whole.prepared.tokenizer_files().items():
        (run / "tokenizer" / name).write(content)
    export_model(checkpoint, run, tmp_path, "fp32")
    base = load_file(whole.prepared.weights / "model.safetensors")
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), base | whole.weights, rtol=0, atol=0)
    toy, usual = (
        rank_memory(plain.recipe, each.config, Layout(1, 1, 1), 1, "cpu", 4, capability=None)
        for each in (whole.prepared, plain)
    )
    frozen = sum(weight.numel() for name, weight in base.items() if is_frozen(name))
    assert (toy.weights - usual.weights, toy.optimizer - usual.optimizer) == (4 * 54, 8 * (54 - frozen))
    with pytest.raises(InputError, match="do not fit this model"):
        steered(plain, checkpoint, accepted=True)
