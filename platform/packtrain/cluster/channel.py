"""The driver's end of the aggregator."""

from __future__ import annotations

import functools
import pickle
import time
from dataclasses import replace
from typing import Any

import ray
from ray.exceptions import ActorDiedError, RayError

from packtrain.cluster.aggregator import Aggregator
from packtrain.cluster.helper_actors import helper_actor
from packtrain.cluster.orders import News, Orders
from packtrain.elastic.events import GroupsSeen
from packtrain.errors import ClusterLost
from packtrain.node.messages import Failure

_WAIT_SECONDS = 0.5
_STEADY_SECONDS = 2.0  # each call of an actor takes milliseconds from the cores of the ranks
_LONGEST_SILENCE = 120.0
_status = functools.lru_cache(4096)(pickle.loads)


class Channel:
    def __init__(self, run: str) -> None:
        # Each rank group keeps one call waiting for orders.
        actor = helper_actor(Aggregator, max_restarts=-1, max_concurrency=100_000)
        self.aggregator = actor.remote(run)
        self.orders = Orders()
        self._lines = list[str]()
        self._news = News("", [], [])
        self._call = None
        self._heard = time.monotonic()

    def order(self, **changes: Any) -> None:
        if any(getattr(self.orders, key) != value for key, value in changes.items()):
            self.orders = replace(self.orders, version=self.orders.version + 1, **changes)
            self.aggregator.post.remote(self.orders)

    def wake(self) -> None:
        """End the wait in `receive`. Any thread may call this."""
        self.aggregator.wake.remote()

    def print(self, line: str) -> None:
        """Print a line in the aggregator's log. The dashboard shows a driver's log only if it runs as a job."""
        self._lines.append(line)

    def receive(self, stored: int = 0, hurried: bool = False) -> list[tuple[int, Any]]:
        """Wait a moment for news, and return its messages. `stored` is the last iteration whose record is safe."""
        if not self._call:
            seconds = _STEADY_SECONDS if self.orders.is_steady else _WAIT_SECONDS / 10 if hurried else _WAIT_SECONDS
            safe = self.orders.generation, stored
            self._call = self.aggregator.collect.remote(self._news.incarnation, seconds, self._lines, safe)
            self._lines = []
        if not ray.wait([self._call], timeout=_WAIT_SECONDS * (1 if self.orders.is_steady else 2))[0]:
            return self._nothing()
        call = self._call
        self._call = None
        try:
            self._news = ray.get(call)
            self._heard = time.monotonic()
        except RayError as error:
            time.sleep(0.1)
            return self._nothing(error)
        self.order(replay=self._news.incarnation)  # a new aggregator gets the orders, and the groups repeat themselves
        return self._news.messages

    def _nothing(self, error: Exception | None = None) -> list[tuple[int, Any]]:
        if time.monotonic() - self._heard > (10 if isinstance(error, ActorDiedError) else _LONGEST_SILENCE):
            raise ClusterLost("the Ray cluster no longer answers; once it is back, run the same command to continue")
        return []

    def groups_seen(self, lost: dict[int, Failure]) -> GroupsSeen:
        groups = [replace(_status(packed), silent_s=seconds) for packed, seconds in self._news.groups]
        usual_gap = _WAIT_SECONDS + _STEADY_SECONDS * self.orders.is_steady
        return GroupsSeen(groups, lost, fresh=time.monotonic() - self._heard < usual_gap)

    def close(self) -> None:
        ray.kill(self.aggregator)
