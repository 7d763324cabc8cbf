"""What the controller knows. docs/architecture.md draws its lifecycle."""

from __future__ import annotations

import enum
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from packtrain.elastic.checkpoint_clock import CheckpointClock
from packtrain.elastic.copies import MOST_PARTNERS, Partners
from packtrain.elastic.faults import Retries, root_cause
from packtrain.elastic.groups import GroupStatus
from packtrain.elastic.placement import Node
from packtrain.elastic.shapes import Chooser, RunShape
from packtrain.elastic.snapshots import CompleteSnapshot
from packtrain.elastic.suspects import NodeConduct
from packtrain.elastic.watchdog import Watchdog
from packtrain.layout.choice import LayoutChoice
from packtrain.layout.lessons import Lessons
from packtrain.node.messages import Failure, Finish

OUTAGE_SECONDS = 2.0  # of one write, after which the storage is suspected of other troubles too


class Lifecycle(enum.Enum):
    WAITING_FOR_NODES = enum.auto()  # the cluster has no room for any layout
    PLACING_GROUPS = enum.auto()  # until every rank group is up, on a node that is ready
    FINDING_STATE = enum.auto()  # the agents list their snapshots
    WAITING_FOR_STORAGE = enum.auto()  # no snapshot is left, and the checkpoint cannot be read yet
    STARTING_RANKS = enum.auto()  # until every rank has loaded its state
    TRAINING = enum.auto()
    STOPPING_RANKS = enum.auto()  # until every rank group has released its ranks and reported what they did
    JUDGING = enum.auto()  # the agents answer or do not, which tells a lost node from a crash
    SAVING_SNAPSHOT = enum.auto()  # while no ranks run, the newest snapshot becomes a checkpoint
    ENDED = enum.auto()


@dataclass(frozen=True)
class ControllerSettings:
    """The controller's settings, which never change while one driver runs.

    Replicas, stages and steps are counted at the sizes that the recipe states. With `parallel.devices` they are only
    the units in which the run takes devices, and the layout that is chosen for those may have other sizes.
    """

    group_size: int  # ranks in a rank group
    stages: int  # rank groups in a replica
    fewest_replicas: int  # as the recipe has it
    iterations: int  # the last that it is to train
    state_bytes: int  # of one snapshot, over all ranks
    driver_node: str
    global_size: int  # of the batch
    chooser_for: Callable[[tuple[int, int]], Chooser]  # takes the fewest and the most replicas
    device: str = "cpu"
    chooses_its_layout: bool = False  # whether the recipe has `parallel.devices`
    keeps_to_one_kind: bool = False  # of device, as an exact run must
    earlier_kind: str | None = None  # the name of the devices that an exact run's checkpoint came from
    checkpoint_interval: float | Literal["auto"] = "auto"
    most_partners: int = MOST_PARTNERS
    hang_timeout: float | None = None  # None: it follows the run's iterations
    storage_timeout: float = 1800.0
    autoscaled: bool = False  # whether the cluster can add nodes
    first_node: str = ""  # any text of the form of a node's id, drawn for this driver
    step: int = 1  # replicas that share one copy of the experts, and so come and go together
    context: int = 1  # rank groups that share each sample
    host_bytes: Callable[[LayoutChoice], int] = lambda _: 0  # that all ranks together take once they start


class WaitingCost(NamedTuple):
    """What the run has lost by keeping its shape, although a faster one was possible."""

    since: float
    until: float
    seconds: float  # that the faster shape would have saved between those times


