"""`make gpu-check`, shrunk and on the CPU, on a machine that has neither Ray nor `datasets`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]


def gpu_check(tmp_path, *arguments):
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules.update(ray=None, datasets=None)\n")
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--shrink", "--out", tmp_path / "report.json", *arguments]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | {"PYTHONPATH": str(tmp_path), "HF_HUB_OFFLINE": "1"})
    return done.returncode, json.loads((tmp_path / "report.json").read_text())["checks"]


@pytest.mark.slow
def test_every_check_passes(tmp_path):
    status, checks = gpu_check(tmp_path, "--device", "cpu")
    assert {name: each for name, each in checks.items() if not each["passed"]} == {}
    assert (status, list(checks)) == (
        0,
        ["environment", "kernels", "parity", "resume", "exact", "memory", "speed", "lora", "dpo"],
    )
    assert (
        min(checks["speed"]["against_transformers"], checks["lora"]["against_peft"], checks["dpo"]["pairs_per_s"]) > 0
    )


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_it_goes_on_past_a_failure(tmp_path):
    status, checks = gpu_check(tmp_path, "environment", "kernels")
    assert (status, [each["passed"] for each in checks.values()]) == (1, [False, False])
    assert "Traceback" in checks["kernels"]["log"]
