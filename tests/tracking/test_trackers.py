"""The real libraries, writing to local folders."""

import math
import threading

import pytest

from packtrain.storage.location import Location
from packtrain.tracking import relay
from packtrain.tracking.relay import Relay
from tests.support.cluster import eventually
from tests.support.made_up import record


@pytest.fixture
def tmp_path(tmp_path):
    """Any character may be in a run's path."""
    (folder := tmp_path / "müller 東京").mkdir()
    return folder


@pytest.fixture
def twice(make_recipe, tmp_path):
    """A driver that sends up to iteration `sent`, and another that continues from the checkpoint of `restored`."""
    sources, objective = {"c++ größe 🙂": {"loss": 1.0}}, {"kind": "mine:Loss", "options": {"weights": {"<Eos>": 2}}}
    records = [record(n, loss=math.nan if n == 2 else n / 4) | {"sources": sources} for n in range(1, 9)]

    def twice(sent=5, restored=3, **track):
        for first, last, state in ((0, sent, "stopped"), (restored, 8, "finished")):
            tracking = Relay(
                make_recipe(track=track, objective=objective),
                Location.of(tmp_path / "run"),
                tmp_path,
                first,
                lambda at: records[at - 1 :],
            )
            for each in records[first:last]:
                tracking.add(each)
            tracking.close(state)
            assert list(tracking.problems()) == []

    return twice


EXPECTED = [(n, n / 4) for n in (1, 3, 4, 5, 6, 7, 8)]


restarts = pytest.mark.parametrize(("sent", "restored"), [(5, 3), (3, 6), (0, 8)])


@restarts
def test_tensorboard_shows_each_iteration_once_after_a_restart(twice, tmp_path, sent, restored):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    twice(sent, restored)
    points = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload().Scalars("loss")
    assert [(point.step, point.value) for point in points] == EXPECTED


@restarts
def test_mlflow_continues_the_same_run(twice, tmp_path, monkeypatch, sent, restored):
    for name, value in (
        ("TRACKING_URI", f"file://{tmp_path}/ml"),
        ("ALLOW_FILE_STORE", "true"),
        ("DISABLE_TELEMETRY", "true"),
    ):
        monkeypatch.setenv(f"MLFLOW_{name}", value)
    client = pytest.importorskip("mlflow").MlflowClient()
    twice(sent, restored, mlflow="llamas", tensorboard=False)
    (run,) = client.search_runs([client.get_experiment_by_name("llamas").experiment_id])
    assert (run.info.status, run.data.params["optim.lr"]) == ("FINISHED", "0.003")
    assert (run.data.metrics["sources/c__ größe _/loss"], run.data.params["objective.options.weights._Eos_"]) == (
        1,
        "2",
    )
    assert [(point.step, point.value) for point in client.get_metric_history(run.info.run_id, "loss")] == EXPECTED


def test_weights_and_biases_gets_the_same_run_id(twice, tmp_path, monkeypatch):
    for name, value in (
        ("MODE", "offline"),
        ("ERROR_REPORTING", "false"),
        ("CONFIG_DIR", tmp_path),
        ("CACHE_DIR", tmp_path),
    ):
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    wandb = pytest.importorskip("wandb")
    twice(wandb="team/llamas", tensorboard=False)
    wandb.teardown()
    files = list(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert {file.name for file in files} == {
        f"run-{Location.of(tmp_path / 'run/tracking.json').read_json()['id']}.wandb"
    }
    assert all(b"tokens_per_s_per_device" in file.read_bytes() for file in files)


def test_a_tracker_that_fails_catches_up_and_one_that_hangs_is_left_behind(make_recipe, tmp_path, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    for name in ("BATCH_SECONDS", "RETRY_SECONDS", "PATIENCE_SECONDS"):
        monkeypatch.setattr(relay, name, 1.0 if name.startswith("P") else 0.05)
    monkeypatch.setattr(relay, "MLflow", lambda *_: threading.Event().wait())
    (obstacle := tmp_path / "tensorboard").write_text("a file where its folder should be")
    tracking = Relay(make_recipe(track={"mlflow": "llamas"}), Location.of(tmp_path), tmp_path, 0, lambda _: [])
    tracking.add(record(1))
    assert eventually(lambda: dict(tracking.problems()), "problem")["tensorboard"].startswith("NotADirectoryError")
    obstacle.unlink()
    tracking.add(record(2))
    tracking.close("finished")
    assert dict(tracking.problems()) == {"mlflow": "it did not finish within 1 s"}
    assert [point.step for point in EventAccumulator(str(obstacle)).Reload().Scalars("loss")] == [1, 2]
