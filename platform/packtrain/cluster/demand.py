"""Asking Ray's autoscaler for devices.

Ray keeps one request for the whole cluster, until somebody replaces it. So one actor adds up the requests of all runs,
and drops that of a driver which has stopped renewing it.
"""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Sequence
from typing import Any

import ray
from ray.autoscaler.sdk import request_resources
from ray.exceptions import RayError

from packtrain.cluster.helper_actors import helper_actor

ACCELERATOR_LABEL = "ray.io/accelerator-type"
_RENEW_SECONDS = 20.0
_LASTS_SECONDS = 180.0  # long enough for a driver that was killed to be started again

Bundles = list[tuple[dict[str, int], dict[str, str]]]  # the resources and the label selector of each rank group


class DemandKeeper:
    """Holds the requests of all runs. It ends once none has been left for a while."""

    def __init__(self) -> None:
        self._requests: dict[str, tuple[Bundles, float]] = {}
        self._lock = threading.Lock()
        threading.Thread(target=self._expire, daemon=True).start()

    def request(self, run: str, bundles: Bundles) -> None:
        with self._lock:
            self._requests[run] = bundles, time.monotonic() + _LASTS_SECONDS
            self._send()

    def _send(self) -> None:
        wanted = [each for bundles, _ in self._requests.values() for each in bundles]
        request_resources(bundles=[each for each, _ in wanted], bundle_label_selectors=[each for _, each in wanted])

    def _expire(self) -> None:
        while True:
            time.sleep(_RENEW_SECONDS)
            with self._lock:
                before = self._requests
                self._requests = {run: each for run, each in before.items() if each[1] > time.monotonic()}
                if any(bundles for run, (bundles, _) in before.items() if run not in self._requests):
                    self._send()
                if not self._requests:
                    os._exit(0)


class Demand:
    """One run's request. A new driver of the same `run` replaces that of the one before."""

    def __init__(self, run: str, resources: dict[str, int], accelerators: Sequence[str]) -> None:
        self._run = run
        self._group = resources, {ACCELERATOR_LABEL: f"in({','.join(accelerators)})"} if accelerators else {}
        self._groups = 0
        self._changed = threading.Event()
        self._is_closing = False
        self._thread = threading.Thread(target=self._keep_renewing, daemon=True)

    def set(self, groups: int) -> None:
        self._groups = groups
        self._changed.set()
        if self._thread.ident is None:
            self._thread.start()

    def close(self) -> None:
        if self._thread.ident is not None:
            self._is_closing = True
            self.set(0)
            self._thread.join(5)

    def _keep_renewing(self) -> None:
        options: dict[str, Any] = {
            "name": "demand",
            "namespace": "packtrain",
            "lifetime": "detached",
            "get_if_exists": True,
        }
        while True:
            self._changed.clear()
            is_closing = self._is_closing
            pause = 1.0
            with contextlib.suppress(RayError):  # the keeper has just ended, and the next try starts another
                keeper = helper_actor(DemandKeeper, **options).remote()
                ray.get(keeper.request.remote(self._run, [] if is_closing else [self._group] * self._groups))
                pause = _RENEW_SECONDS
            if is_closing:
                return
            self._changed.wait(pause)
