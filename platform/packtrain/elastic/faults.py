"""Which failure caused the others, and whether the run should try again."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from packtrain.node.messages import Failure, FailureKind

MAX_ATTEMPTS = 5  # faults in a row with no new iteration between them
HOST_MEMORY_PAUSE = 2.0  # seconds before the next start, doubled for each attempt, since Ray would kill that one too
_MAX_CONNECTION_ATTEMPTS = 1  # a wrong interface stays wrong, and each try takes its whole deadline
MAX_FRESH_STARTS = 3  # times that setting nodes aside clears the count, with no new iteration between them
WOULD_REPEAT = (FailureKind.ERROR, FailureKind.MEMORY, FailureKind.STORAGE, FailureKind.DIVERGED, FailureKind.CACHE)
MAY_BE_THE_NODES = (FailureKind.CRASH, FailureKind.HANG, FailureKind.DEVICE, FailureKind.GROUP, FailureKind.TRANSIENT)
# Before a rank has trained, these may be its node's too: a broken installation, or a stray process on its GPU.
MAY_BE_THE_NODES_AT_FIRST = (FailureKind.ERROR, FailureKind.MEMORY)
MAY_BE_A_KEPT_PROCESS = (FailureKind.ERROR, FailureKind.MEMORY, FailureKind.DEVICE, FailureKind.NETWORK)
_CANNOT_REPEAT = (FailureKind.NODE, FailureKind.DAMAGED)  # on the same node, or from the same state
_ADVICE = {
    FailureKind.MEMORY: ("`packtrain plan` lists the layouts, batch.micro_size and memory.recompute settings that fit"),
    FailureKind.HOST_MEMORY: (
        "End what else fills that node's memory, or use fewer ranks on it; `packtrain plan` gives the host memory that "
        "a layout needs"
    ),
    FailureKind.ERROR: "This error would only repeat, so the run was not restarted",
    FailureKind.STORAGE: "The last good checkpoint is untouched; run the same command to continue from it",
    FailureKind.DIVERGED: "Lower optim.lr or look for bad data, and continue with --accept-changes",
    FailureKind.CACHE: "Run the same command to build the token cache again and continue",
    FailureKind.CRASH: "A rank killed by SIGKILL is usually out of host memory; try a smaller batch.micro_size",
    FailureKind.DEVICE: "Check that node with `packtrain doctor` and `nvidia-smi -q`, or drain it",
    FailureKind.MISCOMPUTED: "Test those devices, or continue with replicas on three nodes, which can tell",
    FailureKind.NETWORK: "`packtrain doctor` tries the links between the nodes",
    FailureKind.HANG: "If the work is only slow, raise train.hang_timeout",
}


def root_cause(failures: Sequence[Failure]) -> Failure:
    """Return the failure that most likely caused the others.

    `failures` are in the order of their arrival. Among those of one rank, the first caused the rest.
    """
    first = {failure.rank: failure for failure in reversed(failures)}
    candidates = [failure for failure in failures if failure.rank is None or failure is first[failure.rank]]
    return min(candidates, key=lambda failure: list(FailureKind).index(failure.kind))


@dataclass(frozen=True)
class Retries:
    """Counts the faults since the run last advanced.

    Only faults without a new iteration between them add up, so a run that advances never runs out of retries.
    """

    furthest: int = 0
    attempts: int = 0
    fresh_starts: int = 0

    def after(self, failure: Failure, furthest: int) -> Retries:
        earlier = Retries(furthest) if furthest > self.furthest else self
        return replace(earlier, attempts=earlier.attempts + (failure.kind not in _CANNOT_REPEAT))

    def fresh_start(self) -> Retries:
        return Retries(self.furthest, 0, self.fresh_starts + 1)

    def reason_to_end(self, failure: Failure) -> str | None:
        """Return why the run must end after the failure that was counted last, or None if it should try again."""
        advice = _ADVICE.get(failure.kind, "Run the same command to continue from the last checkpoint")
        if failure.kind in WOULD_REPEAT or (failure.kind == FailureKind.MISCOMPUTED and failure.rank is None):
            return f"{failure}\n{advice}." if failure.is_the_users else f"{failure}. {advice}."
        if self.attempts > (_MAX_CONNECTION_ATTEMPTS if failure.kind == FailureKind.NETWORK else MAX_ATTEMPTS):
            return f"{failure}. That makes {self.attempts} faults in a row without a new iteration. {advice}."
        return None
