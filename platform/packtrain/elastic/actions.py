"""What the controller wants done. `driver/loop.py` carries each one out, in order."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from packtrain.elastic.copies import Partners
from packtrain.elastic.groups import GroupStatus
from packtrain.elastic.shapes import RunShape
from packtrain.elastic.snapshots import CompleteSnapshot
from packtrain.layout.lessons import Lessons
from packtrain.node.messages import Failure, Finish


class Action:
    pass


# Nodes and rank groups.


@dataclass(frozen=True)
class StartAgent(Action):
    """Start an agent on a node, unless it has one. With `prepare`, the agent is to get the node ready for ranks."""

    node: str
    prepare: bool


@dataclass(frozen=True)
class EndAgent(Action):
    node: str


@dataclass(frozen=True)
class RequestGroups(Action):
    """Ask Ray's autoscaler for room for this many rank groups."""

    count: int


@dataclass(frozen=True)
class StartGroup(Action):
    """Take a node's devices for a new rank group. `place` is its index in the layout that it is first meant for."""

    number: int
    node: str
    place: int


@dataclass(frozen=True)
class EndGroup(Action):
    number: int


# Ranks.


@dataclass(frozen=True)
class StartRanks(Action):
    generation: int
    shape: RunShape
    groups: tuple[GroupStatus, ...]  # in the order of the ranks
    snapshot: CompleteSnapshot | None  # None: from the newest checkpoint, or else from the initial weights
    holders: Mapping[str, str]  # by key, the node to read each part of the snapshot from
    partners: Partners
    take_snapshots: bool
    spare_buffer: bool  # whether each rank may hold a third snapshot
    keep_processes: bool  # False after a failure that the ranks' earlier generations may have caused


@dataclass(frozen=True)
class SetPartners(Action):
    partners: Partners


@dataclass(frozen=True)
class FinishIteration(Action):
    finish: Finish
    reason: str | None  # None if the step source has ended


@dataclass(frozen=True)
class StopRanks(Action):
    pass


# Saved state.


@dataclass(frozen=True)
class ListSnapshots(Action):
    """Ask the node agents which snapshots they hold. `SnapshotsListed` is the answer."""


@dataclass(frozen=True)
class SaveSnapshot(Action):
    """Have the nodes that hold a snapshot write it as a checkpoint. `SnapshotSaved` is the answer."""

    snapshot: CompleteSnapshot
    holders: Mapping[str, str]


@dataclass(frozen=True)
class FreeSnapshots(Action):
    """Free the snapshots of the generations before `newest`, except `spared`."""

    newest: int
    spared: int | None = None


@dataclass(frozen=True)
class RequestCheckpoint(Action):
    """Have the ranks write a checkpoint of some iteration after this one, as soon as they can."""

    after: int


@dataclass(frozen=True)
class StoreLessons(Action):
    lessons: Lessons


@dataclass(frozen=True)
class SetCheckpointAside(Action):
    iteration: int
    cause: str


# The run's records.


@dataclass(frozen=True)
class RecordWaiting(Action):
    replicas: int  # that there is room for
    fewest: int
    reason: str | None = None  # why no layout fits, if the devices are enough in number


@dataclass(frozen=True)
class RecordSlowStart(Action):
    text: str


@dataclass(frozen=True)
class RecordLayout(Action):
    groups: tuple[GroupStatus, ...]


@dataclass(frozen=True)
class RecordTraining(Action):
    pass


@dataclass(frozen=True)
class RecordFault(Action):
    failure: Failure
    node: str | None
    fatal: bool


@dataclass(frozen=True)
class RecordRefusal(Action):
    node: str
    cause: str


@dataclass(frozen=True)
class RecordSetAside(Action):
    node: str
    name: str
    cause: str
    seconds: float


@dataclass(frozen=True)
class RecordNoPartner(Action):
    name: str  # of the node whose snapshots no other has the memory for


@dataclass(frozen=True)
class RecordStorage(Action):
    away: bool


@dataclass(frozen=True)
class GiveUpOnStorage(Action):
    """End the run with an error, since its storage has been away too long or has fallen too far behind."""


@dataclass(frozen=True)
class End(Action):
    """End the run. Without an error, it is complete or was asked to stop."""

    error: Exception | None
    failure: Failure | None = None  # behind the error
