"""What a release promised: its runs continue, and its names stay. These tests are never to be removed or loosened."""

import contextlib
import dataclasses
import inspect
import io
import json
import platform
import re
import shutil
from pathlib import Path

import pytest
import typer

import packtrain
from packtrain.cli.main import app
from packtrain.cluster.gauges import FROM_RANK, FROM_RECORD
from packtrain.data.cache import reading
from packtrain.layout.ranks import Layout
from packtrain.metrics.log import Log
from packtrain.node.messages import FailureKind, Scored
from packtrain.preparation.launch_plans import LaunchPlanner
from packtrain.runs.commits import exactness
from packtrain.runs.folder import RunFolder
from packtrain.storage.location import Location
from packtrain.tools.report.command import report
from packtrain_models.batch import TokenBatch
from packtrain_models.layers.output import Answers
from tests.support import reference
from tests.support.bare import Bare
from tests.support.release_pins import PORTABLE_BITS, event_fields
from tests.support.released_runs import copied
from tests.support.sequences import start, started

COMMITS = "1e8d51e", "2e25653", "10c6302"
FOLDER, SECOND_FOLDER, THIRD_FOLDER = FOLDERS = [Path(__file__).parent / commit for commit in COMMITS]
RELEASED, SECOND, THIRD = (json.loads((each / "released.json").read_text()) for each in FOLDERS)
each_release = pytest.mark.parametrize("released", [RELEASED, SECOND, THIRD], ids=COMMITS)
each_later_release = pytest.mark.parametrize("released", [SECOND, THIRD], ids=COMMITS[1:])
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


def assert_the_same_fields(old_events, new_events):
    """A kind that was not emitted again must at least be written somewhere, with its fields."""
    fields = {kind: {"time", "event", *names} for kind, names in event_fields().items()}
    fields |= {event["event"]: event.keys() for event in new_events}
    assert {event["event"]: lost for event in old_events if (lost := event.keys() - fields[event["event"]])} == {}


@pytest.mark.slow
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
    assert_the_same_fields(events, run.events()[len(events) :])
    assert "from TP2 x PP1 x DP2 to TP1 x PP1 x DP3" in Path(report([run.dir], str(tmp_path / "a.html"))).read_text()
    assert reference.load(run.export(tmp_path / "model")).config.hidden_size == 16


@pytest.fixture
def second(tmp_path):
    """A copy of what the second release stored."""
    return copied(SECOND_FOLDER, tmp_path)


@pytest.mark.cluster
@pytest.mark.parametrize(
    "name", ["lora", pytest.param("dpo", marks=pytest.mark.slow), pytest.param("steered", marks=pytest.mark.slow)]
)
def test_the_second_releases_runs_open_continue_and_export(connected, second, monkeypatch, name):
    run, expected = packtrain.Run(second / name), SECOND["runs"][name]
    done, events, kept = run.status()["iteration"], run.events(), run.checkpoints()[:-1]
    assert [record["loss"] for record in run.metrics()] == expected["losses"][:done] != expected["losses"]
    assert reference.load(run.export(second / "midway")).config.hidden_size == 16
    monkeypatch.setattr(reading, "tokenize", None)  # the released cache must serve
    run = packtrain.train(run.recipe.override({"parallel": {"data": 2}}), log=io.StringIO())
    records = run.metrics()
    assert [each["loss"] for each in records] == [each and pytest.approx(each, rel=1e-4) for each in expected["losses"]]
    assert records[-1]["validation_loss"] == pytest.approx(expected["validation_loss"], rel=1e-4)
    assert records[-1].keys() >= set(expected["metric_fields"])
    assert records[-1]["ranks"][0].keys() >= set(expected["rank_fields"])
    assert set(run.checkpoints()) >= {*kept, 12}
    if name == "steered":
        run.rollback(8)
        train_on = packtrain.train(run.recipe.override({"optim.lr": 2e-3}), accept_changes=True, log=io.StringIO())
        assert train_on.recipe.at(9).optim.lr == 2e-3
    assert_the_same_fields(events, run.events()[len(events) :])


@pytest.mark.skipif(platform.machine() != "x86_64", reason="its bits are those of x86 CPUs")
def test_the_second_releases_exact_run_has_the_bits_of_this_version_of_the_numerics(second, monkeypatch):
    """If this fails, an exact run gets other bits than before. Undo that, or raise `NUMERICS_VERSION` and pin them."""
    for name, value in PORTABLE_BITS.items():
        monkeypatch.setenv(name, value)
    run = packtrain.Run(second / "exact")
    checkpoint = RunFolder(Location.of(run.dir)).checkpoints.open(done := run.checkpoints()[-1])
    with contextlib.closing((bare := Bare()).server):
        result = bare.train(run.recipe, checkpoint)
    pinned = {
        3: "d73a1dae4d554fda 594a758df5f1d8aa dbc6deadac2daf14 48cdc4f609a3d741 666b138c6c0137c7 937e625d3cc575b6"
    }
    assert pinned[exactness.NUMERICS_VERSION].split() == result["digest"]
    assert result["loss"] == pytest.approx(SECOND["runs"]["exact"]["losses"][done:], rel=1e-6)
    plan = LaunchPlanner(result.prepared, "cpu", "fp32").plan(Layout(2, 2), 1 << 40)
    changes = exactness.changes(checkpoint.about["exact"], exactness.conditions(plan, [bare.node]), done + 1)
    # The machine that stored the run had its own CPU and libraries.
    assert [each for each in changes if not re.match(r"the CPU|\w+'s version", each)] == [
        f"the version of Packtrain's numerics: 1 before, {exactness.NUMERICS_VERSION} now"
    ]


