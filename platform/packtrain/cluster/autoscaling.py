"""What kinds of node the cluster could add. Ray's own key for this is never written by its Python autoscalers."""

from __future__ import annotations

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path

import psutil
import yaml


@dataclass(frozen=True)
class Autoscaler:
    adds_gpus: bool | None  # None where its configuration does not tell


def find_autoscaler(gcs_address: str) -> Autoscaler | None:
    """Find the cluster's autoscaler, or return None. It can be found only from the head, where a job's driver runs."""
    if "--no-monitor" in os.environ.get("KUBERAY_GEN_RAY_START_CMD", ""):  # it runs in a container of its own
        return Autoscaler(adds_gpus=None)
    for process in psutil.process_iter(["cmdline"]):
        flags = dict(word.partition("=")[::2] for word in process.info["cmdline"] or ())
        if flags.get("--gcs-address") == gcs_address and "--autoscaling-config" in flags:
            return Autoscaler(_adds_gpus(Path(flags["--autoscaling-config"]).expanduser()))
    return None


def _adds_gpus(config: Path) -> bool | None:
    with contextlib.suppress(OSError, yaml.YAMLError, KeyError, TypeError):
        kinds = yaml.safe_load(config.read_bytes())["available_node_types"].values()
        resources = [kind.get("resources") or {} for kind in kinds if kind.get("max_workers", 1)]
        if any(each.get("GPU") for each in resources):
            return True
        if all(resources):  # a kind that states none may have them detected when it starts
            return False
    return None
