"""What a rank is told and what it tells. Imports no torch, so that supervisors stay light."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from packtrain.checkpoint.snapshot import Snapshot
from packtrain.checkpoint.state import Progress, SavedState, Shard
from packtrain.data.samples import DataPlan
from packtrain.recipe.layout import Layout
from packtrain.recipe.recipe import Recipe
from packtrain_models.config import ModelConfig

TRAIN = "packtrain.engine.rank:train"
EVALUATE = "packtrain.engine.evaluation:evaluate"
WIDTHS = {"fp32": 4, "bf16": 2, "fp16": 2}


@dataclass(frozen=True)
class Launch:
    """One start of the ranks: what is the same for all of them."""

    recipe: Recipe
    config: ModelConfig
    data: DataPlan
    iterations: int
    layout: Layout
    micro_size: int
    device: str
    precision: str
    restore: SavedState | None = None
    last_checkpoint: int = 0
    snapshots: bool = True  # whether the hosts have memory for them
    generation: int = 0
    attempt: str = "local"  # unique to this start, among all drivers of the run
    entry: str = TRAIN

    @property
    def token_multiple(self) -> int:
        """Sequence parallelism pads a micro-batch, so that its tokens divide among the group."""
        return self.layout.tp if self.recipe.parallel.sequence else 1


@dataclass(frozen=True)
class Seat:
    """What differs from rank to rank."""

    rank: int
    store: tuple[str, int]  # where the ranks meet
    tokens_root: Path
    weights_folder: Path | None
    node: str = "local"
    device_index: int = 0
    threads: int = 1
    core_flops: float | None = None  # the matmul rate of its share of the CPU
    environment: dict[str, str] = field(default_factory=dict)
    local_snapshots: dict[str, str] = field(default_factory=dict)  # by key, the paths of those on its own node


# To a rank.


@dataclass(frozen=True)
class Finish:
    """End after the iteration in hand, with the state in a checkpoint or at least in a snapshot."""

    checkpoint: bool


@dataclass(frozen=True)
class Secured:
    """The last snapshot no longer depends on this rank. Its second copy took `cost` CPU seconds in `seconds`."""

    cost: float
    seconds: float


# From a rank. It also sends each iteration's RankRecord.


@dataclass(frozen=True)
class Beat:
    phase: str  # starting, first iteration, training, compiling, validating, saving, profiling or done
    steps: int  # grows with every micro-batch
    waiting: bool  # for other ranks
    where: str
    device_busy: bool = False  # its GPU has work left that is not a wait for other ranks


@dataclass(frozen=True)
class Notice:
    """A warning for the run's log. Ranks that send the same one are heard once."""

    event: str
    text: str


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
class Read:
    """Asks for bytes of a snapshot; they are the answer, and are empty if it is lost."""

    key: str
    offset: int
    length: int


@dataclass(frozen=True)
class Done:
    iteration: int


@dataclass(frozen=True)
class Failure:
    # peer: a collective broke, so the cause is elsewhere. damaged: the state to restore was. device: a GPU or its
    # driver failed. network: the ranks could not connect.
    kind: Literal[
        "error",
        "memory",
        "storage",
        "damaged",
        "passing",
        "crash",
        "hang",
        "peer",
        "group",
        "node",
        "device",
        "network",
    ]
    rank: int | None
    cause: str
    traceback: str = ""
