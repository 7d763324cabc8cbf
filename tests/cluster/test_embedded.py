"""The cluster that `packtrain train` starts when it is given none."""

import ipaddress
import os
import pty
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import requests
import yaml

from packtrain import Recipe, Run
from tests.support.cluster import descendants, eventually, kill, living, title

pytestmark = pytest.mark.cluster


def test_it_is_private_and_stops_cleanly_on_ctrl_c(start, tmp_path):
    recipe = Recipe.load("quickstart", {"run.dir": tmp_path / "run"})
    driver = start(recipe)
    driver.advance(20)
    assert not any("dashboard.py" in title(process) for process in descendants(driver.process.pid))
    assert "<title>Ray Dashboard" in requests.get(driver.event("dashboard")["url"]).text
    processes = descendants(driver.process.pid)
    listening = [
        each.laddr.ip
        for process in living([psutil.Process(driver.process.pid), *processes])
        for each in process.net_connections()
    ]
    assert len(listening) > 10
    assert all(ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback for address in listening)
    (head,) = (process for process in processes if process.name() == "gcs_server")
    home = Path(head.environ()["HOME"])
    assert head.environ()["RAY_USAGE_STATS_ENABLED"] == "0"
    assert yaml.safe_load((home / "ray_bootstrap_config.yaml").read_text()) == {"provider": {"type": "local"}}

    os.killpg(driver.process.pid, signal.SIGINT)  # as a terminal does
    assert driver.wait() == 0
    assert (living(processes), home.exists()) == ([], False)
    run = Run(recipe.run.dir)
    records, log = run.metrics(), driver.log.read_text()
    assert (run.status()["state"], run.checkpoints()[-1]) == ("stopped", len(records))
    assert records[-1]["loss"] < 0.7 * records[0]["loss"]
    assert "layout: TP2 x PP1 x DP2 = 4 ranks in 2 rank groups, ZeRO-1" in log
    assert "global batch 16 = micro 8 x accumulation 1 x replicas 2" in log
    assert {"recipe.yaml", "environment.json", "metrics.jsonl", "events.jsonl"} < set(os.listdir(run.dir))


@pytest.mark.slow
def test_a_stopped_run_goes_on_at_another_layout_and_its_cluster_dies_with_a_killed_driver(start, tmp_path):
    recipe = Recipe.load("quickstart", {"run.dir": tmp_path / "run"})
    driver = start(recipe)
    driver.advance(1)
    os.killpg(driver.process.pid, signal.SIGINT)
    assert driver.wait() == 0
    run = Run(recipe.run.dir)
    records = run.metrics()
    driver = start(recipe.override({"parallel": {"data": 3, "zero": 3}, "train.iterations": 1000}))
    assert driver.event("layout", time.time())["iteration"] == len(records) + 1
    driver.advance(1)
    processes = descendants(driver.process.pid)
    driver.process.kill()
    eventually(lambda: not living(processes), "end to the cluster", 20)
    assert run.status()["state"] == "interrupted"


@pytest.mark.slow
def test_a_signal_to_every_process_or_a_closed_terminal_gives_a_checkpoint_and_a_clean_stop(start, endless):
    def check_stop(driver, act):
        driver.advance(3)
        processes = descendants(driver.process.pid)
        (home,) = (Path(process.environ()["HOME"]) for process in processes if process.name() == "gcs_server")
        act(processes)
        assert driver.wait() == 0
        run = Run(recipe.run.dir)
        assert (run.status()["state"], run.checkpoints()[-1]) == ("stopped", len(run.metrics()))
        eventually(lambda: not living(processes) and not home.exists(), "end to the cluster", 20)

    recipe = endless(parallel__data=2)
    driver = start(recipe)
    check_stop(driver, lambda others: [kill(each.pid, signal.SIGTERM) for each in (*others, driver.process)])
    window, terminal = pty.openpty()
    driver = start(
        recipe, stdin=terminal, stdout=terminal, stderr=terminal, prefix=("setsid", "--ctty"), start_new_session=False
    )
    os.close(terminal)
    check_stop(driver, lambda _: os.close(window))


@pytest.mark.slow
def test_the_manuals_sdk_example_runs_without_a_compiler_on_the_path(tmp_path):
    manual = Path(__file__).parents[2] / "docs" / "runs.md"
    (example,) = re.findall(r"(?s)```python\n(.*?)```", manual.read_text())
    (tools := tmp_path / "bin").mkdir()
    for name in ("bash", "sh", "uname"):
        (tools / name).symlink_to(shutil.which(name))
    environment = os.environ | {"PATH": str(tools)}
    done = subprocess.run(
        [sys.executable, "-c", example], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
    state, loss = done.stdout.splitlines()[-1].split()
    assert (state, float(loss) < 3.3) == ("stopped", True)
    assert (tmp_path / "models/tiny/model.safetensors").exists()


@pytest.mark.slow
def test_a_layout_that_needs_more_gpus_than_there_are_is_refused(start, make_recipe):
    driver = start(make_recipe(parallel={"tensor": 9, "data": 7}, train__device="cuda"))
    assert driver.wait() == 2
    assert "error: the layout needs at least 63 GPUs" in driver.log.read_text()
