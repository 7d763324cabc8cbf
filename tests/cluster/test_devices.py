"""Which device a run asks for, and which nodes it refuses."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
import yaml

from packtrain import InputError
from packtrain.cluster.autoscaling import Autoscaler, find_autoscaler
from packtrain.driver.launching import choose_device
from packtrain.layout.devices import unfit_reason
from packtrain.node import probe
from packtrain.node.fork_server import with_cuda_defaults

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


def test_a_driver_that_is_too_old_is_told_in_cudas_words_with_the_fix(monkeypatch):
    def too_old():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12020).")

    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "init", too_old)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)  # which NVML answers without starting CUDA
    facts = []
    probe.describe(SimpleNamespace(send=facts.append), [], "cuda")
    reason = unfit_reason(facts[0], "cuda", "bf16")
    assert "is too old (found version 12020)" in reason
    assert "install an NVIDIA driver for CUDA 13.0" in reason


@pytest.mark.parametrize(
    ("stated", "expected"),
    [
        ({}, {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}),
        (
            {"PYTORCH_ALLOC_CONF": "max_split_size_mb:64"},
            {"PYTORCH_ALLOC_CONF": "max_split_size_mb:64,expandable_segments:True"},
        ),
        ({"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:False", "TORCH_NCCL_HIGH_PRIORITY": "0"}, {}),
        ({"PYTORCH_ALLOC_CONF": "backend:cudaMallocAsync"}, {}),
    ],
)
def test_gpu_ranks_get_urgent_collectives_and_expandable_segments_unless_the_user_says_otherwise(stated, expected):
    defaults = {"TORCH_NCCL_HIGH_PRIORITY": "1", "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0"}
    assert with_cuda_defaults(stated) == defaults | stated | expected
