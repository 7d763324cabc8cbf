"""What a rank is told and what it tells. Imports no torch, so that supervisors stay light."""

from __future__ import annotations

import enum
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from packtrain.checkpoint.snapshot import Snapshot
from packtrain.checkpoint.state import Progress, SavedState, Shard
from packtrain.data.order.plan import DataPlan
from packtrain.data.tasks.questions import Questions
from packtrain.data.teacher_scores import TeacherScores
from packtrain.layout.activations import tile_count
from packtrain.layout.memory import BYTES_PER_VALUE, needed_memory, rank_memory
from packtrain.layout.ranks import Layout
from packtrain.plugins.objectives import ObjectiveCode
from packtrain.plugins.optimizers import AdamW, Optimizer
from packtrain.recipe.recipe import Recipe
from packtrain.recipe.sections import ENDLESS
from packtrain_models.config import ModelConfig

TRAIN = "packtrain.trainer.main:train"
EVALUATE = "packtrain.trainer.evaluation.main:evaluate"


class Distilling(NamedTuple):
    scores: TeacherScores
    launch: Launch  # of the same ranks, with the teacher's model and layout
    needed_bytes: int  # on a rank, while the teacher scores


@dataclass(frozen=True)
class Launch:
    """One start of the ranks: what is the same for all of them."""

    recipe: Recipe
    config: ModelConfig
    data: DataPlan
    iterations: int
    layout: Layout
    micro_sizes: Mapping[int, int]  # by the first iteration of each phase that these ranks may train
    device: str
    precision: str
    restore: SavedState | None = None
    last_checkpoint: int = 0
    inherits: bool = False  # a branch that has no checkpoint of its own yet
    snapshots: bool = True  # whether the hosts have memory for them
    generation: int = 0
    attempt: str = "local"  # unique to this start, among all drivers of the run
    entry: str = TRAIN
    objective: ObjectiveCode = field(default_factory=ObjectiveCode)
    optimizer: Optimizer = field(default_factory=AdamW)  # `config` has its slots
    most_deferred: Mapping[int, int] = field(default_factory=dict)  # by phase too: see `layout/schedule.py`
    reference_key: str = ""  # names the initial model, for the scores that are stored of it
    weights_key: str = ""  # names the initial weights, for the node's copy of them in four bits
    restart: int | None = None  # the first iteration of a phase that needs other ranks
    distilling: Distilling | None = None
    questions: Questions = field(default_factory=Questions)
    capability: int | None = None  # the major compute capability of the oldest GPU; None on CPUs
    scored_on: Mapping[int, str] = field(default_factory=dict)  # by phase, a hash of what ranks the checkpoints
    serves_a_loop: bool = False  # whether the ranks wait for calls even once the run has its length

    @property
    def token_multiple(self) -> int:
        """Sequence parallelism pads a micro-batch, so that its tokens divide among the group."""
        return self.layout.tensor if self.recipe.parallel.sequence else 1

    @property
    def first_iteration(self) -> int:
        return self.restore.progress.iteration + 1 if self.restore else 1

    @property
    def last_iteration(self) -> int:
        """That these ranks may train."""
        return self.restart - 1 if self.restart else ENDLESS if self.serves_a_loop else self.iterations

    @property
    def longest_sample(self) -> int:
        """The pipeline's stages are balanced for this length."""
        return max(phase.seq_len for phase in self.data.phases)

    def micro_size(self, iteration: int) -> int:
        return self.micro_sizes[self.data.phase(min(iteration, self.restart - 1) if self.restart else iteration).start]

    def tiles(self, iteration: int, micro_size: int | None = None) -> int:
        rows = micro_size or self.micro_size(iteration)
        return tile_count(self.recipe.at(iteration), self.config, self.layout, self.device, rows)

    def deferred(self, iteration: int) -> int:
        return self.most_deferred.get(self.data.phase(iteration).start, 0)

    def memory_warnings(self, available: int) -> Iterator[str]:
        """For each phase that is still to come. Only warnings, since they rest on an estimate."""
        if self.distilling and self.recipe.is_a_loop:  # its teacher stays beside the student
            available -= self.distilling.needed_bytes
        elif self.distilling and self.distilling.needed_bytes > available:
            yield (
                f"warning: the teacher will probably run out of memory: at {self.distilling.launch.layout}, its "
                f"leanest layout on these ranks, one needs about {self.distilling.needed_bytes / 2**30:.1f} GiB and "
                f"has {available / 2**30:.1f}; use more ranks, or a teacher in four bits"
            )
        width = BYTES_PER_VALUE[self.precision]
        now = self.data.phase(self.first_iteration).start
        for start, micro_size in self.micro_sizes.items():
            recipe = self.recipe.at(start)
            deferred = self.deferred(start)
            memory = rank_memory(
                recipe, self.config, self.layout, micro_size, self.device, width, deferred, capability=self.capability
            )
            if start >= now and (needed := needed_memory(memory.total, self.device)) > available:
                parts = ", ".join(f"{name} {size / 2**30:.1f}" for name, size in vars(memory).items())
                when = f" in the phase from iteration {start}" if start > now else ""
                yield (
                    f"warning: {self.layout} will probably run out of memory{when}: a rank needs about "
                    f"{needed / 2**30:.1f} GiB ({parts}) and has {available / 2**30:.1f}; `packtrain plan` lists the "
                    "layouts that fit"
                )


@dataclass(frozen=True)
class RankSpec:
    """What differs from rank to rank."""

    rank: int
    store: tuple[str, int]  # where the ranks meet
    tokens_root: Path
    weights_folder: Path | None
    adapter_folder: Path | None = None
    teacher_folder: Path | None = None
    node: str = "local"
    device_index: int = 0
    threads: int = 1
    core_flops: float | None = None  # the matmul rate of its share of the CPU
    environment: dict[str, str] = field(default_factory=dict)
    local_snapshots: dict[str, str] = field(default_factory=dict)  # by key, the paths of those on its own node
    fork_server: str = ""  # the address of the one that the rank was forked from

    def device_of(self, launch: Launch) -> str:
        return f"cuda:{self.device_index}" if launch.device == "cuda" else "cpu"


# To a rank.


@dataclass(frozen=True)
class Finish:
    """End after the iteration in hand, with the state in a checkpoint or at least in a snapshot."""

    checkpoint: bool


@dataclass(frozen=True)
class Replicated:
    """The last snapshot no longer depends on this rank. Its second copy took `cost` CPU seconds in `seconds`."""

    cost: float
    seconds: float


# From a rank. It also sends each iteration's RankRecord.


@dataclass(frozen=True)
class Heartbeat:
    # starting, scoring, first iteration, training, compiling, validating, saving, profiling, waiting or done
    phase: str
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
    """How many of the samples that the run needs have their scores."""

    done: int
    total: int
    by: str = "reference"  # or "teacher"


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


class FailureKind(enum.StrEnum):
    """The likeliest root cause first: one death makes every other rank's collective fail too.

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
        """What to print beside the cause. That of an error in the user's code has their traceback already."""
        return "" if self.is_the_users else self.traceback

    def __str__(self) -> str:
        return self.cause if self.rank is None else f"rank {self.rank}: {self.cause}"
