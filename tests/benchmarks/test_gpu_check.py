"""`make gpu-check`, shrunk and on the CPU, on a machine that has neither Ray nor `datasets`."""

import itertools
import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import grimp
import pytest
import torch

from benchmarks.gpu_check import timings
from benchmarks.gpu_check.__main__ import CHECKS, run_check

ROOT = Path(__file__).parents[2]


def gpu_check(tmp_path, *arguments):
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules.update(ray=None, datasets=None)\n")
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--shrink", "--out", tmp_path / "report.json", *arguments]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | {"PYTHONPATH": str(tmp_path), "HF_HUB_OFFLINE": "1"})
    return done.returncode, json.loads((tmp_path / "report.json").read_text())["checks"]


@pytest.mark.slow
@pytest.mark.soak
def test_every_check_passes(tmp_path):
    status, checks = gpu_check(tmp_path, "--device", "cpu", "--deadline", "3000")
    assert {name: each for name, each in checks.items() if not each["passed"]} == {}
    assert (status, list(checks)) == (0, list(CHECKS))
    assert (
        min(checks["speed"]["against_transformers"], checks["lora"]["against_peft"], checks["dpo"]["pairs_per_s"]) > 0
    )


def test_the_checks_of_correctness_come_before_the_timings():
    order = list(CHECKS)
    timed = [number for number, name in enumerate(order) if hasattr(timings, name)]
    assert max(map(order.index, ("memory", "resume", "combinations", "exact", "families"))) < min(timed)
    assert order.index("packed") < order.index("lora") < order.index("speed")


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_it_goes_on_past_a_failure(tmp_path):
    status, checks = gpu_check(tmp_path, "environment", "kernels")
    assert (status, [each["passed"] for each in checks.values()]) == (1, [False, False])
    assert "Traceback" in checks["kernels"]["log"]


def test_the_deadline_ends_it_and_names_the_checks_that_are_left(tmp_path, capfd):
    assert gpu_check(tmp_path, "dpo", "speed", "--deadline", "1") == (1, {})
    assert 'make gpu-check CHECKS="speed dpo"' in capfd.readouterr().out


def test_a_check_that_is_killed_leaves_the_figures_that_it_had_stored(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, pathlib, sys\n"
        f"pathlib.Path({str(tmp_path / 'speed.json')!r}).write_text('{{\"mfu\": 0.5}}')\n"
        "os.kill(os.getpid(), 9)\n"
    )
    options = SimpleNamespace(shrink=True, device="cpu")
    found = run_check("speed", 60, options, tmp_path, os.environ | {"PYTHONPATH": str(tmp_path)})
    assert (found["passed"], found["mfu"], found["error"]) == (False, 0.5, "it ended with status -9")


def test_the_check_and_the_rehearsal_need_neither_pytest_nor_ray():
    """A GPU machine's image has neither. They import much of `tests/support/`, where either could slip in."""
    graph = grimp.build_graph("benchmarks", "tests", include_external_packages=True, cache_dir=None)
    for package, absent in itertools.product(("benchmarks.gpu_check", "benchmarks.gpu_rehearsal"), ("pytest", "ray")):
        assert not graph.find_shortest_chains(package, absent)
