"""Which ends of a driver lead to a restart. A short program stands in for the driver's training."""

import io
import os
import signal
import sys
import threading

import pytest

from packtrain import Run, RunError
from packtrain.driver.restarts import Supervisor
from packtrain.metrics.log import Log
from packtrain.runs.liveness import live_supervisor
from packtrain.storage.location import Location
from packtrain.tools.listing import list_runs
from tests.support.cluster import eventually
from tests.support.webhook import endpoint

DRIVER = """
import os, signal, sys, time
from packtrain.driver.restarts import reporting_to_the_supervisor
from packtrain.errors import *
from packtrain.runs.folder import RunFolder
from packtrain.runs.lock import RunLock
from packtrain.storage.location import Location

folder = RunFolder(Location.of(sys.argv[1]))
with reporting_to_the_supervisor(), RunLock(folder.location) as lock:
    folder.write_summary({"state": "running"})
    with open(f"{sys.argv[1]}/starts", "a") as starts:
        starts.write("x")
    exec(sys.argv[1 + os.path.getsize(starts.name)])
"""
KILLED = "os.kill(os.getpid(), signal.SIGKILL)"


def supervise(folder, restarts, *endings):
    """Return the exit status, the number of drivers and the log."""
    command = [sys.executable, "-c", DRIVER, str(folder), *endings]
    status = Supervisor(command, Location.of(folder), restarts, Log(log := io.StringIO())).run()
    return status, (folder / "starts").stat().st_size, log.getvalue()


def test_a_killed_driver_is_started_again(tmp_path):
    status, starts, log = supervise(tmp_path, 1, KILLED, "pass")
    assert (status, starts, log) == (0, 2, "the driver was killed by SIGKILL; restart 1 of 1 follows in 1 s\n")


@pytest.mark.slow
@pytest.mark.parametrize(
    "ending", ["os._exit(1)", "raise ClusterLost", "import ray; raise ray.exceptions.RaySystemError('gone')"]
)
def test_a_driver_that_lost_its_cluster_is_started_again(tmp_path, ending):
    assert supervise(tmp_path, 1, ending, "pass")[:2] == (0, 2)


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("raise Divergence('again and again')", 1),
        pytest.param("raise KeyError", 1, marks=pytest.mark.slow),
        pytest.param("sys.exit(2)", 2, marks=pytest.mark.slow),
        pytest.param("os.kill(os.getpid(), signal.SIGTERM)", 143, marks=pytest.mark.slow),
        pytest.param("os.kill(os.getppid(), signal.SIGTERM); time.sleep(60)", 0, marks=pytest.mark.slow),
    ],
)
def test_a_failure_that_would_repeat_and_a_stop_are_final(tmp_path, ending, status):
    before = signal.getsignal(signal.SIGTERM)
    assert supervise(tmp_path, 3, ending, "pass") == (status, 1, "")
    assert signal.getsignal(signal.SIGTERM) == before


@pytest.mark.slow
def test_people_are_told_when_the_restarts_are_used_up(tmp_path, monkeypatch):
    with endpoint() as server, pytest.raises(RunError, match=r"SIGKILL, and its restarts are used up \(--restarts 1\)"):
        monkeypatch.setenv("PACKTRAIN_WEBHOOK", server.url)
        supervise(tmp_path, 1, KILLED, KILLED, "pass")
    assert ["its restarts are used up" in message["text"] for message in server.messages] == [True]
    assert Run(tmp_path).status()["state"] == "interrupted"


@pytest.mark.slow
def test_between_two_drivers_the_run_is_restarting_and_can_be_stopped(tmp_path):
    seen = []

    def operate():
        eventually(lambda: live_supervisor(Location.of(tmp_path)), "supervisor")
        os.kill(Location.of(tmp_path / "driver.json").read_json()["pid"], signal.SIGKILL)
        eventually(lambda: Run(tmp_path).status()["state"] != "running", "end to the driver")
        seen.extend([Run(tmp_path).status()["state"], list_runs(str(tmp_path))[0]["state"]])
        Run(tmp_path).stop()

    threading.Thread(target=operate, daemon=True).start()
    status, _, log = supervise(
        tmp_path, 5, "time.sleep(99)", "while not folder.take_requests(lock.token): time.sleep(.1)"
    )
    assert (status, seen, log.count("\n")) == (0, ["restarting", "restarting"], 1)
    assert live_supervisor(Location.of(tmp_path)) is None
