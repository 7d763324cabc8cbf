"""Telling a hang from slow work."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from packtrain.elastic.groups import GroupStatus, unanswering_group
from packtrain.node.messages import Failure, FailureKind

SHORTEST_TIMEOUT = 10.0  # seconds
ITERATIONS_OF_PATIENCE = 5
LONG_TIMEOUT = 1800.0  # without any progress while loading, compiling, saving or validating
_SILENT_WHILE_BUSY = 120.0  # a library may hold Python's lock that long
_FEW_HEARTBEATS = 3.0  # seconds; no stated time-out can be told in less
_REMEMBERED_ITERATIONS = 20


@dataclass(frozen=True)
class Watchdog:
    recent_seconds: tuple[float, ...] = ()  # of the last iterations
    progress: object = None  # whatever changes when a rank advances
    advanced_at: float = 0.0

    def after_iteration(self, seconds: float) -> Watchdog:
        return Watchdog((*self.recent_seconds, seconds)[-_REMEMBERED_ITERATIONS:])

    def after_seeing(self, groups: Sequence[GroupStatus], now: float) -> Watchdog:
        heartbeats = (rank.heartbeat for group in groups for rank in group.ranks.values() if rank.heartbeat)
        progress = [(group.generation, group.state) for group in groups], [(h.activity, h.steps) for h in heartbeats]
        return self if progress == self.progress else replace(self, progress=progress, advanced_at=now)

    def timeout(self, stated: float | None) -> float:
        return stated or max(SHORTEST_TIMEOUT, ITERATIONS_OF_PATIENCE * max(self.recent_seconds, default=6.0))

    def hang(self, groups: Sequence[GroupStatus], now: float, stated: float | None) -> Failure | None:
        timeout = max(self.timeout(stated), _FEW_HEARTBEATS)
        for group in groups:
            if group.silent_s > max(timeout, SHORTEST_TIMEOUT):
                return unanswering_group(group.number, group.node, group.silent_s)
        ranks = {rank: status for group in groups for rank, status in group.ranks.items()}
        beats = {rank: status.heartbeat for rank, status in ranks.items() if status.heartbeat}
        busy = len(beats) < len(ranks) or any(beat.activity != "training" for beat in beats.values())
        for rank, status in ranks.items():
            if status.silent_s > (max(timeout, _SILENT_WHILE_BUSY) if busy and not status.stopped else timeout):
                condition = "stopped" if status.stopped else "silent"
                cause = f"its process {status.pid} has been {condition} for {status.silent_s:.0f} s"
                return Failure(FailureKind.HANG, rank, cause)
        idle = now - self.advanced_at
        if not beats or idle <= (max(timeout, LONG_TIMEOUT) if busy else timeout):
            return None
        # The others wait for it. It is stuck in host code with its GPU idle, else in a kernel, else furthest behind.
        rank = min(beats, key=lambda rank: (beats[rank].waiting, beats[rank].device_busy, beats[rank].steps))
        where = "its GPU is not finishing its work" if beats[rank].device_busy else f"it is in {beats[rank].where}"
        return Failure(FailureKind.HANG, rank, f"nothing has advanced for {idle:.0f} s, and {where}")
