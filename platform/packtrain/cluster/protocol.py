"""What the driver wants and what the rank groups have. Both are whole states, not changes, so that either side
can say them again after the aggregator between them has died."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from packtrain.engine.messages import Beat, Finish, Launch, Seat

PLACE_VARIABLE = "PACKTRAIN_PLACEMENT"  # tells a rank group its placement's epoch and its own index


@dataclass(frozen=True)
class Placement:
    """One set of Ray Train workers."""

    epoch: int
    nodes: tuple[str, ...]  # one a rank group


@dataclass(frozen=True)
class Start:
    launch: Launch
    seats: tuple[Seat, ...]
    servers: dict[str, str]  # each node's fork server
    holders: dict[str, str]  # by key, a node that holds each snapshot to restore


@dataclass(frozen=True)
class Orders:
    version: int = 0
    placement: Placement | None = None
    most_groups: int = 0  # what the autoscaler is asked for
    generation: int = 0
    start: Any = None  # a reference to the generation's Start; None: no rank is to run
    finish: Finish | None = None
    keepers: dict[str, Any] = field(default_factory=dict)
    peers: dict[str, str] = field(default_factory=dict)  # where each node's snapshots get their second copy
    replay: str = ""  # when this changes, groups send their recent messages again
    closing: bool = False


@dataclass(frozen=True)
class RankStatus:
    pid: int
    beat: Beat | None = None
    silent_s: float = 0.0
    stopped: bool = False  # by a signal or a debugger


@dataclass(frozen=True)
class GroupStatus:
    epoch: int
    index: int
    node: str
    pid: int
    store: tuple[str, int]  # where the next generation meets, if this is the first group
    interface: str | None
    gpus: tuple[str, ...]
    generation: int = 0  # the last one that it was told of
    state: str = "idle"  # starting, running, finished, stopping
    ranks: dict[int, RankStatus] = field(default_factory=dict)
    secured: int = 0  # its newest iteration that is safe in snapshots
    silent_s: float = 0.0  # since the aggregator heard from it


@dataclass(frozen=True)
class News:
    incarnation: str
    groups: list[GroupStatus]
    messages: list[tuple[int, Any]]  # each with its generation: a merged record, a Saved or a Failure
    lost: dict[int, str]  # placements whose workers Ray Train gave up, and why
