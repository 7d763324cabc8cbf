"""LoRA against PEFT, and frozen weights against Transformers, each with torch's AdamW in one process."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from torch.utils.flop_counter import FlopCounterMode

from packtrain import InputError
from packtrain.layout.memory import rank_memory
from packtrain.layout.ranks import Layout
from packtrain.metrics.log import Log
from packtrain.model.trained import trained_config
from packtrain.preparation.prepared_run import PreparedRun
from packtrain.tools.eval import evaluate
from packtrain_models.batch_builder import build_batch
from packtrain_models.files.weights import RandomWeights, load_weights
from packtrain_models.layers.execution import Execution
from packtrain_models.registry import build_model
from tests.support import reference
from tests.support.bare import checkpoint_of, steered
from tests.support.parity import IDS, assert_same_logits, curve, train_like
from tests.support.peft_models import peft_adapter
from tests.support.tiny_models import ODD_LLAMA

SPLIT = {"tensor": 2, "pipeline": 2, "data": 2, "sequence": True}


@pytest.fixture(scope="module")
def recipe(make_recipe, odd_llama, tmp_path_factory):
    lora = {"source": peft_adapter(odd_llama, tmp_path_factory.mktemp("adapter"))}
    base = {"model": {"source": odd_llama, "tokenizer": "bytes"}, "lora": lora, "checkpoint__every": 4}
    return lambda **more: make_recipe(**base | more)


@pytest.fixture(scope="module")
def trained(bare, recipe, odd_llama):
    result, run = bare.run(recipe(parallel=SPLIT, memory__recompute="selective"))
    model = PeftModel.from_pretrained(reference.load(odd_llama), result.prepared.adapter, is_trainable=True)
    return result, run, model, train_like(model, result)


def test_it_trains_as_peft_does(trained):
    assert curve(trained[0]) == pytest.approx(trained[3], rel=1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({"parallel": {"tensor": 4, "zero": 0}, "memory__recompute": "full"}, marks=pytest.mark.slow),
        pytest.param({"parallel": {"data": 3, "zero": 2}, "memory__offload": True}, marks=pytest.mark.slow),
        {"parallel": {"tensor": 2, "data": 2, "zero": 3}},
    ],
)
def test_it_goes_on_as_peft_does_at_another_layout(bare, recipe, trained, settings):
    continued = bare.train(recipe(**settings), trained[0].checkpoints[4], snapshots=True)
    assert curve(continued) == pytest.approx(trained[3][8:], rel=1e-4)


def test_peft_loads_the_adapter_and_transformers_the_merged_model(trained, odd_llama, corpus, tmp_path):
    _, run, expected, _ = trained
    assert_same_logits(
        PeftModel.from_pretrained(reference.load(odd_llama), run.export(tmp_path / "a", adapter=True)), expected
    )
    assert_same_logits(reference.load(merged := run.export(tmp_path / "merged")), expected)
    assert evaluate(run.dir, str(corpus)) == pytest.approx(evaluate(str(merged), str(corpus), ["data.seq_len=37"]))


@pytest.mark.slow
def test_a_few_targets_of_a_few_layers_train_where_a_rank_holds_none_of_their_rows(bare, recipe, odd_llama, tmp_path):
    folder = peft_adapter(odd_llama, tmp_path, target_modules=["v_proj"], layers_to_transform=[1], use_rslora=True)
    result, run = bare.run(recipe(lora={"source": folder}, parallel={"tensor": 4, "pipeline": 2}, train__iterations=3))
    model = PeftModel.from_pretrained(reference.load(odd_llama), folder, is_trainable=True)
    assert curve(result) == pytest.approx(train_like(model, result), rel=1e-4)
    assert_same_logits(
        PeftModel.from_pretrained(reference.load(odd_llama), run.export(tmp_path / "a", adapter=True)), model
    )


@pytest.mark.parametrize(
    ("tied", "parallel"),
    [pytest.param(True, SPLIT, marks=pytest.mark.slow), (False, {"tensor": 2, "data": 2, "zero": 3})],
)
def test_new_tokens_train_and_are_exported_with_the_adapter(bare, make_recipe, tmp_path, tied, parallel):
    base = reference.make_model(tmp_path / "base", ODD_LLAMA | {"tie_word_embeddings": tied, "vocab_size": 258})
    model = {"source": base, "tokenizer": "bytes", "add_tokens": ["pack", "rank", "layout"]}
    recipe = make_recipe(model=model, lora={"rank": 2}, parallel=parallel, train__iterations=4)
    _, untrained = bare.run(
        recipe.override({"optim.lr": 0, "train.iterations": 1, "parallel": {}, "run.dir": tmp_path / "0"})
    )
    result, run = bare.run(recipe)

    def loaded(adapter, **options):
        (grown := reference.load(base)).resize_token_embeddings(260, mean_resizing=False)
        return PeftModel.from_pretrained(grown, adapter, **options)

    expected = loaded(untrained.export(tmp_path / "initial", adapter=True), is_trainable=True)
    assert curve(result) == pytest.approx(train_like(expected, result), rel=1e-4)
    ids = torch.tensor([[5, 257, 258, 9, 259]])
    for exported in (loaded(run.export(tmp_path / "a", adapter=True)), reference.load(run.export(tmp_path / "m"))):
        torch.testing.assert_close(exported(ids).logits, expected(ids).logits, rtol=1e-4, atol=1e-4)
    again = PreparedRun.prepare(recipe.override({"lora": {"source": tmp_path / "a"}}), Log(quiet=True))
    assert again.config.parameters == result.prepared.config.parameters


def test_frozen_weights_match_transformers_with_a_stage_that_has_nothing_to_train(bare, make_recipe, tmp_path):
    base = reference.make_model(tmp_path / "base", ODD_LLAMA | {"attention_bias": True, "num_hidden_layers": 3})
    globs = ["model.embed_tokens", "model.layers.[0-1].*", "*.k_proj.weight", "*.q_proj.bias", "*up_proj*"]
    model = {"source": base, "tokenizer": "bytes", "freeze": globs}
    result, run = bare.run(make_recipe(model=model, parallel={"tensor": 2, "pipeline": 3}, train__iterations=4))
    expected = reference.load(base)
    for name, parameter in expected.named_parameters():
        frozen = "embed", "layers.0", "layers.1", "k_proj.weight", "q_proj.bias", "up_proj"
        parameter.requires_grad_(not any(each in name for each in frozen))
    assert curve(result) == pytest.approx(train_like(expected, result), rel=1e-4)
    assert result.weights.keys() == {name for name, each in expected.named_parameters() if each.requires_grad}
    assert_same_logits(reference.load(run.export(tmp_path / "model")), expected)


@pytest.mark.parametrize(
    "change", [{}, {"lora": {"rank": 3}}, {"model__freeze": ["model.embed*", "*layers.0.*", "lm_head"]}]
)
def test_the_flop_count_is_that_of_the_products_which_run(make_recipe, change):
    config = trained_config(make_recipe(**change))
    model = build_model(config, Execution())
    load_weights(model, RandomWeights(config, 0))
    batch = build_batch(IDS, IDS, torch.zeros_like(IDS))  # documents of one token, so attention is next to nothing
    in_place = {torch.ops.aten.addmm_: lambda _, a, b, **__: 2 * a[0] * a[1] * b[1]}
    with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
        model(batch).backward()
    # The first layer that trains may need no gradient for its input, which the count does not take off.
    assert 0.93 < counter.get_total_flops() / config.flops([1] * IDS.numel(), IDS.numel()) < 1.01


def test_only_what_trains_is_saved_and_estimated(bare, make_recipe):
    result = bare.train(make_recipe(model={"preset": "tiny"}, lora={}, train__iterations=1, parallel={"data": 2}))
    config, folder = result.prepared.config, Path(result.checkpoints[1].state.folder)
    values = sum(spec.size for name, spec in config.parameters.items() if ".lora_" in name)
    assert 12 * values < sum(path.stat().st_size for path in folder.glob("*.safetensors")) < 1.1 * 12 * values
    memory = rank_memory(result.prepared.recipe, config, Layout(1, 1, 1), 1, "cuda", 2, capability=9)
    assert (memory.gradients, memory.optimizer) == (4 * values, 12 * values)


def test_a_changed_or_missing_base_is_refused_and_a_moved_one_is_not(trained, recipe, odd_llama, tmp_path):
    moved = shutil.copytree(odd_llama, tmp_path / "moved")
    checkpoint = checkpoint_of(trained[0].prepared, 4)
    assert steered(PreparedRun.prepare(recipe(model__source=moved), Log(quiet=True)), checkpoint).changes == ()
    with (moved / "model.safetensors").open("r+b") as file:
        file.seek(-5, 2)
        file.write(b"x")
    with pytest.raises(InputError, match=r"initial weights differ.*frozen weights are in no checkpoint"):
        steered(PreparedRun.prepare(recipe(model__source=moved), Log(quiet=True)), checkpoint, accepted=True)
    run = type(trained[1])(shutil.copytree(trained[1].dir, tmp_path / "run"))
    for source, message in (
        (moved, "is not the model that the run started from"),
        (tmp_path / "gone", "is not a folder"),
    ):
        (tmp_path / "run/recipe.yaml").write_text(trained[1].recipe.override({"model.source": source}).to_yaml())
        with pytest.raises(InputError, match=f"{message}.*frozen weights are in no checkpoint"):
            run.export(tmp_path / "model")


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"use_dora": True}, "use_dora = True, which is not implemented"),
        ({"rank_pattern": {"q_proj": 2}}, r"q_proj.lora_A.weight is \(3, 54\).*needs \(2, 54\)"),
        ({"modules_to_save": ["lm_head"]}, "lm_head.weight is missing"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights = pissa"),
        ({"a_later_variant": 1}, "a_later_variant"),
        ({"lora_alpha": float("nan")}, "lora_alpha a positive number"),
        ({"r": 4}, r"lora_A.weight is \(3, 54\).*needs \(4, 54\)"),
    ],
)
def test_a_setting_of_an_adapter_that_is_not_implemented_is_refused_by_name(recipe, tmp_path, setting, message):
    path = shutil.copytree(recipe().lora.source, tmp_path / "adapter") / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | setting))
    with pytest.raises(InputError, match=message):
        trained_config(recipe(lora={"source": path.parent}))


@pytest.mark.parametrize(
    ("globs", "message"),
    [(["model.layer.0.*"], r"model.layer.0.\* matches no tensor; .*model.layers.0"), (["*"], "nothing to train")],
)
def test_a_glob_that_matches_nothing_or_everything_is_refused(make_recipe, globs, message):
    with pytest.raises(InputError, match=f"model.freeze.*{message}"):
        trained_config(make_recipe(model__freeze=globs))
