"""The progress bar on a job's page in Ray's dashboard.

That bar counts the job's finished tasks, and Ray offers no other way to set it. So the run's own tasks report no
events, and an actor holds 100 tasks that do, each of which ends when the run has done another hundredth.
"""

from __future__ import annotations

import contextlib
import threading

import ray
from ray.exceptions import RayError

from packtrain.cluster.helper_actors import helper_actor

_STEPS = 100
_CLOSING_SECONDS = 5.0


class RunProgress:
    """The actor. Its `reach` calls run one after another, so the dashboard shows one as running."""

    def __init__(self) -> None:
        self._percent = 0
        self._changed = threading.Condition()

    def reach(self, percent: int) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._percent >= percent)

    @ray.method(concurrency_group="updates")
    def advance(self, percent: int) -> None:
        with self._changed:
            self._percent = max(self._percent, percent)
            self._changed.notify_all()


class JobBar:
    """Shows the share of a run's `iterations` that is done. Use it in a `with`."""

    def __init__(self, iterations: int) -> None:
        self._iterations = iterations
        self._percent = 0
        self._actor = helper_actor(RunProgress, concurrency_groups={"updates": 1}).remote()
        self._tasks = []
        for percent in range(1, _STEPS + 1):
            name = f"{percent}% of the run (iteration {-(-percent * iterations // _STEPS):,})"
            self._tasks.append(self._actor.reach.options(name=name, enable_task_events=True).remote(percent))

    def __enter__(self) -> JobBar:
        return self

    def __exit__(self, *_: object) -> None:
        if self._percent:  # Ray marks a task that is still open when its job ends as failed
            with contextlib.suppress(RayError):
                ray.wait([self._tasks[self._percent - 1]], timeout=_CLOSING_SECONDS)
        self._tasks.clear()
        ray.kill(self._actor)

    def advance(self, iteration: int) -> None:
        percent = min(iteration * _STEPS // self._iterations, _STEPS)
        if percent > self._percent:
            self._percent = percent
            self._actor.advance.remote(percent)
