"""A run keeps what it needs of its inputs, and notices a change to the code or the precision that it trains with."""

import re
import shlex
import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file

from packtrain import InputError, Run
from packtrain.jobs.shipping import pack
from packtrain.metrics.log import Log
from packtrain.plugins.imports import source_files
from packtrain.preparation.prepared_run import PreparedRun
from packtrain.recipe.paths import shipped_folder
from packtrain.runs.folder import RunFolder
from packtrain.storage.location import Location
from packtrain.tools.average import average
from tests.support import reference
from tests.support.bare import checkpoint_of, steered
from tests.support.bare_trainer import BareTrainer
from tests.support.multimodal import multimodal
from tests.support.other_models import SMALL
from tests.support.rollouts import rollouts
from tests.support.sequences import commit, start, started
from tests.support.step_logs import opened
from tests.support.tiny_models import ODD_LLAMA
from tests.support.weight_files import rewrite

pytestmark = pytest.mark.usefixtures("cache")


@pytest.mark.parametrize("in_a_bucket", [False, True])
def test_the_vision_tower_is_exported_and_averaged_after_the_base_has_gone(
    bare, make_recipe, tmp_path, request, in_a_bucket
):
    before = load_file((base := multimodal(tmp_path / "base", "gemma3")) / "model.safetensors")
    recipe = make_recipe(model={"source": base, "tokenizer": "bytes"}, train__iterations=2, checkpoint__every=1)
    recipe = recipe.override({"run.dir": str(request.getfixturevalue("bucket") / "vision")}) if in_a_bucket else recipe
    bare.train(start(recipe).prepared.recipe)
    shutil.rmtree(base)
    average([str(Run(recipe.run.dir).export(tmp_path / "export", checkpoint=1)), recipe.run.dir], tmp_path / "mean")
    for folder in (tmp_path / "export", tmp_path / "mean"):
        after = load_file(folder / "model.safetensors")
        assert (after.keys(), (folder / "preprocessor_config.json").exists()) == (before.keys(), True)
        assert {after[name].equal(before[name]) for name in before if "vision_tower" in name} == {True}


def _advice(error):
    return shlex.split(re.search(r"with `(.*?)`", str(error.value))[1])


def test_a_second_qlora_stage_is_led_to_the_first_ones_adapter_and_keeps_its_gain(
    bare, make_recipe, odd_llama, tmp_path
):
    model = {"source": odd_llama, "tokenizer": "bytes", "quantize": "nf4"}
    stage = {"model": model, "lora": {"rank": 2}, "data__seq_len": 37, "train__iterations": 3}
    result, run = bare.run(make_recipe(**stage))
    merged = run.export(tmp_path / "merged")
    for source in (run.dir, merged):
        with pytest.raises(InputError, match="quantising those again would round it away") as error:
            PreparedRun.prepare(second := make_recipe(**stage, model__source=source), Log(quiet=True))
    unquantised = make_recipe(model={"source": merged, "tokenizer": "bytes"}, train__iterations=1)
    first_losses = [bare.train(each)["loss"][0] for each in (second.override(_advice(error)), unquantised)]
    assert first_losses[0] == pytest.approx(first_losses[1], rel=1e-5) != result["loss"][0]


def test_a_small_merged_update_is_not_frozen_in_bf16_and_its_average_keeps_it(bare, make_recipe, tmp_path):
    base = reference.make_model(tmp_path / "base", ODD_LLAMA)
    rewrite(base / "model.safetensors", lambda tensors: {name: each.bfloat16() for name, each in tensors.items()})
    stage = {"model": {"source": base, "tokenizer": "bytes"}, "lora": {"rank": 2}, "train__precision": "bf16"}
    run = bare.run(make_recipe(**stage, optim__lr=1e-5, train__iterations=2))[1]
    with pytest.raises(InputError, match="frozen in bf16 would keep only") as error:
        bare.train(second := make_recipe(**stage, model__source=run.dir, train__iterations=1))
    assert bare.train(second.override(_advice(error)))["iteration"] == [1]
    assert average([str(base), run.dir], tmp_path / "mean")["precision"] == "fp32"
    ends = [reference.load(each).state_dict() for each in (base, run.export(tmp_path / "merged"))]
    expected = {name: (ends[0][name] + ends[1][name]) / 2 for name in ends[0]}
    torch.testing.assert_close(reference.load(tmp_path / "mean").state_dict(), expected, rtol=0, atol=1e-8)


