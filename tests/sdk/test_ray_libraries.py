"""Ray Data as a source, and the shipped example for Ray Tune."""

import io
import json
import os
import subprocess
import sys
import uuid
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import packtrain
from packtrain.cluster import ray_data, tokenizing
from packtrain.cluster.connection import Connection
from packtrain.data.cache import reading
from packtrain.metrics.log import Log
from packtrain.tools import data
from tests.support.cluster import eventually
from tests.support.installs import ROOT
from tests.support.prepared_data import epoch


def samples_of(recipe):
    return epoch(data.prepare(recipe, on_cluster=False)).input_ids.tolist()


@pytest.mark.slow
@pytest.mark.cluster
def test_a_ray_dataset_is_read_once_by_the_nodes_and_trains_as_its_files_do(
    connected, make_recipe, corpus, tmp_path, monkeypatch, assert_undisturbed
):
    import ray.data

    (seen := tmp_path / "seen").mkdir()

    def watched(batch):
        (seen / f"{os.getpid()}-{uuid.uuid4().hex}").write_text(str(len(batch["text"])))
        return batch

    def stored(dataset):
        return ray_data.with_datasets_stored(
            recipe.override({"data.sources": [dataset]}), Connection(), Log(quiet=True)
        )

    rows, from_files = [json.loads(line) for line in corpus.read_text().splitlines()], make_recipe(train__iterations=3)
    recipe = make_recipe(data__cache=tmp_path / "cache", train__iterations=3)
    dataset = ray.data.from_items(rows[::-1], override_num_blocks=5).map_batches(watched)
    with monkeypatch.context() as patch:
        patch.setattr(tokenizing, "_WORTH_A_CLUSTER", 0)
        patch.setattr(reading.SpanReader, "read", None)  # this process cannot read a record
        run = packtrain.train(recipe.override({"data.sources": [dataset]}), log=io.StringIO())
    assert sum(int(each.read_text()) for each in seen.iterdir()) == len(rows)
    assert not list(seen.glob(f"{os.getpid()}-*"))
    assert samples_of(run.recipe) == samples_of(from_files)
    assert_undisturbed(from_files, run.metrics())

    assert stored(ray.data.from_items(rows, override_num_blocks=2)).data.sources == run.recipe.data.sources
    with pytest.raises(packtrain.InputError, match=r"(?s)data\.sources\.0: the Ray dataset could not be read.*by zero"):
        stored(dataset.map(lambda row: 1 / 0))
    with pytest.raises(packtrain.InputError, match="has no rows"):
        stored(dataset.filter(lambda row: False))
    assert len([each for each in Path(run.dir, ray_data.FOLDER).iterdir() if each.is_dir()]) == 1
    with pytest.raises(packtrain.InputError, match="cannot go with a job"):
        packtrain.submit(recipe.override({"phases": [{"start": 2, "set": {"data.sources.1": dataset}}]}))


def chat(n):
    answer = f"It is {n}." if n % 2 else [{"type": "text", "text": f"It is {n}."}]  # which no Arrow type holds
    return {"messages": [{"role": "user", "content": f"{n}?"}, {"role": "assistant", "content": answer}]}


@pytest.mark.parametrize(
    "rows",
    [
        [{"input_ids": np.arange(n, n + 9)} for n in range(40)],
        [{"input_ids": np.arange(n + 2)} for n in range(40)],
        [chat(n) for n in range(40)],
    ],
    ids=["arrays", "ragged arrays", "objects"],
)
def test_rays_own_column_types_read_as_the_same_records_in_a_file(make_recipe, tmp_path, rows):
    from ray.data._internal.arrow_block import ArrowBlockBuilder

    from packtrain.storage.landmark import Landmark
    from packtrain.storage.location import Location

    builder, folder = ArrowBlockBuilder(), Location.of(tmp_path / "blocks")
    for row in rows:
        builder.add(row)
    block = builder.build()
    assert isinstance(block.schema[0].type, pa.BaseExtensionType)
    ray_data._write_block(block, folder, Landmark.placed(folder.parent))
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps(row, default=np.ndarray.tolist) for row in rows))
    recipes = [make_recipe(data__sources=each, data__seq_len=64) for each in (str(folder), tmp_path / "a.jsonl")]
    assert samples_of(recipes[0]) == samples_of(recipes[1])


@pytest.mark.soak
@pytest.mark.cluster
def test_a_sweep_stops_its_poor_trials_whose_devices_the_others_then_get(cluster, make_recipe, tmp_path):
    settings = {"data.validation": 0.1, "train.validate_every": 4, "train.iterations": 120, "parallel.data": [2, 4]}
    recipe = make_recipe().override(settings | {"run.dir": tmp_path / "sweep"})
    (tmp_path / "base.yaml").write_text(recipe.to_yaml())
    command = [sys.executable, ROOT / "recipes/tune_lr.py", tmp_path / "base.yaml", "--results", tmp_path / "tune"]
    done = subprocess.run(
        [*command, "--rates", "3e-3", "1e-3", "1e-7"],
        env=os.environ | cluster.environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    runs = {each.name: packtrain.Run(each) for each in (tmp_path / "sweep").iterdir()}
    best, poor = runs["lr-0.003"], runs["lr-1e-07"]
    assert f"best: optim.lr=0.003, validation loss {best.metrics()[-1]['validation_loss']:.4f}" in done.stdout
    assert (len(runs), best.status()["state"], poor.status()["state"]) == (3, "finished", "stopped")
    assert poor.checkpoints()[-1] == len(poor.metrics()) < 120
    for run in runs.values():
        assert (set(run.history()["dp"]), run.status()["faults"]) == ({2}, 0)
    spans = sorted((events[0]["time"], events[-1]["time"]) for events in (run.events() for run in runs.values()))
    assert spans[1][0] < spans[0][1]  # two at once, and the third once one of them had ended
    assert min(spans[0][1], spans[1][1]) < spans[2][0]
    eventually(lambda: not cluster.leftovers(), "end to the trials' processes", 30)
