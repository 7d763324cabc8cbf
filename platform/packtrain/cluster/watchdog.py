"""Telling a hang from slow work, and deciding whether a fault is worth another try. No Ray, no clock."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence

from packtrain.cluster.protocol import GroupStatus
from packtrain.engine.messages import Failure

SHORTEST_TIMEOUT = 10.0  # seconds
ITERATIONS_OF_PATIENCE = 5
LONG_TIMEOUT = 1800.0  # without any progress while loading, compiling, saving or validating
_SILENT_WHILE_BUSY = 120.0  # a library may hold Python's lock that long
MAX_ATTEMPTS = 5  # faults in a row with no new iteration between them
_MAX_CONNECTION_ATTEMPTS = 1  # a wrong interface stays wrong, and each try takes its whole deadline

# The likeliest root cause first: one death makes every other rank's collective fail too.
_BY_BLAME = (
    "memory", "storage", "node", "group", "damaged", "error", "device", "hang", "crash", "network", "passing", "peer",
)  # fmt: skip
_ADVICE = {
    "memory": "Try a smaller batch.micro_size, memory.recompute=full, a higher parallel.zero or parallel.tensor",
    "error": "This error would only repeat, so the run was not restarted",
    "storage": "The last good checkpoint is untouched; run the same command to continue from it",
    "crash": "A rank killed by SIGKILL is usually out of host memory; try a smaller batch.micro_size",
    "device": "Check that node with `packtrain doctor` and `nvidia-smi -q`, or drain it",
    "network": "`packtrain doctor` tries the links between the nodes",
    "hang": "If the work is only slow, raise train.hang_timeout",
}


class Watchdog:
    def __init__(self, stated: float | str) -> None:
        self._stated = stated
        self._seconds: deque[float] = deque(maxlen=20)
        self._progress: object = None
        self._advanced = 0.0

    def saw_iteration(self, seconds: float, now: float) -> None:
        self._seconds.append(seconds)
        self._advanced = now

    @property
    def timeout(self) -> float:
        if not isinstance(self._stated, str):
            return self._stated
        return max(SHORTEST_TIMEOUT, ITERATIONS_OF_PATIENCE * max(self._seconds, default=6.0))

    def check(self, groups: Sequence[GroupStatus], now: float) -> Failure | None:
        timeout = self.timeout
        for group in groups:
            if group.silent_s > max(timeout, SHORTEST_TIMEOUT):
                return Failure("group", None, f"rank group {group.index} has not answered for {group.silent_s:.0f} s")
        ranks = {rank: status for group in groups for rank, status in group.ranks.items()}
        beats = {rank: status.beat for rank, status in ranks.items() if status.beat}
        busy = len(beats) < len(ranks) or any(beat.phase != "training" for beat in beats.values())
        for rank, status in ranks.items():
            if status.silent_s > (max(timeout, _SILENT_WHILE_BUSY) if busy and not status.stopped else max(timeout, 3)):
                how = "stopped" if status.stopped else "silent"
                return Failure("hang", rank, f"its process {status.pid} has been {how} for {status.silent_s:.0f} s")
        progress = [(group.generation, group.state) for group in groups], [(b.phase, b.steps) for b in beats.values()]
        if progress != self._progress:
            self._progress, self._advanced = progress, now
        idle = now - self._advanced
        if not beats or idle <= (max(timeout, LONG_TIMEOUT) if busy else max(timeout, 3)):
            return None
        # The others wait for it. It is stuck in host code with its GPU idle, else in a kernel, else furthest behind.
        rank = min(beats, key=lambda rank: (beats[rank].waiting, beats[rank].device_busy, beats[rank].steps))
        where = "its GPU is not finishing its work" if beats[rank].device_busy else f"it is in {beats[rank].where}"
        return Failure("hang", rank, f"nothing has advanced for {idle:.0f} s, and {where}")


def root_cause(failures: Sequence[Failure]) -> Failure:
    """`failures` are in the order of their arrival. Of a rank's own, the first caused the rest."""
    first = {failure.rank: failure for failure in reversed(failures)}
    candidates = [failure for failure in failures if failure.rank is None or failure is first[failure.rank]]
    return min(candidates, key=lambda failure: _BY_BLAME.index(failure.kind))


def describe(failure: Failure) -> str:
    return failure.cause if failure.rank is None else f"rank {failure.rank}: {failure.cause}"


class Retries:
    """Only faults without a new iteration between them add up, so a run that advances never runs out."""

    def __init__(self) -> None:
        self._furthest = self._attempts = 0

    def verdict(self, failure: Failure, furthest: int) -> str | None:
        """Why the run must end, or None to try again."""
        if furthest > self._furthest:
            self._furthest, self._attempts = furthest, 0
        self._attempts += failure.kind not in ("node", "damaged")  # these cannot repeat on the same node or state
        lasting = failure.kind in ("error", "memory", "storage")
        if not lasting and self._attempts <= (_MAX_CONNECTION_ATTEMPTS if failure.kind == "network" else MAX_ATTEMPTS):
            return None
        count = "" if lasting else f". That makes {self._attempts} faults in a row without a new iteration"
        advice = _ADVICE.get(failure.kind, "Run the same command to continue from the last checkpoint")
        return f"{describe(failure)}{count}. {advice}."
