"""What a release promised: its runs continue, and its names stay. These tests are never to be removed or loosened."""

import inspect
import io
import json
import re
import shutil
from pathlib import Path

import pytest
import typer

import packtrain
from packtrain.cli.main import app
from packtrain.cluster.gauges import FROM_RANK, FROM_RECORD
from packtrain.data import reading
from packtrain.node.messages import FailureKind
from packtrain.tools.report.command import report
from tests.support import reference

FOLDER = Path(__file__).parent / "1e8d51e"
RELEASED = json.loads((FOLDER / "released.json").read_text())
# Each public function and method, with its arguments in order.
SDK = {
    "train": "recipe callbacks accept_changes log",
    "submit": "recipe address accept_changes",
    "Recipe.load": "path_or_name overrides",
    "Recipe.override": "self overrides",
    "Recipe.to_yaml": "self",
    "Run": "dir",
    **{f"Run.{name}": "self" for name in ("status", "metrics", "history", "events", "checkpoints", "stop")},
    "Run.stream": "self start",
    "Run.log": "self follow",
    "Run.wait": "self timeout",
    "Run.resize": "self replicas",
    "Run.export": "self out precision",
}
EVENT_KINDS = (
    "start end layout fault planned_change waiting resumed checkpoint checkpoint_damaged dashboard straggler "
    "node_refused snapshots_off memory_short recipe_changed tracker_failed"
)
FAULT_KINDS = "error memory storage damaged passing crash hang peer group node"
GAUGES = (
    "iteration loss grad_norm lr iteration_ms tokens_per_s tokens_per_s_per_device mfu peak_memory_bytes world_size "
    "skipped_iterations nan_iterations data_ms compute_ms communication_ms optimizer_ms saving_ms"
)


@pytest.mark.cluster
def test_a_released_run_opens_continues_at_another_layout_and_exports(cluster, tmp_path, monkeypatch):
    shutil.copytree(FOLDER, tmp_path, dirs_exist_ok=True)
    (stored := tmp_path / "run/recipe.yaml").write_text(
        re.sub(r"\S*/packtrain-release", str(tmp_path), stored.read_text())
    )
    run = packtrain.Run(tmp_path / "run")
    status, events = run.status(), run.events()
    assert (status["state"], run.checkpoints()) == ("stopped", [status["iteration"]])
    assert list(run.history()["loss"]) == RELEASED["losses"][: status["iteration"]] != RELEASED["losses"]
    assert reference.load(run.export(tmp_path / "midway")).config.hidden_size == 16

    for name, value in cluster.environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(reading, "tokenize", None)  # the released cache must serve
    from packtrain.cluster.ray_internals import on_loopback

    with on_loopback():
        run = packtrain.train(run.recipe.override({"parallel": {"data": 3, "zero": 3}}), log=io.StringIO())
    records = run.metrics()
    assert [record["loss"] for record in records] == pytest.approx(RELEASED["losses"], rel=1e-4)
    assert records[-1]["validation_loss"] == pytest.approx(RELEASED["validation_loss"], rel=1e-4)
    assert (records[-1]["dp"], run.status().keys() >= status.keys()) == (3, True)
    assert records[-1].keys() >= set(RELEASED["metric_fields"])
    assert records[-1]["ranks"][0].keys() >= set(RELEASED["rank_fields"])
    newest = {event["event"]: event for event in run.events()[len(events) :]}
    assert all(newest[event["event"]].keys() >= event.keys() for event in events if event["event"] in newest)
    assert "from TP2 x PP1 x DP2 to TP1 x PP1 x DP3" in Path(report([run.dir], str(tmp_path / "a.html"))).read_text()
    assert reference.load(run.export(tmp_path / "model")).config.hidden_size == 16


def test_the_released_recipe_keys_stay():
    schema = packtrain.Recipe.model_json_schema()
    sections = {"Recipe": schema, **schema["$defs"]}
    for name, keys in RELEASED["recipe_keys"].items():
        assert sections[name]["properties"].keys() >= set(keys)


def test_the_released_commands_and_flags_stay():
    for name, flags in RELEASED["flags"].items():
        command = typer.main.get_command(app)
        for word in name.split()[1:]:
            command = command.commands[word]
        assert {option for each in command.params for option in (*each.opts, *each.secondary_opts)} >= set(flags)


def test_the_released_sdk_stays():
    assert set(packtrain.__all__) >= {"InputError", "Recipe", "Run", "RunError", "StopRun", "submit", "train"}
    assert all(hasattr(packtrain.Run, name) for name in ("dir", "recipe", "job_id", "dashboard"))
    for name, arguments in SDK.items():
        owner, _, method = name.partition(".")
        function = getattr(getattr(packtrain, owner), method) if method else getattr(packtrain, owner)
        parameters, released = list(inspect.signature(function).parameters.values()), arguments.split()
        assert [each.name for each in parameters[: len(released)]] == released
        assert all(each.default is not each.empty for each in parameters[len(released) :])


def test_the_released_event_kinds_and_gauges_stay():
    source = "".join(path.read_text() for path in Path(packtrain.__file__).parent.rglob("*.py"))
    written = set(re.findall(r"(?i)events\.add(?:_once)?\(\s*\"(\w+)\"", source))
    assert written >= set(EVENT_KINDS.split())
    assert set(FailureKind) >= set(FAULT_KINDS.split())
    assert set(FROM_RECORD) >= set(GAUGES.split())
    assert set(FROM_RANK) >= {"tokens_per_s", "matmul_tflops", "peak_memory_bytes"}