def test_a_rollback_keeps_a_path_that_was_corrected(make_recipe, corpus, tmp_path):
    old = shutil.copy(corpus, tmp_path / "old.jsonl")
    recipe = make_recipe(data__sources=[old])

    def train_to(iteration, recipe):
        with started(recipe, True, Log(quiet=True)) as recorder, recorder:
            commit(recorder, iteration, [(0, recorder.prepared.data.plan.phase(iteration).samples(iteration))])

    train_to(2, recipe)
    new = old.rename(tmp_path / "new.jsonl")
    train_to(4, recipe.override({"data.sources": [new], "seed": 5}))  # a new seed is no phase, so a rollback undoes it
    (run := Run(recipe.run.dir)).rollback(2)
    assert (run.recipe.seed, run.recipe.data.sources[0].path) == (0, str(new))
    assert start(run.recipe).checkpoints.iteration == 2


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A folder of the user's, which is the current one. Its modules are forgotten afterwards."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    files = {
        "my_loss.py": "from my_parts import weights\nfrom packtrain import Loss\n\nclass Mine:\n"
        "    def __call__(self, outputs):\n        return Loss(weights.FACTOR * outputs.token_losses().sum(), 1)\n",
        "my_optimizer.py": "import my_parts.weights\nfrom tests.support.own_optimizers import *\n",
        "my_model.py": "def later():\n    import my_parts.weights\n",
        "my_parts/__init__.py": "",
        "my_parts/weights.py": "from .shared import ONE\nFACTOR = 2 * ONE\n",
        "my_parts/shared.py": "ONE = 1\n",
        "my_parts/local_settings.py": "PASSWORD = 'not for the cluster'\n",
        "credentials.py": "TOKEN = 'not for the cluster'\n",
    }
    for name, text in files.items():
        Location.of(tmp_path / name).write(text.encode())
    yield tmp_path
    for name in [name for name in sys.modules if name.startswith("my_")]:
        del sys.modules[name]


@pytest.mark.parametrize(
    ("key", "name"),
    [("objective.kind", "my_loss:Mine"), ("optim.kind", "my_optimizer:RowScaled"), ("model.code", "my_model")],
)
def test_a_job_takes_only_imported_modules_and_an_edit_to_any_of_them_is_noticed(make_recipe, project, key, name):
    recipe = make_recipe(**{key: name}).anchored()
    (job := project / "job").mkdir()
    pack(recipe, job)
    sent = sorted(path.name for path in job.rglob("*.py"))
    assert sent == ["__init__.py", f"{name.partition(':')[0]}.py", "shared.py", "weights.py"]

    checkpoint = checkpoint_of(PreparedRun.prepare(recipe, Log(quiet=True)), 2)
    (project / "credentials.py").write_text("TOKEN = 'another'\n")
    (project / "my_parts/shared.py").write_text('"""Only words and layout change."""\n\nONE  =  1  # one\n')
    assert steered(PreparedRun.prepare(recipe, Log(quiet=True)), checkpoint).changes == ()
    (project / "my_parts/shared.py").write_text("ONE = 1.5\n")
    edited = PreparedRun.prepare(recipe, Log(quiet=True))
    with pytest.raises(InputError, match=rf"the code of {key}: its module, or one that it imports, has been edited"):
        steered(edited, checkpoint)
    assert len(steered(edited, checkpoint, accepted=True).changes) == 1


def test_a_module_that_is_imported_by_a_literal_name_is_found(project):
    (project / "lazy.py").write_text("import importlib\nimportlib.import_module('my_parts.shared')\n")
    assert sorted(source_files("lazy:Class", str(project))) == ["lazy.py", "my_parts/__init__.py", "my_parts/shared.py"]


@pytest.mark.slow
def test_a_run_with_model_code_is_a_teacher_without_more_keys(bare, make_recipe, project):
    shutil.copy(shipped_folder() / "squared_relu.py", project)
    config = SMALL["llama"] | {"model_type": "squared_relu_llama"}
    own = make_recipe(model={"config": config, "tokenizer": "bytes", "code": "squared_relu"}, train__iterations=1)
    teacher = bare.run(own.anchored())[1]
    student = make_recipe(objective={"kind": "distill", "teacher": teacher.dir}, train__iterations=1)
    assert bare.train(student)["kl"][0] > 0


@pytest.fixture
def loop(make_recipe):
    return make_recipe(data={"seq_len": 37}, train={}, objective="policy")


def test_steps_that_are_trained_again_keep_their_precision(loop):
    opened(loop)[1]()
    RunFolder(Location.of(loop.run.dir)).environment.write_json({"precision": "bf16"})
    assert opened(loop)[0].precision == "bf16"
    with pytest.raises(InputError, match=r"another recipe \(train.precision, which was bf16\)"):
        opened(loop.override({"train.precision": "fp32"}))


def test_a_loop_rolls_back_to_any_stored_step_and_never_skips_rows_that_are_to_come(loop):
    step = opened(loop)[1]
    for _ in range(3):
        step()
    RunFolder(Location.of(loop.run.dir)).write_summary({"state": "stopped"})
    with pytest.raises(InputError, match="there is nothing to skip; roll back without it"):
        Run(loop.run.dir).rollback(1, skip=[[2, 3]])
    Run(loop.run.dir).rollback(1)
    assert opened(loop)[0].counted == 1


def test_a_loops_merged_weights_keep_an_update_that_bf16_would_round_away(bare, loop):
    with BareTrainer(bare, loop.override({"lora.rank": 2, "optim.lr": 1e-6, "train.precision": "bf16"})) as trainer:
        before = dict(trainer.weights())
        trainer.step(rollouts(0, 3))
        after, rounded = dict(trainer.weights()), dict(trainer.weights(precision="bf16"))
    name = "model.layers.0.mlp.up_proj.weight"
    changed = [(each[name] != before[name].to(each[name].dtype)).float().mean() for each in (after, rounded)]
    assert changed[0] > 0.9 > 0.1 > changed[1]
