"""The sections that say how long a run goes on, and what it saves and reports."""

from __future__ import annotations

from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    field_validator,
    model_validator,
)

from packtrain.recipe.sections import (
    Count,
    Natural,
    NonNegative,
    Positive,
    Section,
    ShareOfTheRun,
    Text,
)

ONE_LENGTH = "needs exactly one of train.iterations, train.tokens and train.epochs"
ENDLESS = 1 << 62  # the iterations of a run that has no length


class Train(Section):
    """The run's length, its precision, and its checks. A recipe gives the length in exactly one way."""

    iterations: Count | None = None
    """The run's length in iterations. Raising it later stretches what is left of the schedule, as a phase."""
    tokens: Count | None = None
    """The run's length in tokens, padding included. It is rounded up to whole iterations."""
    epochs: Positive | None = None
    """The run's length in passes over the sources. It is rounded up to whole iterations."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` is `cuda` if the cluster has GPUs or its autoscaler can add some, and otherwise `cpu`. Where Packtrain
    cannot tell, as under KubeRay, it asks you to choose."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """The [precision](models.md#precision) of the forward and backward passes."""
    compile: bool | Literal["auto"] = "auto"
    """Whether the element-wise kernels are fused with `torch.compile`. `auto` does so on CUDA only."""
    validate_every: Count | ShareOfTheRun | Literal["epoch"] = 100
    """The iterations between validations, or `epoch`, or a share of the run such as 0.1. The last iteration has a
    validation too."""
    patience: Count | None = None
    """The run [finishes early](evaluation.md#stopping-early) after this many validations without a new best."""
    validate_samples: Count | None = None
    """How many of the held-out samples are scored, always the same ones. By default all are."""
    hang_timeout: Positive | Literal["auto"] = "auto"
    """The seconds without progress that count as a hang."""
    skip_spikes: bool = False
    """If it is true, an iteration that is a [spike](steering.md#spikes) does not update the weights. It decides the
    result."""
    exact: bool = False
    """Whether the run has [the same bits](exact.md) across layouts. The context-parallel size and the micro-batch size
    must stay the same, and the tensor-parallel size must divide `train.exact_tensor`."""
    exact_tensor: Count | None = None
    """In an exact run, every tensor-parallel size that divides this number gives the same bits. The number decides
    those bits, and is stored with the run. [The default](exact.md#choosing-trainexact_tensor) is settled at the first
    start, from the sizes that the run may use."""
    digest_every: Count = 100
    """In an exact run, the iterations between digests of the state."""
    cross_check_budget: Annotated[NonNegative, Field(le=1)] = 0.01
    """In an exact run, the share of the time for checks between the replicas. A value of 0 turns them off."""

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if [self.iterations, self.tokens, self.epochs].count(None) < 2:
            raise ValueError(ONE_LENGTH)
        return self

    @property
    def has_a_length(self) -> bool:
        return bool(self.iterations or self.tokens or self.epochs)

    def compiles_on(self, device: str) -> bool:
        return device == "cuda" and not self.exact if self.compile == "auto" else self.compile


class Checkpoint(Section):
    """When the run's state is saved, and what is kept."""

    every: Natural | ShareOfTheRun | Literal["epoch"] = 500
    """The iterations between checkpoints, or `epoch`, or a share of the run. With 0, checkpoints are written only by
    `checkpoint.interval`, at a stop and at the end."""
    interval: NonNegative | Literal["auto"] = "auto"
    """The most seconds between [checkpoints](elasticity.md#checkpoints). `auto` follows their cost and the faults so
    far, and 0 turns the clock off."""
    keep: Count = 3
    """How many of the newest checkpoints are kept."""
    keep_every: Natural = 0
    """The run also saves each multiple of this many iterations, and [never deletes it](steering.md#any-checkpoint)."""
    keep_best: Annotated[Natural, Field(le=100)] | None = None
    """The run also keeps this many checkpoints with the lowest validation loss, so that
    [`RUN@best`](steering.md#any-checkpoint) finds the best. The default is 1."""
    best_by: Text | None = None
    """With `TASK` or `TASK.accuracy_norm`, the best checkpoints are those with that task's highest score, and not those
    with the lowest loss."""
    snapshot_budget: Annotated[NonNegative, Field(le=1)] = 0.02
    """The share of the time that snapshots may cost. A value of 0 turns the regular ones off."""
    storage_timeout: Positive = 1800.0
    """The seconds that `run.dir` may be [unreachable](elasticity.md#when-the-storage-is-away) before the run ends."""

    @property
    def best_kept(self) -> int:
        """How many best checkpoints are kept. A run with a score keeps one by default, so that `RUN@best` finds it."""
        return 1 if self.keep_best is None else self.keep_best

    @field_validator("best_by")
    @classmethod
    def _with_its_figure(cls, name: str) -> str:
        return name if "." in name else f"{name}.accuracy"


class Profile(Section):
    """Which iterations are profiled."""

    iterations: tuple[Count, ...] = ()
    """The iterations of which a Chrome trace is written to the run's `profiles/`."""
    ranks: tuple[Natural, ...] = (0,)
    """The ranks that write such a trace."""

    @field_validator("iterations", "ranks", mode="before")
    @classmethod
    def _one_number(cls, raw: Any) -> Any:
        return [raw] if isinstance(raw, int) else raw


class Track(Section):
    """The experiment trackers that get the run's metrics."""

    tensorboard: bool = True
    """Whether the run writes [TensorBoard's](platform.md#trackers) files."""
    wandb: Text | None = None
    """The [Weights & Biases](platform.md#trackers) project that the run reports to."""
    mlflow: Text | None = None
    """The [MLflow](platform.md#trackers) experiment that the run reports to."""


class RunSection(Section):
    """Where the run is stored, and which run it branches from."""

    dir: Text | None = None
    """A path or a URI that every node can reach. The default is `runs/NAME`. For a relative path in a Ray job, see
    [Jobs](platform.md#submitting-a-job)."""
    parent: Text | None = Field(default=None, alias="from")
    """With `RUN@N`, the run starts as a [branch](steering.md#branches) of that run's iteration N."""
    revision: Text | None = None
    """Packtrain writes this. It is the [digest](steering.md#any-checkpoint) of the checkpoint that `run.from` names."""
