"""Which device a run asks for, and which nodes it refuses."""

import subprocess
import sys

import pytest
import yaml

from packtrain import InputError
from packtrain.cluster.autoscaling import Autoscaler, find_autoscaler
from packtrain.cluster.launching import choose_device
from packtrain.layout.devices import unfit_reason

CPUS, GPUS = {"CPU": 8}, {"CPU": 8, "GPU": 1}


def test_auto_asks_for_the_gpus_that_an_autoscaler_could_add_or_says_that_it_cannot_tell():
    assert choose_device("auto", [CPUS], Autoscaler(adds_gpus=True)) == "cuda"
    assert choose_device("auto", [CPUS], Autoscaler(adds_gpus=False)) == choose_device("auto", [CPUS], None) == "cpu"
    assert choose_device("auto", [CPUS, GPUS], Autoscaler(adds_gpus=None)) == "cuda"
    with pytest.raises(InputError, match=r"Set train\.device=cuda"):
        choose_device("auto", [CPUS], Autoscaler(adds_gpus=None))


@pytest.mark.parametrize(("workers", "expected"), [(GPUS, True), (CPUS, False), ({}, None)])
def test_the_autoscalers_node_types_are_read_from_its_own_configuration(tmp_path, workers, expected):
    kinds = {"head": {"resources": CPUS}, "workers": {"resources": workers, "max_workers": 4}}
    (config := tmp_path / "config.yaml").write_text(yaml.safe_dump({"available_node_types": kinds}))
    flags = "--gcs-address=127.0.0.1:1", f"--autoscaling-config={config}"  # as Ray starts its monitor
    command = [sys.executable, "-uc", "print(); input()", *flags]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as monitor:
        monitor.stdout.readline()
        assert (find_autoscaler("127.0.0.1:1"), find_autoscaler("127.0.0.1:2")) == (Autoscaler(expected), None)
        monitor.communicate(b"\n")


@pytest.mark.parametrize(
    ("gpus", "precision", "reason"),
    [
        ([("A100", 8, 80)], "bf16", None),
        ([("A100", 8, 80), ("V100", 7, 32)], "bf16", "which V100 lacks"),
        ([("V100", 7, 32)], "fp16", None),
        ([("L4", 8, 24)], "bf16", "needs at least 30.0 GiB and its L4 has 24.0"),
        ([], "bf16", "finds no GPU"),
    ],
)
def test_a_node_that_cannot_run_the_recipe_is_told_apart(gpus, precision, reason):
    cards = [{"name": name, "capability": [major, 0], "memory": gib << 30} for name, major, gib in gpus]
    found = unfit_reason({"gpus": cards, "host": "h", "packages": {}}, "cuda", precision, 30 << 30)
    assert found is None if reason is None else reason in found
