"""A Ray node on this machine that listens on loopback only, reports to no one, and cannot outlive its owner.

It runs under a guardian process in a session of its own, so that Ctrl-C reaches the driver alone. The guardian
adopts every orphan below it, and ends them all when its owner's pipe closes, however the owner died. Only a run's
rescuer is left to end by itself, since it may have a snapshot to save.
"""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil

from packtrain.errors import RunError
from packtrain.forks import close_in_forks
from packtrain.node.fork_server import ForkServer
from packtrain.node.rescuer import is_a_rescuer

_PR_SET_CHILD_SUBREAPER = 36
# For the node, and for any process that connects to it.
PRIVATE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Ray's switch for "this node's address is loopback"
}
# Ray's housekeeping is paced for servers, and here it would take its cores from the ranks.
_QUIET = {
    "RAY_enable_worker_prestart": "0",
    "RAY_raylet_report_resources_period_milliseconds": "250",
    "RAY_event_stats": "0",
    "RAY_kill_idle_workers_interval_ms": "2000",
    "RAY_io_context_event_loop_lag_collection_interval_ms": "-1",
    # Whatever fills this machine's memory, Ray's monitor could only kill the run. The kernel picks the largest process.
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_task_events_report_interval_ms": "0",  # the dashboard's task table would hold only heartbeats
    "METRICS_RECORD_INTERVAL_S": "300",  # the dashboard's figures on itself
    "REPORTER_UPDATE_INTERVAL_MS": "15000",
    "EVENT_AGENT_REPORT_INTERVAL_SECONDS": "5",
    "SCAN_EVENT_DIR_INTERVAL_SECONDS": "30",
}


class LocalNode:
    """A head, or with `join` a further node. `prefix` is a command to run it under; `options` go to Ray.

    With `ranks_on`, the node begins at once to import what a rank on that kind of device needs, while Ray starts.
    """

    def __init__(
        self,
        cpus: int,
        join: str | None = None,
        prefix: Sequence[str] = (),
        environment: Mapping[str, str] | None = None,
        ranks_on: str | None = None,
        **options: Any,
    ) -> None:
        settings = json.dumps({"num_cpus": cpus, "gcs_address": join, **options})
        for_ranks = [ranks_on, *sys.path, os.getcwd()] if ranks_on else []  # Ray gives its workers these paths too
        self._process = subprocess.Popen(
            [*prefix, sys.executable, "-P", "-m", __name__, settings, *for_ranks],
            env={**os.environ, **PRIVATE, **(environment or {})},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        assert self._process.stdin is not None
        close_in_forks(self._process.stdin)
        self.pid = self._process.pid
        self._facts: dict[str, str] | None = None

    def wait(self) -> dict[str, str]:
        """Wait until the node is up, and return its `address` and `node_id`."""
        assert self._process.stdout is not None
        if self._facts is None:
            self._facts = json.loads(self._process.stdout.readline() or '{"error": "its guardian died"}')
        if "error" in self._facts:
            raise RunError(f"the embedded Ray cluster did not start: {self._facts['error']}")
        return self._facts

    def close(self) -> None:
        with contextlib.suppress(ValueError):  # closed before
            self._process.communicate()


def _private_home(scratch: Path) -> Path:
    """Build a home folder that mirrors the user's, with one more file.

    Without that file, a head asks cloud metadata addresses for its provider.
    """
    real = Path.home()
    home = scratch / "home"
    home.mkdir()
    (home / "ray_bootstrap_config.yaml").write_text("provider:\n  type: local\n")
    with contextlib.suppress(OSError):
        (real / ".cache").mkdir(exist_ok=True)  # so that what ranks cache outlasts this node
    with contextlib.suppress(OSError):
        for entry in real.iterdir():
            if entry.name != "ray_bootstrap_config.yaml":
                (home / entry.name).symlink_to(entry)
    return home


def _guard(settings: dict[str, Any], ranks_on: str | None = None, *paths: str) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
    # Slurm, systemd and Docker signal every process at once. The driver answers by saving, and needs its cluster for
    # that. A blocked signal stays blocked in every process below this one, whatever handlers Ray installs.
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGHUP, signal.SIGINT})
    answer = os.dup(1)
    base = tempfile.gettempdir()
    # Ray's sockets lie below this folder, and a socket's path holds 107 bytes.
    scratch = Path(tempfile.mkdtemp(prefix="pt-", dir=base if len(base) < 20 else "/tmp"))
    try:
        with open(scratch / "guardian.log", "w") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        os.environ.update(_QUIET | dict(os.environ), RAY_TMPDIR=str(scratch))
        os.environ.pop("RAY_ADDRESS", None)
        try:
            # The guardian must keep this object, since the server ends with it.
            spare = ranks_on and ForkServer(ranks_on, paths=paths).offered_in(scratch)  # noqa: F841
            from packtrain.cluster.ray_internals import ensure_token, start_node

            ensure_token()
            os.environ["HOME"] = str(_private_home(scratch))
            facts, serve_dashboard = start_node(settings, scratch)
            if serve_dashboard:
                threading.Thread(target=serve_dashboard, daemon=True).start()
        except Exception:
            facts = {"error": traceback.format_exc()}
        os.write(answer, json.dumps(facts).encode() + b"\n")
        sys.stdin.buffer.read()
    finally:
        while processes := psutil.Process().children(recursive=True):
            for process in processes:
                with contextlib.suppress(psutil.Error):
                    if not is_a_rescuer(process.cmdline()):
                        process.kill()
            psutil.wait_procs(processes, timeout=1)
        shutil.rmtree(scratch, ignore_errors=True)
        os._exit(0)


if __name__ == "__main__":
    _guard(json.loads(sys.argv[1]), *sys.argv[2:])
