"""`average` against the mean of Transformers' state dicts."""

import json

import pytest
import torch
from peft import PeftModel
from typer.testing import CliRunner

from packtrain import InputError
from packtrain.checkpoint import model_folder
from packtrain.cli.main import app
from packtrain.text.progress import Task
from packtrain.tools.average import average
from tests.support import reference
from tests.support.tiny_models import MODELS, ODD_LLAMA


def assert_is_the_mean(folder, models, shares):
    states = [each.state_dict() for each in models]
    expected = {name: sum(share * it[name] for it, share in zip(states, shares, strict=True)) for name in states[0]}
    torch.testing.assert_close(reference.load(folder).state_dict(), expected, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("name", ["mixtral", "gpt_oss"])
@pytest.mark.parametrize("weights", [["--weights", "1,3"], ["--weights", "0.25", "0.75"]])
def test_folders_are_averaged_with_their_weights(name, weights, tmp_path):
    folders = [reference.make_model(tmp_path / f"model{seed}", MODELS[name], seed) for seed in (1, 2)]
    done = CliRunner().invoke(app, ["average", *map(str, folders), *weights, "--out", str(tmp_path / "out"), "--json"])
    assert json.loads(done.stdout)["weights"] == [0.25, 0.75]
    assert_is_the_mean(tmp_path / "out", map(reference.load, folders), [0.25, 0.75])


def test_checkpoints_a_merged_adapter_and_a_folder_make_one_model(bare, make_recipe, tmp_path):
    base = reference.make_model(tmp_path / "base", MODELS["smollm2"])
    settings = {"model": {"source": base, "tokenizer": "bytes"}, "train__iterations": 2, "checkpoint__every": 1}
    _, full = bare.run(make_recipe(**settings))
    _, lora = bare.run(make_recipe(**settings, lora={"targets": ["q_proj", "lm_head"]}, optim__lr=0.05))
    average([f"{full.dir}@1", lora.dir, str(base)], tmp_path / "out")
    merged = reference.load(lora.export(tmp_path / "merged"))
    adapted = PeftModel.from_pretrained(reference.load(base), lora.export(tmp_path / "adapter", adapter=True))
    torch.testing.assert_close(merged(torch.arange(9)[None]).logits, adapted(torch.arange(9)[None]).logits)
    first = reference.load(type(full)(f"{full.dir}@1").export(tmp_path / "first"))
    assert_is_the_mean(tmp_path / "out", [first, merged, reference.load(base)], [1 / 3] * 3)
    assert (tmp_path / "out" / "tokenizer.json").exists()


def test_equal_models_stay_as_they_are_and_other_settings_are_named(tmp_path):
    one = reference.make_model(tmp_path / "one", ODD_LLAMA)
    other = reference.make_model(tmp_path / "other", ODD_LLAMA | {"rope_theta": 50.0})
    with pytest.warns(UserWarning, match="differ in rope_theta"):
        average([str(one), str(other), str(one)], tmp_path / "out", [0.1, 0.7, 0.3], "bf16")
    expected = {name: each.bfloat16().float() for name, each in reference.load(one).state_dict().items()}
    torch.testing.assert_close(reference.load(tmp_path / "out").state_dict(), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("other", "weights", "message"),
    [
        (ODD_LLAMA | {"intermediate_size": 103}, (), r"gate_proj.weight is \(101, 54\) and \(103, 54\)"),
        (MODELS["qwen2"], (), "are a llama and a qwen2"),
        (ODD_LLAMA, (1, 2, 3), "2 models and 3 weights"),
        (ODD_LLAMA, (1, -1), "none of them negative"),
        (None, (), "two or more models"),
    ],
)
def test_what_has_no_mean_is_refused_and_leaves_nothing(odd_llama, other, weights, message, tmp_path):
    others = [str(reference.make_model(tmp_path / "other", other))] if other else []
    with pytest.raises(InputError, match=message):
        average([str(odd_llama), *others], tmp_path / "out", weights)
    assert not (tmp_path / "out").exists()


def test_the_progress_of_writing_ends_at_its_total(tmp_path, monkeypatch):
    tasks = []
    monkeypatch.setattr(model_folder, "Task", lambda *given: tasks.append(Task(*given)) or tasks[-1])
    folder = reference.make_model(tmp_path / "model", MODELS["mixtral"])
    average([str(folder)] * 2, tmp_path / "out")
    assert [(task.done, task.total) for task in tasks] == [(reference.load(folder).num_parameters(),) * 2]
