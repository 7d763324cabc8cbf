"""What the controller knows. docs/architecture.md draws its phases."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field

from packtrain.elastic.faults import Retries
from packtrain.elastic.groups import GroupStatus, Placement
from packtrain.elastic.placement import Node
from packtrain.elastic.snapshots import CompleteSnapshot
from packtrain.elastic.watchdog import Watchdog
from packtrain.node.messages import Failure, Finish


class Phase(enum.Enum):
    WAITING_FOR_NODES = enum.auto()  # the cluster has no room for the fewest replicas
    PLACING_WORKERS = enum.auto()  # until every rank group is up, on a node that is ready
    FINDING_STATE = enum.auto()  # the agents list their snapshots
    STARTING_RANKS = enum.auto()  # until every rank has loaded its state
    TRAINING = enum.auto()
    STOPPING_RANKS = enum.auto()  # until every rank group has ended its ranks and reported what they did
    JUDGING = enum.auto()  # the agents answer or do not, which tells a lost node from a crash
    SAVING_SNAPSHOT = enum.auto()  # while no ranks run, the newest snapshot becomes a checkpoint
    ENDED = enum.auto()


@dataclass(frozen=True)
class Settings:
    """What never changes during a run."""

    tensor: int  # ranks in a rank group
    stages: int  # rank groups in a replica
    fewest_replicas: int  # as the recipe has it
    iterations: int
    state_bytes: int  # of one snapshot, over all ranks
    driver_node: str
    hang_timeout: float | None = None  # None: it follows the run's iterations


@dataclass
class State:
    """`step` changes a shallow copy, so no field's value is ever changed in place."""

    settings: Settings
    replicas: tuple[int, int]  # the fewest and the most
    now: float = 0.0
    phase: Phase = Phase.PLACING_WORKERS
    since: float = 0.0  # when the phase began, or was last mentioned in the log

    # What has been observed.
    nodes: Mapping[str, Node] = field(default_factory=dict)  # the living
    groups: tuple[GroupStatus, ...] = ()  # of the present placement, in order; those not heard from yet are missing
    groups_are_fresh: bool = False
    workers_lost: str | None = None  # why Ray Train gave up the present placement, if it did
    iteration: int = 0  # the last in the run's records
    furthest: int = 0  # the last ever trained
    last_checkpoint: int = 0
    stop_reason: str | None = None
    resize_requested: bool = False

    # What has been ordered.
    placement: Placement | None = None
    placement_is_broken: bool = False  # it lost a rank group, whether or not Ray Train knows yet
    held: Mapping[str, int] = field(default_factory=dict)  # by node, the rank groups whose resources the run has
    requested_groups: int = 0  # of the autoscaler
    generation: int = 0
    partners: Mapping[str, str] = field(default_factory=dict)  # where each node's snapshots get their second copy
    finish: Finish | None = None

    # The present generation.
    node_names: Mapping[str, str] = field(default_factory=dict)  # kept for after a node has gone
    takes_snapshots: bool = True
    restored_checkpoint: int | None = None
    layout_recorded: bool = False
    older_state_released: bool = False
    larger_layout_since: float | None = None
    failures: tuple[Failure, ...] = ()
    grace_until: float = 0.0  # for the last rank groups to report that they have stopped

    snapshot: CompleteSnapshot | None = None
    watchdog: Watchdog = field(default_factory=Watchdog)
    retries: Retries = field(default_factory=Retries)
    refusals_recorded: frozenset[str] = frozenset()
    error: Exception | None = None  # that the run is ending with

    @property
    def is_complete(self) -> bool:
        return self.last_checkpoint >= self.settings.iterations

    @property
    def placed_nodes(self) -> tuple[str, ...]:
        return self.placement.nodes if self.placement else ()
