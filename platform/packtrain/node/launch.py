"""What a rank is told when it starts. This module imports no torch, so that the ranks' supervisors stay light.

The parts differ in how long they hold. A `RunSpec` is fixed for the run. A `LayoutPlan` holds as long as the number of
replicas does. A `Generation` is new at each start of the ranks, and a `RankSpec` differs from rank to rank.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from packtrain.checkpoint.state import Progress, SavedState
from packtrain.data.order.plan import DataPlan
from packtrain.data.scores import ScoreStore
from packtrain.data.step_source import CorpusSource, StepSource
from packtrain.data.tasks.questions import Questions
from packtrain.layout.activations import tile_count
from packtrain.layout.exact_layouts import leaf_count
from packtrain.layout.ranks import Layout
from packtrain.layout.replica_speeds import Speeds
from packtrain.plugins.objectives import ObjectiveCode, Scorer
from packtrain.plugins.optimizers import AdamW, UpdateRule
from packtrain.recipe.cadence import Cadence
from packtrain.recipe.inputs import INITIAL_ADAPTER, INITIAL_WEIGHTS
from packtrain.recipe.recipe import Recipe
from packtrain.recipe.running import ENDLESS
from packtrain_models.config import ModelConfig

# The functions that a rank can run.
TRAIN = "packtrain.trainer.main:train"
EVALUATE = "packtrain.trainer.evaluation.main:evaluate"


@dataclass(frozen=True)
class RunSpec:
    """What is trained, and on what. No fault or resize changes it; only a phase with its own layout gets a new one."""

    recipe: Recipe
    config: ModelConfig
    data: DataPlan
    iterations: int
    device: str
    precision: str
    source: StepSource = field(default_factory=CorpusSource)
    objective: ObjectiveCode = field(default_factory=ObjectiveCode)
    optimizer: UpdateRule = field(default_factory=AdamW)  # `config` has its slots
    questions: Questions = field(default_factory=Questions)
    scored_on: Mapping[int, str] = field(default_factory=dict)  # by phase, a hash of what ranks the checkpoints
    weights_key: str = ""  # names the initial weights, for a node's quantised copy of them
    restart: int | None = None  # the first iteration of the next phase that needs other ranks
    cadence: Cadence = field(default_factory=Cadence)

    def ends_at(self, progress: Progress) -> bool:
        """Return whether these ranks have nothing to train after this state."""
        return progress.iteration >= self.last_iteration or progress.is_out_of_patience(self.recipe.train.patience)

    @property
    def last_iteration(self) -> int:
        """The last iteration that these ranks may train."""
        return last_iteration(self.iterations, self.restart, self.source)

    @property
    def longest_sample(self) -> int:
        """The longest `data.seq_len` of any phase, for which the pipeline's stages are balanced."""
        return max(phase.seq_len for phase in self.data.phases)


def last_iteration(iterations: int, restart: int | None, source: StepSource) -> int:
    """Return the iteration after which ranks end by themselves. `restart` is as in a `RunSpec`."""
    if restart:
        return restart - 1
    return ENDLESS if source.is_open_ended else iterations


