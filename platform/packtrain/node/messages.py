"""The messages between a running rank and its supervisor. This module imports no torch."""

from __future__ import annotations

import enum
from dataclasses import dataclass

from packtrain.checkpoint.snapshot import Snapshot
from packtrain.checkpoint.state import Progress, Shard

# To a rank.


@dataclass(frozen=True)
class Finish:
    """The order to end after the iteration in hand, with the state in a checkpoint or at least in a snapshot."""

    checkpoint: bool


@dataclass(frozen=True)
class CheckpointAfter:
    """The order to write a checkpoint soon, unless there is one of a later iteration than this."""

    iteration: int


@dataclass(frozen=True)
class Replicated:
    """The last snapshot no longer depends on this rank. Its second copy took `cost` CPU seconds in `seconds`."""

    cost: float
    seconds: float


# From a rank. It also sends each iteration's RankRecord.


@dataclass(frozen=True)
class Heartbeat:
    # starting, scoring, first iteration, training, compiling, validating, saving, profiling, waiting or done
    activity: str
    steps: int  # grows with every micro-batch, and all through a long one
    waiting: bool  # for other ranks
    where: str
    device_busy: bool = False  # its GPU has work left that is not a wait for other ranks


@dataclass(frozen=True)
class Notice:
    """A warning for the run's log. Ranks that send the same one are heard once."""

    event: str
    text: str


@dataclass(frozen=True)
class Scored:
    """Reports how many of the samples that the run needs have their scores."""

    done: int
    total: int
    by: str  # the scorer's `model`


@dataclass(frozen=True)
class Ready:
    """The state is loaded, and the first iteration begins."""


@dataclass(frozen=True)
class Taken:
    snapshot: Snapshot
    path: str


@dataclass(frozen=True)
class Saved:
    rank: int
    progress: Progress
    shard: Shard


@dataclass(frozen=True)
class ReadSnapshot:
    """Asks for bytes of a snapshot. The answer is those bytes, or none if the snapshot is lost."""

    key: str
    offset: int
    length: int


@dataclass(frozen=True)
class Done:
    iteration: int


class FailureKind(enum.StrEnum):
    """The kinds of failure, the likeliest root cause first: one death makes every other rank's collective fail too.

    The values are public, as a fault event's `kind`.
    """

    MEMORY = "memory"
    HOST_MEMORY = "host memory"  # Ray killed the run's actors, since their node ran short of memory
    STORAGE = "storage"  # a checkpoint could not be written
    MISCOMPUTED = "miscomputed"  # in an exact run, the replicas got different results from one micro-batch
    DIVERGED = "diverged"
    CACHE = "cache"  # a file of the token cache is damaged or missing
    NODE = "node"
    GROUP = "group"  # a rank group's actor was lost
    DAMAGED = "damaged"  # the state to restore was
    ERROR = "error"  # in the code or the data
    DEVICE = "device"  # a GPU or its driver failed
    HANG = "hang"
    CRASH = "crash"
    NETWORK = "network"  # the ranks could not connect
    TRANSIENT = "passing"
    COLLECTIVE = "peer"  # one broke, so the cause is on another rank


@dataclass(frozen=True)
class Failure:
    kind: FailureKind
    rank: int | None
    cause: str
    traceback: str = ""
    last_update: int = 0  # the last iteration that was not skipped before a divergence, or that can be trusted
    node: str | None = None  # where it happened, if that is known and there is no rank to tell it by
    is_the_users: bool = False  # raised in the user's own code, so that no other node is worth trying

    @property
    def detail(self) -> str:
        """The traceback to print beside the cause. It is empty for an error in the user's code, whose cause has it."""
        return "" if self.is_the_users else self.traceback

    def __str__(self) -> str:
        return self.cause if self.rank is None else f"rank {self.rank}: {self.cause}"
