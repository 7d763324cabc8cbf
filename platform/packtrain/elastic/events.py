"""What the controller is told. Observations only update its state; it decides when time passes or an answer comes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from packtrain.checkpoint.snapshot import Snapshot
from packtrain.elastic.groups import GroupStatus
from packtrain.elastic.placement import Node
from packtrain.node.messages import Failure


@dataclass(frozen=True)
class TimePassed:
    now: float  # seconds, on any clock that never goes back


# Observations. Those named `Seen` carry the full state, not a change, so a lost or repeated one does no harm.


@dataclass(frozen=True)
class NodesSeen:
    nodes: Mapping[str, Node]


@dataclass(frozen=True)
class GroupsSeen:
    groups: Sequence[GroupStatus]
    lost: Mapping[int, Failure]  # by number, the rank groups whose actors have died or never started
    fresh: bool = True  # False while the aggregator does not answer, so that no rank is blamed for its silence


@dataclass(frozen=True)
class ProgressSeen:
    iteration: int
    furthest: int
    last_checkpoint: int
    pending_checkpoint: int | None = None  # what the last will be, while the storage has changes to take
    is_out_of_patience: bool = False  # the last checkpoint ends the run early


@dataclass(frozen=True)
class StorageSeen:
    stalled_for: float  # seconds that the driver's oldest unfinished write has taken
    backlog_bytes: int  # of records that wait for it


@dataclass(frozen=True)
class StragglersSeen:
    slowdowns: Mapping[str, float]  # by node, how many times longer it makes an iteration


@dataclass(frozen=True)
class CallsSeen:
    """The state of the driver's calls. Only a run whose steps are not known ahead has any."""

    is_idle: bool  # whether the ranks have no call to finish
    ended_at: int | None = None  # the last step, once the step source has said that no more will come


@dataclass(frozen=True)
class IterationTimed:
    seconds: float
    is_typical: bool = True  # whether its batch has the size that the layout was chosen for


@dataclass(frozen=True)
class RankFailed:
    generation: int
    failure: Failure


@dataclass(frozen=True)
class StopRequested:
    reason: str


@dataclass(frozen=True)
class ResizeRequested:
    size: int  # in replicas, or in devices for a recipe with `parallel.devices`


# Answers to actions.


@dataclass(frozen=True)
class SnapshotsListed:
    held: Mapping[str, Sequence[Snapshot]]  # by each node that answered


@dataclass(frozen=True)
class SnapshotSaved:
    """An attempt to save a snapshot as a checkpoint has ended. `ProgressSeen` tells whether it succeeded."""


Seen = NodesSeen | GroupsSeen | ProgressSeen | StorageSeen | StragglersSeen | CallsSeen
Observation = Seen | IterationTimed | RankFailed | StopRequested | ResizeRequested
Event = TimePassed | Observation | SnapshotsListed | SnapshotSaved