def test_the_second_releases_fine_tune_exports_and_starts_without_its_base(second):
    shutil.rmtree(second / "base")
    run = packtrain.Run(second / "steered")
    assert reference.load(run.export(second / "model")).config.hidden_size == 16
    with started(run.recipe, False, Log(quiet=True)) as recorder:
        assert recorder.prepared.data.iterations == 12


@pytest.fixture
def third(tmp_path):
    """A copy of what the third release stored."""
    return copied(THIRD_FOLDER, tmp_path)


@pytest.mark.filterwarnings("ignore:.*holds no tokenizer")
@pytest.mark.parametrize("name", ["experts", "four-bits", "muon", "teacher", "exact-teacher", "exact-dpo"])
def test_the_third_releases_runs_open_export_and_continue_with_their_stored_scores(bare, third, name):
    run, expected = packtrain.Run(third / name), THIRD["runs"][name]
    done = run.status()["iteration"]
    assert [record["loss"] for record in run.metrics()] == expected["losses"][:done] != expected["losses"]
    assert reference.load(run.export(third / "midway")).config.hidden_size == 8
    recorder = start(run.recipe)
    result = bare.train(recorder.prepared.recipe, recorder.checkpoints.newest)
    assert result["loss"] == pytest.approx(expected["losses"][done:], rel=1e-4)
    assert result.records[-1]["validation_loss"] == pytest.approx(expected["validation_loss"], rel=1e-4)
    assert result.records[-1].keys() >= set(expected["metric_fields"])
    assert [each for each in result.others if isinstance(each, Scored) and each.done < each.total] == []


@pytest.mark.cluster
def test_the_third_releases_stored_steps_replay_and_a_trainer_goes_on_from_them(connected, third):
    run, expected = packtrain.Run(third / "trainer"), THIRD["runs"]["trainer"]
    done, events = run.status()["iteration"], run.events()
    replayed = packtrain.train(run.recipe.override({"run.dir": third / "replay"}), log=io.StringIO())
    assert [record["loss"] for record in replayed.metrics()] == pytest.approx(expected["losses"][:done], rel=1e-4)
    rows = [json.loads(line) for line in (third / "pairs.jsonl").read_text().splitlines()]
    with packtrain.Trainer(run.recipe, log=io.StringIO()) as trainer:
        assert trainer.iteration == done < len(expected["losses"])
        for first in range(3 * done, len(rows), 3):
            record = trainer.step(rows[first : first + 3])
    assert [each["loss"] for each in run.metrics()] == pytest.approx(expected["losses"], rel=1e-4)
    assert record.keys() >= set(expected["metric_fields"])
    assert_the_same_fields(events, run.events()[len(events) :])


@each_release
def test_the_released_recipe_keys_stay(released):
    schema = packtrain.Recipe.model_json_schema()
    sections = {"Recipe": schema, **schema["$defs"]}
    for name, keys in released["recipe_keys"].items():
        assert sections[name]["properties"].keys() >= set(keys)


@each_release
def test_the_released_commands_and_flags_stay(released):
    for name, flags in released["flags"].items():
        command = typer.main.get_command(app)
        for word in name.split()[1:]:
            command = command.commands[word]
        assert {option for each in command.params for option in (*each.opts, *each.secondary_opts)} >= set(flags)


@each_later_release
def test_the_released_sdk_stays(released):
    assert set(packtrain.__all__) >= {"InputError", "Recipe", "Run", "RunError", "StopRun", "submit", "train"}
    assert all(hasattr(packtrain.Run, name) for name in ("dir", "recipe", "job_id", "dashboard"))
    assert set(packtrain.__all__) >= set(released["sdk"]["names"])
    for name, attributes in released["sdk"]["attributes"].items():
        kind = getattr(packtrain, name)
        assert {*dir(kind), *getattr(kind, "__annotations__", ())} >= set(attributes)
    # The fields that a batch gained after the second release are the layers' own, and were never documented.
    assert {field.name for field in dataclasses.fields(TokenBatch)} >= set(SECOND["batch_fields"])
    assert list(Answers._fields[: len(released["answer_fields"])]) == released["answer_fields"]
    first = ((name, arguments.split()) for name, arguments in SDK.items())
    for name, arguments in (*first, *released["sdk"]["arguments"].items()):
        owner, _, method = name.partition(".")
        function = getattr(getattr(packtrain, owner), method) if method else getattr(packtrain, owner)
        parameters = list(inspect.signature(function).parameters.values())
        assert [each.name for each in parameters[: len(arguments)]] == arguments
        assert all(each.default is not each.empty for each in parameters[len(arguments) :])


@each_later_release
def test_the_released_event_kinds_and_gauges_stay(released):
    written = event_fields()
    assert written.keys() >= {*EVENT_KINDS.split(), *released["events"]}
    assert [kind for kind, fields in released["events"].items() if not set(written[kind]) >= set(fields)] == []
    assert set(FailureKind) >= {*FAULT_KINDS.split(), *released["fault_kinds"]}
    assert set(FROM_RECORD) >= set(GAUGES.split())
    assert set(FROM_RANK) >= {"tokens_per_s", "matmul_tflops", "peak_memory_bytes"}
    assert {*FROM_RECORD, *FROM_RANK} >= set(released["gauges"])
