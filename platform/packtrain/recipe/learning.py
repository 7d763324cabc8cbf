"""The sections that say what a run minimises, and how."""

from __future__ import annotations

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from packtrain.recipe.sections import (
    Count,
    FreeForm,
    Natural,
    NonNegative,
    Positive,
    Section,
    Share,
    Text,
    built_in_or_class,
)

DEFAULT_TOP_K = 64
# The keys that each built-in objective takes.
_KEYS = {
    "lm": ("z_loss",),
    "dpo": ("beta", "loss", "label_smoothing"),
    "simpo": ("beta", "gamma", "label_smoothing"),
    "orpo": ("beta", "lm_loss_on"),
    "kto": ("beta", "desirable_weight", "undesirable_weight"),
    "reward": ("center",),
    "policy": ("clip", "beta", "temperature", "loss", "max_tokens"),
    "distill": ("teacher", "revision", "top_k", "temperature", "lm_weight", "z_loss"),
}
_LOSSES = {"dpo": ("sigmoid", "ipo"), "policy": ("dapo", "grpo", "dr_grpo", "gspo", "cispo")}
_KEYS_OF_A_CLASS = ("beta", "options", "teacher", "revision")


class ObjectiveSection(Section):
    """The loss that the run minimises. `objective: dpo` is short for `objective: {kind: dpo}`."""

    kind: Text = "lm"
    """The loss: `lm`, [`dpo`, `simpo`, `orpo`, `kto`, `reward`](preferences.md), [`distill`](learning.md#distillation),
    [`policy`](reinforcement-learning.md#losses), or [`package.module:Class`](objectives.md). It decides the result."""
    beta: NonNegative | None = None
    """For DPO, ORPO and KTO, beta (default 0.1). For SimPO, beta (default 2). For `policy`, the KL coefficient (default
    0). It decides the result."""
    clip: tuple[Annotated[NonNegative, Field(le=1)], NonNegative] | None = None
    """How far `policy`'s probability ratio may go below and above 1. The default is `[0.2, 0.2]`. It decides the
    result."""
    loss: Literal["dapo", "grpo", "dr_grpo", "gspo", "cispo", "sigmoid", "ipo"] | None = None
    """For `policy`, the [form of the loss](reinforcement-learning.md#losses), which is `dapo` by default. For DPO it is
    `sigmoid`, the default, or `ipo`. It decides the result."""
    label_smoothing: Annotated[NonNegative, Field(lt=0.5)] | None = None
    """For DPO and SimPO, the probability that a pair's label is wrong. The default is 0. It decides the result."""
    gamma: NonNegative | None = None
    """The margin that SimPO wants between the two answers, which is 0.5 by default. It decides the result."""
    lm_loss_on: Literal["conversation", "answer"] | None = None
    """Whether [ORPO's](preferences.md#orpo) cross-entropy covers the chosen `conversation`, which is the default, or
    only its `answer`. It decides the result."""
    desirable_weight: Positive | None = None
    """KTO's weight for a desirable answer, which is 1 by default. It decides the result."""
    undesirable_weight: Positive | None = None
    """KTO's weight for an undesirable answer, which is 1 by default. It decides the result."""
    center: NonNegative | None = None
    """The weight of the penalty that keeps a reward model's rewards around 0. The default is 0. It decides the
    result."""
    max_tokens: Count | None = None
    """The length that `dr_grpo` divides each row's loss by. The default is `rollouts.max_tokens`, or else
    `data.seq_len`. It decides the result."""
    z_loss: NonNegative = 0.0
    """For `lm` and `distill`, the weight of the [squared log-sum-exp](learning.md#z-loss). It decides the result."""
    teacher: Text | None = None
    """The model to distil, or the [scorer](objectives.md#scores-of-a-frozen-model) of your own objective. It is named
    as `model.source` is. It decides the result."""
    revision: Text | None = None
    """The teacher's branch, tag or commit. It is recorded as `model.revision` is."""
    top_k: Count | None = None
    """How many of the teacher's likeliest tokens are kept, which is 64 by default. It decides the result."""
    temperature: Annotated[Positive, Field(ge=0.01, le=100)] | None = None
    """For `distill`, the temperature of both models. For `policy`, the temperature at which the rows were sampled. The
    default is 1. It decides the result."""
    lm_weight: NonNegative = 0.0
    """For `distill`, the weight of the data's own cross-entropy. It decides the result."""
    options: FreeForm = Field(default_factory=dict)
    """The arguments of an objective of your own. It decides the result."""
    path: Text | None = None
    """The folder that holds the module of an objective of your own."""

    @classmethod
    def _expand(cls, raw: Any) -> Any:
        return {"kind": raw} if isinstance(raw, str | type) else raw

    @field_validator("kind", mode="before")
    @classmethod
    def _known_kind(cls, kind: Any) -> Any:
        return built_in_or_class(kind, list(_KEYS))

    @field_validator("clip", mode="before")
    @classmethod
    def _both_sides(cls, raw: Any) -> Any:
        return raw if isinstance(raw, list | tuple) else [raw, raw]

    @model_validator(mode="after")
    def _no_idle_setting(self) -> Self:
        if self.beta == 0 and self.kind != "policy":
            raise ValueError("has a beta of 0; it must be greater than 0")
        if self.kind in _KEYS and self.options:
            raise ValueError(f"has options, which only a class of your own takes; {self.kind} has none")
        used = {"kind", "path", *_KEYS.get(self.kind, _KEYS_OF_A_CLASS)}
        if idle := [key for key, value in self if value and key not in used]:
            users = " or ".join(kind for kind, keys in _KEYS.items() if idle[0] in keys)
            fix = f"add kind: {users}" if self.kind in _KEYS else "a class of your own takes its settings in options"
            raise ValueError(f"has {idle[0]}, which the {self.kind} objective does not use; {fix}")
        if self.loss and self.loss not in _LOSSES[self.kind]:
            raise ValueError(f"has loss {self.loss}, but those of {self.kind} are {', '.join(_LOSSES[self.kind])}")
        if self.label_smoothing and self.loss == "ipo":
            raise ValueError("has label_smoothing, which the ipo loss does not use; remove one of them")
        if self.max_tokens and self.loss != "dr_grpo":
            raise ValueError("has max_tokens, which only loss: dr_grpo divides by; an answer's is rollouts.max_tokens")
        if (self.kind == "distill" or self.revision) and not self.teacher:
            raise ValueError("needs a teacher: a Hugging Face folder, a hub id or a run")
        return self

    @property
    def takes_one_pass(self) -> bool:
        """Whether the objective's gradient is computed while the logits are at hand, from a rank's own tokens alone."""
        return self.kind in ("lm", "distill")

    @property
    def top_classes(self) -> int:
        """How many log-probabilities a built-in objective's scorer gives each token: `top_k`, and one for the rest."""
        return (self.top_k or DEFAULT_TOP_K) + 1 if self.kind == "distill" else 0

    @property
    def may_take_pairs(self) -> bool:
        """Whether the objective may train on pairs. For a user's class, that is known only on import."""
        return self.kind not in ("lm", "distill", "policy", "kto")


