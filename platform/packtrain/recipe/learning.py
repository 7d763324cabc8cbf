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
    kind: Text = "lm"
    beta: NonNegative | None = None
    clip: tuple[Annotated[NonNegative, Field(le=1)], NonNegative] | None = None  # below and above a ratio of 1
    loss: Literal["dapo", "grpo", "dr_grpo", "gspo", "cispo", "sigmoid", "ipo"] | None = None
    label_smoothing: Annotated[NonNegative, Field(lt=0.5)] | None = None
    gamma: NonNegative | None = None  # the margin that SimPO wants
    lm_loss_on: Literal["conversation", "answer"] | None = None
    desirable_weight: Positive | None = None
    undesirable_weight: Positive | None = None
    center: NonNegative | None = None  # the weight of a reward model's penalty on rewards far from 0
    max_tokens: Count | None = None  # what dr_grpo divides each sequence's loss by
    z_loss: NonNegative = 0.0
    teacher: Text | None = None
    revision: Text | None = None  # of the teacher
    top_k: Count | None = None
    temperature: Annotated[Positive, Field(ge=0.01, le=100)] | None = None
    lm_weight: NonNegative = 0.0
    options: FreeForm = Field(default_factory=dict)
    path: Text | None = None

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
    kind: Text = "adamw"
    lr: NonNegative = 3e-4
    schedule: Literal["constant", "linear", "cosine", "wsd"] = "cosine"
    warmup: Natural | Share | Literal["auto"] = "auto"
    first_step: Literal[0, 1] = 1
    min_lr_ratio: Annotated[NonNegative, Field(le=1)] = 0.1
    decay_share: Annotated[Positive, Field(le=1)] = 0.2
    decay_start: Count | None = None
    betas: tuple[Share, Share] = (0.9, 0.95)
    eps: Positive = 1e-8
    weight_decay: NonNegative = 0.1
    clip: NonNegative = 1.0
    groups: tuple[Group, ...] = Field(default=(), max_length=1000)
    options: FreeForm = Field(default_factory=dict)
    path: Text | None = None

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
