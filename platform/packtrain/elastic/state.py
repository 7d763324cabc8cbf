"""What the controller knows. docs/architecture.md draws its lifecycle."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field

from packtrain.elastic.faults import Retries
from packtrain.elastic.groups import GroupStatus, WorkerSet
from packtrain.elastic.placement import Node
from packtrain.elastic.snapshots import CompleteSnapshot
from packtrain.elastic.suspects import NodeConduct
from packtrain.elastic.watchdog import Watchdog
from packtrain.node.messages import Failure, Finish

OUTAGE_SECONDS = 2.0  # of one write, after which the storage is suspected of other troubles too


class Lifecycle(enum.Enum):
    WAITING_FOR_NODES = enum.auto()  # the cluster has no room for the fewest replicas
    PLACING_WORKERS = enum.auto()  # until every rank group is up, on a node that is ready
    FINDING_STATE = enum.auto()  # the agents list their snapshots
    WAITING_FOR_STORAGE = enum.auto()  # no snapshot is left, and the checkpoint cannot be read yet
    STARTING_RANKS = enum.auto()  # until every rank has loaded its state
    TRAINING = enum.auto()
    STOPPING_RANKS = enum.auto()  # until every rank group has ended its ranks and reported what they did
    JUDGING = enum.auto()  # the agents answer or do not, which tells a lost node from a crash
    SAVING_SNAPSHOT = enum.auto()  # while no ranks run, the newest snapshot becomes a checkpoint
    ENDED = enum.auto()


@dataclass(frozen=True)
class ControllerSettings:
    """The controller's settings, which never change while one driver runs."""

    tensor: int  # ranks in a rank group
    stages: int  # rank groups in a replica
    fewest_replicas: int  # as the recipe has it
    iterations: int  # the last that it is to train
    state_bytes: int  # of one snapshot, over all ranks
    driver_node: str
    global_size: int  # of the batch
    hang_timeout: float | None = None  # None: it follows the run's iterations
    storage_timeout: float = 1800.0
    autoscaled: bool = False  # whether the cluster can add nodes
    first_node: str = ""  # any text of the form of a node's id, drawn for this driver
    offload_bytes: int = 0  # of host memory that the ranks take once they start, over all of them
    step: int = 1  # replicas that share one copy of the experts, and so come and go together
    context: int = 1  # rank groups that share each sample
    activation_bytes: int = 0  # of host memory that each replica takes besides

    def host_bytes(self, groups: int) -> int:
        return self.offload_bytes + self.activation_bytes * (groups // self.stages)


@dataclass
class ControllerState:
    """All that the controller knows. `step` changes a shallow copy, so no field's value is ever changed in place."""

    settings: ControllerSettings
    replicas: tuple[int, int]  # the fewest and the most
    now: float = 0.0
    lifecycle: Lifecycle = Lifecycle.PLACING_WORKERS
    since: float = 0.0  # when this lifecycle state began, or was last mentioned in the log

    # What has been observed.
    nodes: Mapping[str, Node] = field(default_factory=dict)  # the living
    groups: tuple[GroupStatus, ...] = ()  # of the present placement, in order; those not heard from yet are missing
    groups_are_fresh: bool = False
    workers_lost: Failure | None = None  # why Ray Train gave up the present placement, if it did
    iteration: int = 0  # the last in the run's records
    furthest: int = 0  # the last ever trained
    last_checkpoint: int = 0
    pending_checkpoint: int | None = None
    storage_stalled_for: float = 0.0
    backlog_bytes: int = 0
    stop_reason: str | None = None
    resize_requested: bool = False
    waits_for_the_loop: bool = False
    loop_ended_at: int | None = None

    # What has been ordered.
    placement: WorkerSet | None = None
    placement_is_broken: bool = False  # it lost a rank group, whether or not Ray Train knows yet
    held: Mapping[str, int] = field(default_factory=dict)  # by node, the rank groups whose resources the run has
    requested_groups: int = 0  # of the autoscaler
    generation: int = 0
    partners: Mapping[str, str] = field(default_factory=dict)  # where each node's snapshots get their second copy
    finish: Finish | None = None

    # The present generation.
    node_names: Mapping[str, str] = field(default_factory=dict)  # kept for after a node has gone
    takes_snapshots: bool = True
    distrusted: tuple[int, int] = (0, 0)  # up to this generation, the snapshots after this iteration may be wrong
    restored_checkpoint: int | None = None
    has_trained: bool = False
    stragglers: Mapping[str, float] = field(default_factory=dict)
    slow_since: Mapping[str, float] = field(default_factory=dict)
    layout_recorded: bool = False
    older_state_released: bool = False
    larger_layout_since: float | None = None
    failures: tuple[Failure, ...] = ()
    grace_until: float = 0.0  # for the last rank groups to report that they have stopped

    snapshot: CompleteSnapshot | None = None
    watchdog: Watchdog = field(default_factory=Watchdog)
    retries: Retries = field(default_factory=Retries)
    conduct: Mapping[str, NodeConduct] = field(default_factory=dict)
    paused_until: float = 0.0  # no workers are placed before this
    saving_attempts: int = 0
    outage_recorded: bool = False
    refusals_recorded: frozenset[str] = frozenset()
    error: Exception | None = None  # that the run is ending with
    fatal_failure: Failure | None = None

    @property
    def newest_checkpoint(self) -> int:
        """The newest checkpoint's iteration, counting one whose shards are written and whose manifest is on its way."""
        return max(self.last_checkpoint, self.pending_checkpoint or 0)

    @property
    def is_complete(self) -> bool:
        has_the_last_step = self.loop_ended_at is not None and self.newest_checkpoint >= self.loop_ended_at
        return has_the_last_step or self.newest_checkpoint >= self.settings.iterations

    @property
    def fewest_groups(self) -> int:
        return self.replicas[0] * self.settings.stages

    @property
    def storage_is_away(self) -> bool:
        return self.storage_stalled_for > OUTAGE_SECONDS

    @property
    def aside(self) -> set[str]:
        return {name for name, conduct in self.conduct.items() if conduct.aside_until > self.now}

    @property
    def draining(self) -> set[str]:
        return {name for name, node in self.nodes.items() if node.draining}

    @property
    def placed_nodes(self) -> tuple[str, ...]:
        return self.placement.nodes if self.placement else ()
