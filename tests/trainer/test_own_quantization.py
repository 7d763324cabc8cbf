"""A `Quantization` from outside the package, against Transformers' model on weights that were rounded beforehand."""

import pytest
import torch

from packtrain.metrics.log import Log
from packtrain.preparation import prepared_run
from packtrain_models.adapters import with_quantized
from tests.support import reference
from tests.support.combinations.plain_run import PlainRun, samples_of_a_file
from tests.support.eight_bits import EightBits
from tests.support.tiny_models import MODELS


def is_quantized(name):
    """Whether this tensor is a matrix of attention, of a dense MLP, of the experts or of the output layer."""
    return name.removesuffix(".weight").endswith(("_proj", "lm_head"))


def round_to_eight_bits_(tensor):
    for block in tensor.view(-1).split(EightBits.block_size):
        step = block.abs().max() / 127
        block.copy_((block / step).round() * step)


@pytest.fixture(scope="module")
def recipe(make_recipe, tmp_path_factory):
    """The model has a dense layer and a layer of experts. Only some of its rows are whole blocks."""
    settings = MODELS["qwen3_moe"] | {"num_hidden_layers": 2}
    source = reference.make_model(tmp_path_factory.mktemp("original"), settings)
    return lambda **overrides: make_recipe(
        model={"source": source, "tokenizer": "bytes"},
        lora={"rank": 3, "alpha": 7, "targets": ["all", "lm_head"]},
        train__iterations=3,
        checkpoint__every=3,
        optim__schedule="constant",
        optim__warmup=0,
        **overrides,
    )


@pytest.fixture(scope="module")
def expected(recipe, tmp_path_factory):
    """Return each iteration's loss and gradient norm, and the trained tensors, from a run that quantises nothing."""
    model = reference.load(recipe().model.source)
    for name, parameter in model.named_parameters():
        if is_quantized(name):
            round_to_eight_bits_(parameter.data)
    model.save_pretrained(rounded := tmp_path_factory.mktemp("rounded"))
    prepared = prepared_run.PreparedRun.prepare(recipe(model__source=rounded), Log(quiet=True))
    plain = PlainRun(prepared)
    records = [plain.iterate(samples_of_a_file(prepared, n), prepared.recipe.optim.lr) for n in (1, 2, 3)]
    return records, plain.state()


@pytest.fixture
def quantized_output_layer(monkeypatch):
    """`model.quantize` covers only the blocks, so the output layer is quantised by a change to the parameter table."""
    trained_config = prepared_run.trained_config

    def with_the_output_layer(*arguments, **options):
        return with_quantized(trained_config(*arguments, **options), ["lm_head"], EightBits())

    monkeypatch.setattr(prepared_run, "trained_config", with_the_output_layer)


@pytest.mark.parametrize("parallel", [{"tensor": 2}, {"data": 2, "zero": 3}], ids=["TP2", "ZeRO-3"])
def test_lora_on_a_format_of_ones_own_trains_and_exports_as_on_rounded_weights(
    bare, recipe, expected, quantized_output_layer, parallel, tmp_path
):
    result, run = bare.run(recipe(model__quantize="toy_int8", parallel=parallel))

    table = result.checkpoints[3].parameters
    quantized = {name for name, spec in table.items() if spec.quantization == EightBits()}
    assert quantized == set(filter(is_quantized, table))
    assert {"lm_head.weight", "model.layers.0.mlp.experts.down_proj", "model.layers.1.mlp.up_proj.weight"} <= quantized

    records, tensors = expected
    for key in ("loss", "grad_norm"):
        assert result[key] == pytest.approx([record[key] for record in records], rel=1e-5)
    exported = reference.load(run.export(tmp_path / "merged")).state_dict()
    torch.testing.assert_close(exported, tensors, rtol=0, atol=1e-5)
