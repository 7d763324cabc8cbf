"""Packtrain installed away from the checkout, and the speed tools on what those installs really do."""

import json
import os
import subprocess
import sys
from dataclasses import replace

import pytest

from packtrain import Run
from packtrain.runs.folder import RunFolder
from packtrain.storage.location import Location
from packtrain.tools.compare.comparison import compare
from packtrain.tools.compare.measured import measure_run
from tests.support.installs import dependencies_only, git_copy, pip

pytestmark = pytest.mark.cluster
HELD_BACK = {"ATEN_CPU_CAPABILITY": "default", "MKL_ENABLE_INSTRUCTIONS": "SSE4_2", "MKL_CBWR": "COMPATIBLE"}
SETTINGS = "parallel={data: 2}", "batch.global_size=4", "train.iterations=9", "data.validation=0"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """`packtrain train quickstart` from a wheel, and from a git URL with torch held back."""
    scratch = tmp_path_factory.mktemp("installed")
    source, folders = git_copy(scratch / "source"), {}
    for name, limits in (("wheel", {}), ("git", HELD_BACK)):
        variables = dependencies_only(scratch / name / "python")
        if name == "wheel":
            pip(variables, "wheel", source, f"--wheel-dir={scratch}")
        pip(
            variables,
            "install",
            "--ignore-installed",
            *(scratch.glob("*.whl") if name == "wheel" else [f"git+file://{source}"]),
        )
        command = ["packtrain", "train", "quickstart", *SETTINGS]
        done = subprocess.run(command, cwd=scratch / name, env=variables | limits, capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "")
        folders[name] = str(scratch / name / "runs/quickstart")
    return folders, variables


@pytest.mark.slow
def test_a_wheel_and_a_git_url_train_the_quickstart_alike(runs):
    wheel, git = (Run(folder).history() for folder in runs[0].values())
    assert list(wheel["iteration"]) == list(range(1, 10))
    assert list(git["loss"]) == pytest.approx(list(wheel["loss"]), rel=1e-3)


@pytest.mark.slow
def test_compare_names_lower_vector_instructions_and_doctor_warns_of_them(runs):
    folders, variables = runs
    # Which run was really faster depends on what else the machine was doing, so the test states the times.
    wheel, git = (measure_run(name, RunFolder(Location.of(folder))) for name, folder in folders.items())
    result = compare([replace(wheel, seconds=1, scatter=0), replace(git, seconds=3, scatter=0)], None, None)
    usual, held = result["differences"]["environment"]["cpu_capability"]
    verdict, *causes = result["explanation"]
    assert (held, result["differences"]["recipe"]) == ("DEFAULT", {})
    assert verdict.startswith("wheel is 3.00x faster for each device than git")
    assert f"its torch uses DEFAULT vector instructions against {usual}" in causes[0]
    assert "MKL_CBWR=COMPATIBLE" in causes[0]
    done = subprocess.run(["packtrain", "doctor"], env=variables | HELD_BACK, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert f"torch uses DEFAULT vector instructions but the CPU has {usual}; unset ATEN_CPU_CAPABILITY" in done.stdout
    assert "unset MKL_CBWR" in done.stdout


@pytest.mark.slow
def test_doctor_names_the_odd_node_of_a_cluster(cluster, tmp_path):
    (odd,) = cluster.add(2, environment=HELD_BACK)
    command = [sys.executable, "-m", "packtrain", "doctor", "--storage", tmp_path, "--json"]
    done = subprocess.run(command, env=os.environ | cluster.environment, capture_output=True, text=True)
    assert (done.returncode, done.stderr, list(tmp_path.iterdir())) == (0, "", [])
    result = json.loads(done.stdout)
    named = [each for each in result["findings"] if "DEFAULT" in each["problem"]]
    assert {(each["node"][:8], each["check"]) for each in named} == {
        (odd[:8], "odd node"),
        (odd[:8], "vector instructions"),
    }
    workers = [node for node in result["nodes"].values() if node["ray_cpus"]]
    assert (len(result["nodes"]), len(workers)) == (4, 3)
    assert all(node["all_reduce_across"] > 0 < node["storage"][str(tmp_path)]["write"] for node in workers)