@dataclass(frozen=True)
class LayoutPlan:
    """How the run is spread over the ranks that the cluster has now."""

    run: RunSpec
    layout: Layout
    micro_sizes: Mapping[int, int]  # by the first iteration of each phase that these ranks may train
    most_deferred: Mapping[int, int] = field(default_factory=dict)  # by phase too; see `layout/schedule.py`
    capability: int | None = None  # the major compute capability of the oldest GPU; None on CPUs
    scoring: ScoringPlan | None = None  # None if the ranks have no scores to compute for the objective
    replica_speeds: Speeds = ()  # empty at the start; whoever deals a step's rows puts the measured ones in a copy

    @property
    def leaves(self) -> int | None:
        """The number of leaves that an exact run computes each layer in, or None if the run is not exact."""
        return leaf_count(self.run.recipe, self.layout.tensor)

    @property
    def token_multiple(self) -> int:
        """The number that a micro-batch's tokens are padded to a multiple of, for sequence parallelism.

        An exact run pads alike at every layout.
        """
        return self.leaves or (self.layout.tensor if self.run.recipe.parallel.sequence else 1)

    @property
    def in_lockstep(self) -> bool:
        """Whether all replicas must run equally many micro-batches, since each is a collective of several replicas.

        That is so from ZeRO-2 on, and where replicas share experts.
        """
        return self.run.recipe.parallel.zero > 1 or self.layout.expert > 1

    @property
    def configs(self) -> list[ModelConfig]:
        """The configs of all models that the ranks will compute with."""
        second_model = self.scoring and self.scoring.second_model
        return [self.run.config, *([second_model.plan.run.config] if second_model else [])]

    def micro_size(self, iteration: int) -> int:
        """Return the samples in a micro-batch of this iteration, or of the last one that these ranks may train."""
        if self.run.restart:
            iteration = min(iteration, self.run.restart - 1)
        return self.micro_sizes[self.run.data.phase(iteration).start]

    def room(self, iteration: int, micro_size: int | None = None) -> int:
        """Return the most tokens that a micro-batch of this iteration computes."""
        return (micro_size or self.micro_size(iteration)) * self.run.data.phase(iteration).seq_len

    def tiles(self, iteration: int, micro_size: int | None = None) -> int:
        """Return the number of tiles that each micro-batch of this iteration is cut into."""
        run = self.run
        samples = micro_size or self.micro_size(iteration)
        return tile_count(run.recipe.at(iteration), run.config, self.layout, run.device, samples)

    def deferred(self, iteration: int) -> int:
        """Return the most micro-batches whose weight gradients a pipeline stage may put off in this iteration."""
        return self.most_deferred.get(self.run.data.phase(iteration).start, 0)


@dataclass(frozen=True)
class SecondModel:
    """A frozen model that the run's ranks hold beside the one that trains, or before it."""

    input_key: str  # the recipe key that names its weights
    plan: LayoutPlan  # its config, and its layout on the same ranks
    needed_bytes: int  # on the fullest rank


@dataclass(frozen=True)
class ScoringPlan:
    """How the ranks compute the scores that the objective has declared, and where they keep those of the corpus."""

    scorer: Scorer  # with a `top_k` that the vocabulary can give
    vocab_size: int  # the number of token ids that both the scorer and the trained model have
    store: ScoreStore
    second_model: SecondModel | None  # None if the scorer is the run's initial model


@dataclass(frozen=True)
class Generation:
    """One start of the ranks: the state that they begin with, and how they save theirs."""

    number: int = 0  # 0 for ranks that no controller has started
    attempt: str = "local"  # unique to this start, among all drivers of the run
    restore: SavedState | None = None  # None to begin with the initial weights
    last_checkpoint: int = 0
    inherits: bool = False  # whether the run is a branch that has no checkpoint of its own yet
    snapshots: bool = True  # whether the hosts have memory for them
    spare_buffer: bool = False  # whether they have it for a third one of each rank

    @property
    def first_iteration(self) -> int:
        """The first iteration that these ranks train."""
        return self.restore.progress.iteration + 1 if self.restore else 1


@dataclass(frozen=True)
class Launch:
    """All that the ranks of one generation are told alike. A rank's main function hands the parts on."""

    plan: LayoutPlan
    generation: Generation = field(default_factory=Generation)
    entry: str = TRAIN


@dataclass(frozen=True)
class RankSpec:
    """What differs from rank to rank: its number, its device, and where its node has the run's files."""

    rank: int
    store: tuple[str, int]  # the address at which the ranks meet
    tokens_root: Path
    inputs: Mapping[str, Path] = field(default_factory=dict)  # the folders of weights, by the key that names them
    node: str = "local"
    device_index: int = 0
    threads: int = 1
    core_flops: float | None = None  # the matmul rate of its share of the CPU
    environment: dict[str, str] = field(default_factory=dict)
    local_snapshots: dict[str, str] = field(default_factory=dict)  # by key, the paths of those on its own node
    fork_server: str = ""  # the address of the one that the rank was forked from

    @property
    def weights_folder(self) -> Path | None:
        """The folder of the initial weights, if the node has them."""
        return self.inputs.get(INITIAL_WEIGHTS)

    @property
    def adapter_folder(self) -> Path | None:
        """The folder of the initial adapter, if the run has one."""
        return self.inputs.get(INITIAL_ADAPTER)

    def device_of(self, run: RunSpec) -> str:
        """Return torch's name for this rank's device."""
        return f"cuda:{self.device_index}" if run.device == "cuda" else "cpu"
