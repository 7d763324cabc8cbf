"""The run's rank groups as Ray actors, each with a reservation of its own, as the driver starts and ends them."""

from __future__ import annotations

import re
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import OutOfMemoryError, RayTaskError
from ray.util.placement_group import PlacementGroup, placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from packtrain.cluster.group import RankGroup
from packtrain.elastic.groups import NO_ROOM
from packtrain.node.messages import Failure, FailureKind

_MEMORY_KILL = re.compile(r"running low on memory|OutOfMemoryError")
_RESERVING_SECONDS = 10.0  # the node is known to have had room
_SETTLING_SECONDS = 2.0  # until Ray's count of a node's free resources shows a reservation, or its end
_CLOSING_SECONDS = 10.0


@dataclass
class _StartedGroup:
    node: str
    reservation: PlacementGroup
    actor: Any
    running: Future[None]
    started_at: float
    is_reserved: bool = False


class RankGroups:
    def __init__(self, run: str, resources: dict[str, int], aggregator: Any, wake: Callable[[], None]) -> None:
        """`resources` are those of one group, and `wake` is called on some thread when a group is lost."""
        self._run = run
        self._resources = resources
        self._aggregator = aggregator
        self._wake = wake
        self._actor_class = ray.remote(RankGroup)
        self._groups: dict[int, _StartedGroup] = {}
        self._changed_at: dict[str, float] = {}  # by node

    @property
    def numbers(self) -> frozenset[int]:
        return frozenset(self._groups)

    def start(self, number: int, node: str, role: str) -> None:
        """Reserve the devices, and start the actor. `role` goes into its name in the dashboard."""
        reservation = placement_group([dict(self._resources)], bundle_label_selector=[{"ray.io/node-id": node}])
        actor = self._actor_class.options(
            num_cpus=self._resources.get("CPU", 0),
            num_gpus=self._resources.get("GPU", 0),
            scheduling_strategy=PlacementGroupSchedulingStrategy(reservation),
            enable_task_events=False,
        ).remote(f"run={self._run}, group={number}, {role}", number, self._aggregator)
        running = actor.run.remote().future()
        running.add_done_callback(lambda _: self._wake() if number in self._groups else None)
        self._changed_at[node] = time.monotonic()
        self._groups[number] = _StartedGroup(node, reservation, actor, running, time.monotonic())

    def end(self, number: int) -> None:
        group = self._groups.pop(number)
        self._changed_at[group.node] = time.monotonic()
        ray.kill(group.actor)
        remove_placement_group(group.reservation)

    def reserved(self) -> dict[str, int | None]:
        """Count the groups that have their devices, by node. It is None while Ray's own count there may be behind."""
        now = time.monotonic()
        for group in self._groups.values():
            if not group.is_reserved and placement_group_table(group.reservation).get("state") == "CREATED":
                group.is_reserved = True
                self._changed_at[group.node] = now
        self._changed_at = {node: at for node, at in self._changed_at.items() if now - at < _SETTLING_SECONDS}
        counts = Counter(group.node for group in self._groups.values() if group.is_reserved)
        return {**counts, **dict.fromkeys(self._changed_at)}

    def lost(self) -> dict[int, Failure]:
        """Return, by number, why each group that has not been ended is gone or never came."""
        lost = {}
        for number, group in self._groups.items():
            if group.running.done():
                lost[number] = _loss(number, group.node, group.running.exception())
            elif not group.is_reserved and time.monotonic() - group.started_at > _RESERVING_SECONDS:
                self.reserved()
                if not group.is_reserved:
                    lost[number] = Failure(FailureKind.GROUP, None, NO_ROOM, node=group.node)
        return lost

    def close(self, answering: frozenset[int]) -> None:
        """End all groups. The `answering` ones have been told to close, and get a moment to free their devices."""
        groups, self._groups = self._groups, {}
        wait([groups[number].running for number in groups.keys() & answering], _CLOSING_SECONDS)
        for group in groups.values():
            ray.kill(group.actor)
            remove_placement_group(group.reservation)


def _loss(number: int, node: str, error: BaseException | None) -> Failure:
    if isinstance(error, OutOfMemoryError) or _MEMORY_KILL.search(str(error)):  # Ray wraps that verdict in many errors
        cause = "Ray killed the run's actors, since their node ran short of memory"
        return Failure(FailureKind.HOST_MEMORY, None, cause, node=node)
    what = f"failed: {error.cause!r}" if isinstance(error, RayTaskError) else "lost its actor"
    return Failure(FailureKind.GROUP, None, f"rank group {number} {what}", node=node)
