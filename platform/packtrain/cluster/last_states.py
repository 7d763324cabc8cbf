"""The gauges of runs that have ended.

A driver's gauges vanish with it, usually before Prometheus has scraped how the run ended. The alerts could then not
tell a finished run from a lost one. So one detached actor in the cluster shows each run's last state for a while.
"""

from __future__ import annotations

import asyncio
import contextlib
import time
from typing import Any

import ray
from ray.exceptions import RayError

from packtrain.cluster.helper_actors import helper_actor
from packtrain.cluster.run_gauges import PUBLISH_SECONDS, RunGauges

_SHOWN_SECONDS = 600.0
_ANSWER_SECONDS = 10.0
# Jobs of different releases share the actor, so a change to its methods needs a new name.
_NAME = "ended-runs-v1"


class EndedRuns:
    """The actor. It ends itself once it has not been told of a run for `_SHOWN_SECONDS`."""

    def __init__(self) -> None:
        self._runs: dict[str, tuple[RunGauges, str, float]] = {}
        self._last_call = time.monotonic()
        self._publisher = asyncio.ensure_future(self._publish())

    async def forget(self, run: str) -> None:
        self._last_call = time.monotonic()
        self._runs.pop(run, None)

    async def show(self, run: str, state: str, moment: float) -> None:
        self._last_call = time.monotonic()
        self._runs[run] = RunGauges(run), state, moment

    async def _publish(self) -> None:
        while time.monotonic() - self._last_call < _SHOWN_SECONDS:
            for gauges, state, moment in self._runs.values():
                if time.time() - moment < _SHOWN_SECONDS:
                    gauges.set_state(state, moment)
            await asyncio.sleep(PUBLISH_SECONDS)
        ray.kill(ray.get_runtime_context().current_actor)


class LastStates:
    """A driver's end of the actor. Making one withdraws the state in which this run ended before."""

    def __init__(self, run: str) -> None:
        self._run = run
        _actor().forget.remote(run)

    def show(self, state: str) -> None:
        moment = time.time()
        for _ in range(2):  # the actor may have been about to end itself
            with contextlib.suppress(RayError):
                ray.get(_actor().show.remote(self._run, state, moment), timeout=_ANSWER_SECONDS)
                return


def _actor() -> Any:
    return helper_actor(EndedRuns, name=_NAME, namespace="packtrain", lifetime="detached", get_if_exists=True).remote()