@dataclass
class ControllerState:
    """All that the controller knows. `step` changes a shallow copy, so no field's value is ever changed in place."""

    settings: ControllerSettings
    replicas: tuple[int, int]  # the fewest and the most
    now: float = 0.0
    lifecycle: Lifecycle = Lifecycle.PLACING_GROUPS
    since: float = 0.0  # when this lifecycle state began, or was last mentioned in the log

    # What has been observed.
    nodes: Mapping[str, Node] = field(default_factory=dict)  # the living
    statuses: Mapping[int, GroupStatus] = field(default_factory=dict)  # by number, of the groups that have reported
    groups_are_fresh: bool = False
    none_missing_at: float = 0.0  # when the aggregator last knew of every placed group
    lost_groups: Mapping[int, Failure] = field(default_factory=dict)  # by number
    iteration: int = 0  # the last in the run's records
    furthest: int = 0  # the last ever trained
    last_checkpoint: int = 0
    pending_checkpoint: int | None = None
    storage_stalled_for: float = 0.0
    backlog_bytes: int = 0
    stop_reason: str | None = None
    resize_requested: str | None = None  # the size in words, until the run has begun to take it
    waits_for_the_loop: bool = False
    is_out_of_patience: bool = False
    loop_ended_at: int | None = None

    # What has been ordered.
    group_nodes: Mapping[int, str] = field(default_factory=dict)  # by number, the node of each of the run's rank groups
    groups_started: int = 0
    awaited_since: Mapping[int, float] = field(default_factory=dict)  # by number, of the groups that are not up yet
    placement: tuple[int, ...] = ()  # the groups of the present or the next generation, in the order of the ranks
    placed_nodes: tuple[str, ...] = ()  # their nodes
    requested_groups: int = 0  # of the autoscaler
    generation: int = 0
    partners: Partners = field(default_factory=dict)
    finish: Finish | None = None

    # The present generation.
    shape: RunShape | None = None
    has_kept_processes: bool = False  # from an earlier generation
    node_names: Mapping[str, str] = field(default_factory=dict)  # kept for after a node has gone
    takes_snapshots: bool = True
    has_spare_buffers: bool = False
    distrusted: tuple[int, int] = (0, 0)  # up to this generation, the snapshots after this iteration may be wrong
    restored_checkpoint: int | None = None
    has_trained: bool = False
    stragglers: Mapping[str, float] = field(default_factory=dict)
    slow_since: Mapping[str, float] = field(default_factory=dict)
    layout_recorded: bool = False
    older_state_released: bool = False
    timed_iterations: int = 0
    typical_seconds: tuple[float, ...] = ()  # of the last few of those
    learned_after: int = 0  # this many of them
    waiting_cost: WaitingCost | None = None
    lost_a_group: bool = False  # in the present fault
    failures: tuple[Failure, ...] = ()

    snapshot: CompleteSnapshot | None = None
    watchdog: Watchdog = field(default_factory=Watchdog)
    retries: Retries = field(default_factory=Retries)
    conduct: Mapping[str, NodeConduct] = field(default_factory=dict)
    lessons: Lessons = field(default_factory=Lessons)
    clock: CheckpointClock = field(default_factory=CheckpointClock)
    device_kind: str | None = None  # that the first ranks had
    used_groups: frozenset[int] = frozenset()  # those that have had ranks
    wants_new_processes: bool = False
    was_excused_while_training: bool = False  # whether the last fault came so, in kept processes
    has_lost_a_node: bool = False
    paused_at: float | None = None  # when the pause that is being timed began
    pause_seconds: float = 0.0  # that a change of shape takes
    paused_until: float = 0.0  # no rank groups are placed before this
    joins_paused_until: float = 0.0
    short_since: float | None = None  # when the nodes became too few
    saving_attempts: int = 0
    outage_recorded: bool = False
    refusals_recorded: frozenset[str] = frozenset()
    error: Exception | None = None  # that the run is ending with
    fatal_failure: Failure | None = None

    def copy(self) -> ControllerState:
        """Return a shallow copy. Every event makes one, and `copy.copy` takes several times as long."""
        copied = object.__new__(ControllerState)
        copied.__dict__ = self.__dict__.copy()
        return copied

    @property
    def newest_checkpoint(self) -> int:
        """The newest checkpoint's iteration, counting one whose shards are written and whose manifest is on its way."""
        return max(self.last_checkpoint, self.pending_checkpoint or 0)

    @property
    def is_complete(self) -> bool:
        has_the_last_step = self.loop_ended_at is not None and self.newest_checkpoint >= self.loop_ended_at
        return has_the_last_step or self.is_out_of_patience or self.newest_checkpoint >= self.settings.iterations

    @property
    def fewest_groups(self) -> int:
        return self.replicas[0] * self.settings.stages

    @property
    def most_groups(self) -> int:
        return self.replicas[1] * self.settings.stages

    @property
    def storage_is_away(self) -> bool:
        return self.storage_stalled_for > OUTAGE_SECONDS

    @property
    def can_read_checkpoint(self) -> bool:
        return self.pending_checkpoint is None and not self.storage_is_away

    @property
    def aside(self) -> set[str]:
        return {name for name, conduct in self.conduct.items() if conduct.aside_until > self.now}

    @property
    def draining(self) -> set[str]:
        return {name for name, node in self.nodes.items() if node.draining}

    @property
    def chooser(self) -> Chooser:
        return self.settings.chooser_for(self.replicas).in_phase_of(self.iteration + 1)

    @property
    def held(self) -> Counter[str]:
        """The number of the run's rank groups on each node."""
        return Counter(self.group_nodes.values())

    @property
    def groups(self) -> tuple[GroupStatus, ...]:
        """The placement's rank groups, in the order of the ranks. Those that have not reported yet are missing."""
        return tuple(self.statuses[number] for number in self.placement if number in self.statuses)

    @property
    def groups_not_idle(self) -> list[int]:
        """The placement's rank groups that have not said that they are done with the present generation."""
        idle = {each.number for each in self.groups if (each.state, each.generation) == ("idle", self.generation)}
        return [number for number in self.placement if number not in idle or number in self.lost_groups]

    @property
    def group_loss(self) -> Failure | None:
        """Why the placement has lost rank groups, if it has."""
        losses = [failure for number, failure in self.lost_groups.items() if number in self.placement]
        return root_cause(losses) if losses else None
