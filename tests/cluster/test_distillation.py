"""Muon, a teacher and evaluation through faults on a cluster, and what a run shows of them."""

import json

import pytest
from typer.testing import CliRunner

from packtrain import Run
from packtrain.cli.main import app
from packtrain.metrics.log import Log
from packtrain.runs.folder import RunFolder
from packtrain.tools.report.page import page
from packtrain.tools.verify import verify
from packtrain.tracking.relay import _point
from tests.support import reference
from tests.support.parameter_groups import GROUPS
from tests.support.plain_training import plain_records
from tests.support.tiny_models import MODELS

pytestmark = [pytest.mark.cluster, pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*holds no tokenizer")]


@pytest.fixture
def distilling(make_recipe, odd_llama, tmp_path):
    teacher = reference.make_model(tmp_path / "teacher", MODELS["qwen3"] | {"initializer_range": 0.3}, 1)
    (tmp_path / "facts.jsonl").write_text(json.dumps({"prompt": "pack", "choices": ["train", "zzz"], "answer": 0}))
    return make_recipe(
        model={"source": odd_llama, "tokenizer": "bytes"},
        objective={"kind": "distill", "teacher": teacher, "top_k": 263, "z_loss": 0.01},
        optim={"kind": "muon", "groups": GROUPS, "lr": 1e-3, "schedule": "constant", "eps": 1e-6},
        evaluation={"tasks": tmp_path / "facts.jsonl", "prompts": "<script>alert(1)</script>", "max_tokens": 2},
        train={"iterations": 24, "validate_every": 8, "device": "cpu"},
        checkpoint={"snapshot_budget": 1, "keep_best": 1, "best_by": "facts"},
    )


@pytest.mark.parametrize("exact", [False, pytest.param(True, marks=pytest.mark.soak)])
def test_a_run_keeps_its_curve_through_kills_while_the_teacher_scores_and_while_it_trains(
    cluster, start, bare, distilling, odd_llama, exact, tmp_path
):
    recipe = distilling.override({"parallel.data": [1, 3], "train.exact": exact})
    run = start(recipe, cluster, "scores_slowly_and_loses_a_rank_in_12")
    run.until(lambda: any(each["done"] for each in run.events("teacher")), "scored sample")
    cluster.kill(next(iter(cluster.nodes)))
    assert run.wait() == 0, run.log.read_text()[-3000:]

    assert len(run.events("fault")) >= 2
    assert [each["done"] for each in run.events("teacher")].count(0) == 1
    records = run.metrics()
    alone = bare.train(recipe.override({"parallel.data": 1, "run.dir": tmp_path / "alone"}))
    models = reference.load(odd_llama), reference.load(recipe.objective.teacher)
    expected = list(plain_records(models[0], alone.prepared, alone["lr"], models[1]))
    for key in ("loss", "grad_norm", "z_loss"):
        assert [record[key] for record in records] == pytest.approx([each[key] for each in expected], rel=1e-4)
    if exact:
        assert (records[-1]["digest"], records[-1]["tasks"]) == (
            alone.records[-1]["digest"],
            alone.records[-1]["tasks"],
        )

    scores = records[-1]["tasks"]["facts"]
    assert Run(recipe.run.dir).status()["tasks"] == {"facts": scores}
    assert _point(records[-1]).values["tasks/facts/answer_loss"] == scores["answer_loss"]
    line = f"facts: {scores['accuracy']:.1%} of 1"
    assert line in CliRunner().invoke(app, ["status", recipe.run.dir]).stdout
    assert line in run.log.read_text() and 'prompt "<script>alert(1)</script>": "' in run.log.read_text()
    html = page({"run": RunFolder(run.folder.location)})
    assert 'id="task_accuracy"' in html and '"text">&lt;script&gt;alert(1)' in html and "<script>alert(1)" not in html


@pytest.mark.soak
@pytest.mark.parametrize("shrink", [False, True])
def test_verify_passes_it(connected, distilling, shrink):
    result = verify(distilling.override({"parallel": {"tensor": 2, "data": 2}}), Log(quiet=True), 2, shrink)
    assert (result["ok"], result["differences"]) == (True, [])
