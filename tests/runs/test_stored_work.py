"""A run needs only what it cannot do without, and an export is whole or leaves nothing."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from packtrain import InputError, Recipe, Run, RunError
from packtrain.data.cache.pruning import list_cache, prune_cache
from packtrain.metrics.log import Log
from packtrain.runs import exporting
from packtrain.runs.folder import RunFolder
from packtrain.storage.location import Location
from tests.support.cluster import has_namespaces, namespace
from tests.support.sequences import start, started

pytestmark = pytest.mark.usefixtures("cache")


@pytest.fixture(scope="module")
def original(bare, make_recipe):
    return bare.run(make_recipe(checkpoint__every=2, train__iterations=4))[1]


@pytest.fixture
def parent(original, tmp_path):
    return Run(shutil.copytree(original.dir, tmp_path / "parent"))


def trained_for_a_while(bare, recipe):
    """It has the checkpoint of iteration 2. Returns the run, and the losses that it would go on with."""
    result = bare.train(start(recipe.override({"train.iterations": 4, "checkpoint.every": 2})).prepared.recipe)
    shutil.rmtree(result.checkpoints[4].state.folder)
    return Run(recipe.run.dir), result["loss"][2:]


def weights_of(folder):
    return (folder / "model.safetensors").read_bytes()


@pytest.mark.parametrize("kind", ["folder", "checkpoint"])
def test_a_full_fine_tune_goes_on_without_its_base(bare, make_recipe, parent, cache, tmp_path, kind):
    base = parent.export(tmp_path / "base") if kind == "folder" else parent.dir
    recipe = make_recipe(model={"source": base if kind == "folder" else f"{base}@2"})
    run, _ = trained_for_a_while(bare, recipe)
    before = start(run.recipe).prepared
    for folder in (base, cache):
        shutil.rmtree(folder)
    for again in (recipe, run.recipe, run.recipe):
        recorder = start(again)
        assert (recorder.checkpoints.iteration, recorder.prepared.identity) == (2, before.identity)
    assert (run.export(tmp_path / "out") / "tokenizer.json").exists()


@pytest.mark.parametrize("left", ["the cache", "the rolled-back checkpoint", "its own copy", "nothing"])
def test_lora_finds_its_base_by_content_after_the_parent_was_trained_again(
    bare, make_recipe, parent, cache, tmp_path, left
):
    recipe = make_recipe(model={"source": f"{parent.dir}@4"}, lora={"rank": 2})
    run, losses = trained_for_a_while(bare, recipe)
    expected = weights_of(run.export(tmp_path / "before"))
    parent.rollback(2)
    store = RunFolder(Location.of(parent.dir)).checkpoints
    bare.train(parent.recipe.override({"optim.lr": 0.1}), store.open(2), attempt="again")
    if left != "the cache":
        shutil.rmtree(cache)
    if left != "the rolled-back checkpoint":
        (store.folder(4) / "manifest.rolled-back-1.json").remove()
    if left != "its own copy":  # as in a run of an earlier release
        shutil.rmtree(Path(run.dir, "inputs-v1", "model.source.weights"))
    if left == "nothing":
        with pytest.raises(InputError, match=r"model\.source: .*@4"):
            start(recipe)
        return
    recorder = start(recipe.override({"train.iterations": 4}))
    assert weights_of(run.export(tmp_path / "after")) == expected
    assert bare.train(recorder.prepared.recipe, recorder.checkpoints.newest)["loss"] == pytest.approx(losses, rel=1e-6)


@pytest.mark.slow
def test_the_cache_lists_and_prunes_exported_checkpoints(make_recipe, parent, cache):
    command = [sys.executable, "-m", "packtrain", "data", "prepare", "/dev/stdin"]
    recipe = make_recipe(model={"source": f"{parent.dir}@2"})
    subprocess.run(command, input=recipe.to_yaml().encode(), check=True, capture_output=True)
    assert [item.name for item in list_cache() if item.kind == "model"] == [f"{parent.dir}@2"]
    prune_cache(None, 0)
    assert (list_cache(), list(cache.glob("models/*/*"))) == ([], [])


def test_an_export_follows_a_run_that_prunes_under_it_and_names_its_iteration(parent, tmp_path, monkeypatch, recwarn):
    store, export_model = RunFolder(Location.of(parent.dir)).checkpoints, exporting.export_model
    newest = Path(store.folder(4).path).rename(tmp_path / "coming")

    def overtaken(checkpoint, *rest):
        if newest.exists():
            newest.rename(store.folder(4).path)
            store.prune(4, {4})
        export_model(checkpoint, *rest)

    monkeypatch.setattr(exporting, "export_model", overtaken)
    origin = json.loads((parent.export(tmp_path / "out") / "packtrain.json").read_text())
    assert (origin["iteration"], origin["run"], [str(each.message) for each in recwarn]) == (4, parent.dir, [])


def test_a_run_without_its_tokenizer_is_not_exported_until_a_start_has_written_it_again(parent, tmp_path):
    shutil.rmtree(Path(parent.dir, "tokenizer"))
    with pytest.raises(InputError, match="tokenizer is missing"):
        parent.export(tmp_path / "a/b")
    assert not (tmp_path / "a").exists()
    with started(Recipe.load(parent.dir), False, Log(quiet=True)) as recorder:
        recorder.note_complete()
    assert (parent.export(tmp_path / "a/b") / "tokenizer.json").exists()


@pytest.mark.skipif(not has_namespaces(), reason="it mounts a small file system")
def test_an_export_onto_a_full_mount_point_leaves_nothing_and_can_be_repeated(parent, tmp_path):
    (out := tmp_path / "mount").mkdir()
    with namespace("--mount", setup=f"mount -t tmpfs -o size=100k tmpfs {out}") as (pid, prefix):
        seen = Path(f"/proc/{pid}/root{out}")
        with pytest.raises(RunError, match="No space left"):
            exporting.export_run(exporting.Reference.of(parent.dir), seen, None)
        assert os.listdir(seen) == []
        subprocess.run([*prefix, "mount", "-o", "remount,size=10m", out], check=True)
        assert exporting.export_run(exporting.Reference.of(parent.dir), seen, None) == 4
        assert [name for name in os.listdir(seen) if name.startswith(".")] == []