class Group(Section):
    match: tuple[Text, ...] = Field(min_length=1)
    lr_scale: NonNegative = 1.0
    weight_decay: NonNegative | None = None

    @field_validator("match", mode="before")
    @classmethod
    def _one_glob(cls, raw: Any) -> Any:
        return [raw] if isinstance(raw, str) else raw


class Optim(Section):
    """The optimiser and its learning-rate schedule."""

    kind: Text = "adamw"
    """The optimiser: `adamw`, [`muon`](learning.md#muon), or [`package.module:Class`](learning.md#your-own-optimiser).
    It decides the result."""
    lr: NonNegative = 3e-4
    """The peak learning rate. It decides the result."""
    schedule: Literal["constant", "linear", "cosine", "wsd"] = "cosine"
    """How the rate changes after the warm-up. A decay ends on the last iteration. It decides the result."""
    warmup: Natural | Share | Literal["auto"] = "auto"
    """The iterations of linear warm-up, or below 1 a share of the run. `auto` is a tenth of the run, and at most 100.
    It decides the result."""
    first_step: Literal[0, 1] = 1
    """The schedule's step in the first iteration. With 0 the schedule is Hugging Face's, where a warm-up starts at a
    rate of 0 and a decay ends one step short. It decides the result."""
    min_lr_ratio: Annotated[NonNegative, Field(le=1)] = 0.1
    """Where a decay ends, as a share of `optim.lr`. It decides the result."""
    decay_share: Annotated[Positive, Field(le=1)] = 0.2
    """For `wsd`, the last part of the run, in which the rate falls linearly. It decides the result."""
    decay_start: Count | None = None
    """The first iteration of the decay, in place of `optim.decay_share` or the end of the warm-up. It decides the
    result."""
    betas: tuple[Share, Share] = (0.9, 0.95)
    """AdamW's two betas. It decides the result."""
    eps: Positive = 1e-8
    """AdamW's epsilon. It decides the result."""
    weight_decay: NonNegative = 0.1
    """The weight decay, which applies to parameters of two or more dimensions. It decides the result."""
    clip: NonNegative = 1.0
    """The largest gradient norm. A value of 0 turns clipping off. It decides the result."""
    groups: tuple[Group, ...] = Field(default=(), max_length=1000)
    """[Parameter groups](learning.md#groups), chosen by glob, with their own learning-rate scale and weight decay. It
    decides the result."""
    options: FreeForm = Field(default_factory=dict)
    """The arguments of an optimiser of your own. It decides the result."""
    path: Text | None = None
    """The folder that holds the module of an optimiser of your own."""

    @field_validator("kind", mode="before")
    @classmethod
    def _known_kind(cls, kind: Any) -> Any:
        return built_in_or_class(kind, ("adamw", "muon"))

    @field_validator("groups", mode="before")
    @classmethod
    def _one_group(cls, raw: Any) -> Any:
        return [raw] if isinstance(raw, dict) else raw

    @model_validator(mode="after")
    def _no_idle_setting(self) -> Self:
        if ":" not in self.kind and self.options:
            raise ValueError(f"has options, which only a class of your own takes; {self.kind} has none")
        return self
