"""Checkpoints as they are published: multimodal ones, and weights in FP8 and MXFP4."""

import json
import shutil

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from packtrain import InputError
from packtrain.model.files import model_config, weights_folder
from packtrain.recipe.model import Model
from packtrain_models.boxes import Box
from packtrain_models.files.weights import initial_weights
from tests.support import reference
from tests.support.multimodal import MULTIMODAL, load_multimodal, multimodal
from tests.support.other_models import SMALL
from tests.support.parity import assert_same_logits, curve, train_like
from tests.support.tiny_models import ODD_LLAMA


@pytest.mark.parametrize("name", MULTIMODAL)
def test_the_text_model_trains_and_the_export_has_all_that_the_original_had(bare, make_recipe, tmp_path, name):
    base = multimodal(tmp_path / "base", name)
    result, run = bare.run(make_recipe(model={"source": base, "tokenizer": "bytes"}, train__iterations=2))
    expected = load_multimodal(base)
    assert curve(result) == pytest.approx(train_like(expected, result), rel=1e-4)
    assert_same_logits(load_multimodal(out := run.export(tmp_path / "out")), expected)
    before, after = (load_file(each / "model.safetensors") for each in (base, out))
    untrained = [key for key in before if "language_model" not in key and "lm_head" not in key]
    assert (before.keys(), (out / "preprocessor_config.json").exists()) == (after.keys(), True)
    assert untrained and all(before[key].equal(after[key]) for key in untrained)

    shutil.rmtree(base)
    with pytest.warns(UserWarning, match="the text model alone"):
        alone = run.export(tmp_path / "alone")
    assert_same_logits(reference.load(alone), expected)


def test_peft_puts_the_adapter_on_the_multimodal_model_and_it_trains_on(bare, make_recipe, tmp_path):
    model = {"source": (base := multimodal(tmp_path / "base", "gemma3")), "tokenizer": "bytes"}
    run = bare.run(make_recipe(model=model, lora={}, train__iterations=3))[1]
    adapter, merged = run.export(tmp_path / "adapter", adapter=True), run.export(tmp_path / "merged")
    assert_same_logits(PeftModel.from_pretrained(load_multimodal(base), adapter), load_multimodal(merged))
    result = bare.train(make_recipe(model=model, lora={"source": adapter}, train__iterations=1))
    assert result["loss"] == pytest.approx(train_like(load_multimodal(merged), result)[:1], rel=1e-4)


def _rewritten(folder, tensors, quantization):
    save_file(tensors, folder / "model.safetensors")
    described = json.loads((folder / "config.json").read_text()) | {"quantization_config": quantization}
    (folder / "config.json").write_text(json.dumps(described))


def assert_reads_as(folder, expected):
    """In slices that begin and end within rows, blocks and experts."""
    config = model_config(Model(source=folder))
    source = initial_weights(config, 0, folder)
    assert "quantization_config" not in config.to_hf()
    for name, spec in config.parameters.items():
        whole = Box.whole(spec.shape)
        values = torch.empty(whole.shape)
        for start in range(0, whole.size, 997):
            for box in whole.run(start, min(start + 997, whole.size), 997):
                source.read(name, box, values[box.within(whole)])
        assert values.view(spec.shape).equal(expected[name]), name


@pytest.mark.parametrize(
    ("settings", "block", "suffix"),
    [(SMALL["deepseek_v3"], (16, 32), "_scale_inv"), (ODD_LLAMA, (1, 999), "_scale"), (ODD_LLAMA, None, "_scale_inv")],
    ids=["blocks", "rows", "one scale"],
)
def test_fp8_is_widened_as_it_is_read(tmp_path, settings, block, suffix):
    tensors = load_file(reference.make_model(tmp_path / "fp8", settings) / "model.safetensors")
    widened = dict(tensors)
    for name in [name for name in tensors if "proj" in name]:
        rows, columns = tensors[name].shape
        scales = torch.rand([-(-rows // block[0]), -(-columns // block[1])] if block else []) / 100
        spread = torch.kron(scales, torch.ones(block))[:rows, :columns] if block else scales
        tensors[name] = (100 * tensors[name]).to(torch.float8_e4m3fn)
        tensors |= {name + suffix: scales, name.replace("weight", "activation_scale"): torch.ones(())}
        widened[name] = tensors[name].float() * spread
    save_file(widened, shutil.copytree(tmp_path / "fp8", tmp_path / "wide") / "model.safetensors")
    stated = block if suffix == "_scale_inv" else None
    _rewritten(tmp_path / "fp8", tensors, {"quant_method": "fp8", "weight_block_size": stated})
    assert_reads_as(tmp_path / "fp8", reference.load(tmp_path / "wide").state_dict())

    del tensors[name + suffix]
    _rewritten(tmp_path / "fp8", tensors, {"quant_method": "fp8"})
    with pytest.raises(InputError, match=r"stored as F8_E4M3 .* with their scales"):
        weights_folder(model := Model(source=tmp_path / "fp8"), model_config(model))


def test_mxfp4_is_widened_as_transformers_does(tmp_path):
    tensors = load_file(reference.make_model(tmp_path, SMALL["gpt_oss"]) / "model.safetensors")
    expected = dict(tensors)
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(115, 130, blocks.shape[:-1], dtype=torch.uint8)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        expected[name] = convert_moe_packed_tensors(blocks, scales).float()
    _rewritten(tmp_path, tensors, {"quant_method": "mxfp4"})
    assert_reads_as(tmp_path, expected)
