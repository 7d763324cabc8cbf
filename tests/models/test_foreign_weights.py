"""The model that is trained is the one that Transformers or PEFT would load, or it is refused."""

import json
import random
import shutil
import warnings

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model

from packtrain import InputError
from packtrain.metrics.log import Log
from packtrain.preparation.prepared_run import PreparedRun
from packtrain_models.batch_builder import build_batch
from packtrain_models.config import IGNORE
from packtrain_models.files.weights import initial_weights, load_weights
from packtrain_models.layers.execution import Execution
from packtrain_models.registry import build_model
from tests.support import reference
from tests.support.parity import IDS
from tests.support.tiny_models import ODD_LLAMA
from tests.support.weight_files import rewrite

EMBEDDING = "model.embed_tokens.weight"
OUTPUT = "lm_head.weight"
LINEAR, YARN = {"rope_type": "linear", "factor": 3.0}, {"rope_type": "yarn", "factor": 2.0}
ROPES = [
    {"rope_theta": 77.0},
    {"rope_theta": 77.0, "rope_scaling": {"type": "linear", "factor": 3.0}},
    {"rope_parameters": YARN | {"rope_theta": 55.0}},
    {"rope_parameters": {"rope_type": "default", "rope_theta": 55.0}, "rope_theta": 77.0},
    {"rope_parameters": YARN | {"rope_theta": 55.0}, "rope_scaling": LINEAR},
    {"rope_parameters": YARN | {"rope_theta": 55.0}, "rope_scaling": None},
    {"rope_scaling": LINEAR | {"type": "yarn", "rope_theta": 33.0}, "rope_theta": 77.0},
]


def edit(path, drop=(), **keys):
    content = {key: value for key, value in json.loads(path.read_text()).items() if key not in drop}
    path.write_text(json.dumps(content | keys))


def first_loss(recipe):
    prepared = PreparedRun.prepare(recipe, Log(quiet=True))
    model = build_model(prepared.config, Execution())
    load_weights(model, initial_weights(prepared.config, 0, prepared.weights, prepared.adapter))
    labels = torch.cat([IDS[:, 1:], torch.tensor([[IGNORE]])], 1)
    return model(build_batch(IDS, labels, torch.arange(IDS.shape[1])[None])).item() / (IDS.shape[1] - 1)


def saved_somehow(folder, draw):
    """Returns whether the config and the tensors disagree on the tie."""
    family = draw.choice([{}, {"model_type": "qwen2"}, {"model_type": "qwen3", "head_dim": 8}])
    reference.make_model(folder, ODD_LLAMA | family | {"initializer_range": 0.2})
    tied, head = draw.choice(
        [(False, "own")] * 3 + [(True, None), (True, "copy"), (True, "alone"), (True, "own"), (False, None)]
    )
    edit(folder / "config.json", ["rope_parameters"], tie_word_embeddings=tied, **draw.choice(ROPES))
    prefix, dtype = draw.choice(["model.", "model.", ""]), draw.choice([torch.float32, torch.bfloat16, torch.float16])

    def change(tensors):
        own = tensors.pop(OUTPUT)
        tensors |= {OUTPUT: own if head == "own" else tensors[EMBEDDING]} if head else {}
        tensors = {name: tensor for name, tensor in tensors.items() if name != EMBEDDING or head != "alone"}
        tensors |= {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(3)} if draw.random() < 0.3 else {}
        return {name.replace("model.", prefix, 1): tensor.to(dtype) for name, tensor in tensors.items()}

    rewrite(folder / "model.safetensors", change)
    return (tied, head) in ((True, "own"), (False, None))


def adapted_somehow(base, folder, draw):
    """Returns whether its config was changed to name other targets than its tensors."""
    targets = draw.choice([["q_proj", "down_proj"], "all-linear", r".*\.1\.mlp\..*_proj", ["self_attn.v_proj"]])
    layers = {"layers_to_transform": [1]} if isinstance(targets, list) and draw.random() < 0.3 else {}
    config = LoraConfig(r=3, lora_alpha=5, target_modules=targets, use_rslora=draw.random() < 0.3, **layers)
    config.init_lora_weights = False
    get_peft_model(reference.load(base), config).save_pretrained(folder)
    if disagrees := draw.random() < 0.3:
        edit(folder / "adapter_config.json", target_modules=["q_proj", "o_proj"])
    return disagrees


@pytest.mark.parametrize("seed", range(40))
def test_the_first_loss_is_that_of_transformers_and_peft_or_the_folder_is_refused(make_recipe, tmp_path, seed):
    draw, base, adapter = random.Random(seed), tmp_path / "base", tmp_path / "adapter"
    torch.manual_seed(seed)
    disagrees, has_adapter = saved_somehow(base, draw), draw.random() < 0.4
    disagrees |= has_adapter and adapted_somehow(base, adapter, draw)
    recipe = make_recipe(
        model={"source": base, "tokenizer": "bytes"}, lora={"source": adapter} if has_adapter else None
    )
    if disagrees:
        with pytest.raises(InputError, match=r"tie_word_embeddings=|disagree on model\.layers"):
            first_loss(recipe)
        return
    theirs = PeftModel.from_pretrained(reference.load(base), adapter) if has_adapter else reference.load(base)
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert first_loss(recipe) == pytest.approx(theirs(IDS, labels=IDS).loss.item(), abs=1e-4)


@pytest.fixture
def base(odd_llama, tmp_path):
    return shutil.copytree(odd_llama, tmp_path / "base")


def test_a_stored_output_layer_is_loaded_once_the_recipe_unties_it(make_recipe, base):
    edit(base / "config.json", tie_word_embeddings=True)
    recipe = make_recipe(model={"source": base, "tokenizer": "bytes", "config": {"tie_word_embeddings": False}})
    assert first_loss(recipe) == pytest.approx(reference.load(base)(IDS, labels=IDS).loss.item(), abs=1e-4)


def test_an_override_of_rope_wins_over_either_form(make_recipe, base):
    edit(base / "config.json", rope_parameters=LINEAR | {"rope_theta": 55.0})
    changes = {"rope_theta": 77.0}, {"rope_scaling": YARN}
    recipes = (make_recipe(model={"source": base, "tokenizer": "bytes", "config": each}) for each in changes)
    ropes = [rope for each in recipes for rope in PreparedRun.prepare(each, Log(quiet=True)).config.architecture.ropes]
    assert [(rope.rope_type, rope.rope_theta) for rope in ropes] == [("linear", 77), ("yarn", 55)]


def test_a_tensor_that_is_not_loaded_is_named(make_recipe, base):
    rewrite(base / "model.safetensors", lambda tensors: tensors | {"score.weight": torch.ones(2, 54)})
    with pytest.warns(UserWarning, match=r"no place for score\.weight"):
        first_loss(make_recipe(model={"source": base, "tokenizer": "bytes"}))


def test_an_adapter_is_read_without_pefts_prefix_and_is_not_passed_over_in_its_bases_folder(make_recipe, base):
    model = get_peft_model(reference.load(base), LoraConfig(r=2, init_lora_weights=False))
    model.save_pretrained(base)
    file, recipe = base / "adapter_model.safetensors", make_recipe(model={"source": base, "tokenizer": "bytes"})
    rewrite(file, lambda tensors: {name.removeprefix("base_model.model."): each for name, each in tensors.items()})
    with pytest.raises(InputError, match="also holds an adapter"):
        first_loss(recipe)
    expected = model(IDS, labels=IDS).loss.item()
    assert first_loss(recipe.override({"lora.source": base})) == pytest.approx(expected, abs=1e-4)
