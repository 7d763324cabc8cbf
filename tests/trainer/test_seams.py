"""A family with a 3-D tensor, and an optimiser with slots of other shapes, need no change to the platform."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from packtrain.checkpoint.model_folder import ModelFolderContents, write_model
from packtrain.checkpoint.shards import StateReader
from packtrain.data.order.samples import Samples
from packtrain.plugins.optimizers import TensorState, UpdateSettings
from packtrain_models.boxes import Box
from packtrain_models.families import FAMILIES
from tests.support import reference
from tests.support.bare import weights_of
from tests.support.parity import rates
from tests.support.tiny_models import ODD_LLAMA
from tests.support.toy_family import BANKS, FAMILY, Factored, bank_output

SHAPE = ODD_LLAMA | {"tie_word_embeddings": True, "num_key_value_heads": 1}  # so some ranks hold no keys


class PlainBanks(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(0.05 * torch.randn(BANKS, SHAPE["intermediate_size"], SHAPE["hidden_size"]))

    def forward(self, x):
        return bank_output(x, self.weight)


def train_in_one_process(model, batches, optim):
    """The losses, and the slots by tensor. The optimiser is given whole tensors, with no engine in between."""
    toy, losses, slots = Factored(), [], {}
    for number, (rows, rate) in enumerate(zip(batches, rates(8), strict=True), 1):
        total, count = reference.summed_loss(model, rows.input_ids, rows.labels, rows.position_ids)
        model.zero_grad()
        (total / count).backward()
        losses.append(total.item() / count)
        torch.nn.utils.clip_grad_norm_(model.parameters(), optim.clip)
        step = UpdateSettings(number, rate, optim.weight_decay, optim.betas, optim.eps, divisor=1.0)
        for name, weight in model.named_parameters():
            shapes = {"momentum": weight.shape} if weight.ndim == 1 else toy.state_of(name, weight).slots
            slots.setdefault(name, {slot: torch.zeros(shape) for slot, shape in shapes.items()})
            state = TensorState(weight.data, weight.grad, slots[name])
            toy.update_partitions([state], step) if weight.ndim == 1 else toy.update_whole(name, state, step)
    return losses, slots


@pytest.mark.parametrize(
    ("first", "second"),
    [
        pytest.param(
            {"parallel": {"tensor": 2, "data": 2}}, {"parallel": {"tensor": 3, "pipeline": 2}}, marks=pytest.mark.slow
        ),
        ({"parallel": {"tensor": 2, "data": 2, "zero": 3}}, {"parallel": {"data": 2, "zero": 0}}),
        pytest.param(
            {"parallel": {"pipeline": 2, "data": 2, "zero": 0}},
            {"parallel": {"data": 3, "zero": 2}, "memory__offload": True},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_both_train_as_in_one_process_and_resume_at_another_layout(
    bare, make_recipe, tmp_path, monkeypatch, first, second
):
    monkeypatch.setitem(FAMILIES, "banks", FAMILY)
    model = reference.load(reference.make_model(tmp_path / "llama", SHAPE))
    for layer in model.model.layers:
        layer.mlp = PlainBanks()
    (tmp_path / "config.json").write_text(json.dumps(SHAPE | {"model_type": "banks"}))
    save_file({name: weight.data for name, weight in model.named_parameters()}, tmp_path / "model.safetensors")
    settings = {"model__source": tmp_path, "model__config": {}, "checkpoint": {"every": 4, "keep": 2}}

    whole = bare.train(make_recipe(**settings, **first), optimizer=Factored())
    recipe = make_recipe(**settings, **second)
    resumed = bare.train(recipe, restore=whole.checkpoints[4], optimizer=Factored())

    samples = Samples(whole.prepared.data.plan, whole.prepared.data.root)
    losses, slots = train_in_one_process(
        model, [samples.train(range(n * 7, n * 7 + 7)) for n in range(8)], recipe.optim
    )
    weights = {name: weight.data for name, weight in model.named_parameters()}
    assert whole["loss"] == pytest.approx(losses, rel=1e-4)
    assert resumed["loss"] == pytest.approx(losses[4:], rel=1e-4)
    for checkpoint in (whole.checkpoints[8], resumed.checkpoints[8]):
        torch.testing.assert_close(weights_of(checkpoint), weights, rtol=1e-4, atol=2e-5)
        rows = slots["model.layers.1.mlp.weight"]["rows"]
        saved = StateReader(checkpoint.state).read("model.layers.1.mlp.weight:rows", Box.whole(rows.shape), "rows")
        torch.testing.assert_close(torch.from_numpy(saved), rows, rtol=1e-3, atol=0)
    write_model(ModelFolderContents.of(resumed.checkpoints[8]), tmp_path, "fp32")
    torch.testing.assert_close(
        load_file(tmp_path / "model.safetensors"), weights_of(resumed.checkpoints[8]), rtol=0, atol=0
    )
