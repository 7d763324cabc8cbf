"""The recipe's `rollouts` and `sampler` sections."""

from __future__ import annotations

import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from packtrain.recipe.sections import Count, FreeForm, Natural, Positive, Section, Text

BUILT_IN_GRADERS = ("exact_match", "final_number")
MOST_ANSWERS = 4096  # to one prompt


def _function_name(name: Any) -> str:
    name = f"{name.__module__}:{name.__qualname__}" if hasattr(name, "__qualname__") else str(name)
    if "<" in name:
        raise ValueError("must be a function that is defined at the top of a module, and no lambda or inner function")
    if name not in BUILT_IN_GRADERS and not re.fullmatch(r"[\w.]+:[\w.]+", name):
        raise ValueError(f"must be {', '.join(BUILT_IN_GRADERS)}, or package.module:function")
    return name


FunctionName = Annotated[Text, BeforeValidator(_function_name)]
StopTexts = Annotated[tuple[Text, ...], BeforeValidator(lambda raw: [raw] if isinstance(raw, str) else raw)]


class Rollouts(Section):
    """With this section, the sources hold prompts, and the run samples answers to them and rewards those."""

    reward: FunctionName
    """The [reward function](reinforcement-learning.md#rewards): `exact_match`, `final_number` or
    `package.module:function`. It decides the result."""
    code_path: Text | None = None
    """The folder that holds the reward function's module."""
    group: Annotated[Count, Field(le=MOST_ANSWERS)] = 8
    """The number of answers to each prompt. It decides the result."""
    max_tokens: Count = 512
    """The most tokens that one answer may have. It decides the result."""
    stop: StopTexts = ()
    """Texts that end an answer. It decides the result."""
    chat: bool | None = None
    """Whether a prompt goes through the chat template. By default it does if the tokenizer has one. It decides the
    result."""
    scale_rewards: Literal["group", "batch", "none"] = "group"
    """An advantage is divided by the standard deviation of the rewards in its group, or in the whole batch, or by
    nothing. It decides the result."""
    workers: Annotated[Count, Field(le=256)] = 4
    """The number of processes beside each sampler that call the reward function."""
    timeout: Positive = 60.0
    """The seconds that one call of the reward function may take."""
    failed_reward: float | None = None
    """The reward of an answer on which the function fails. By default the run stops there."""

    @property
    def deciding(self) -> dict[str, Any]:
        """The keys that decide the result, with their values."""
        return self.model_dump(mode="json", exclude={"code_path", "workers", "timeout", "failed_reward"})

    @model_validator(mode="after")
    def _has_something_to_compare(self) -> Self:
        if self.group == 1:
            raise ValueError("group is 1, but an answer is judged against the others to its prompt; use 2 or more")
        return self


class Sampler(Section):
    """Where answers are generated, and how old the weights may be that generate them."""

    engine: Literal["auto", "transformers", "vllm"] = "auto"
    """The [engine](reinforcement-learning.md#samplers) that generates. `auto` takes vLLM on GPUs where it is
    installed."""
    replicas: Count | tuple[Count, Count] | None = None
    """The number of samplers, or `[min, max]`. The default is 1, or with `shared` as many as fit."""
    tensor: Count = 1
    """The number of devices that each sampler has."""
    shared: bool = False
    """Whether the samplers take turns with the ranks on the same devices."""
    max_staleness: Annotated[Natural, Field(le=64)] = 1
    """The most steps by which a rollout's weights may be behind."""
    python: Text | None = None
    """The interpreter of another environment that has vLLM."""
    options: FreeForm = Field(default_factory=dict)
    """Further arguments for `vllm.LLM`."""

    @property
    def replica_range(self) -> tuple[int, int]:
        """The fewest and the most samplers that the run asks for."""
        return self.replicas if isinstance(self.replicas, tuple) else (self.replicas or 1, self.replicas or 1)

    @property
    def staleness(self) -> int:
        """The most steps by which a rollout's weights may be behind. Samplers that share devices are never behind."""
        return 0 if self.shared else self.max_staleness

    @model_validator(mode="after")
    def _can_work(self) -> Self:
        if self.replica_range[0] > self.replica_range[1]:
            sizes = list(self.replica_range)
            raise ValueError(f"replicas is {sizes} but means [min, max]; use {sorted(sizes)}")
        if self.engine == "transformers" and (self.python or self.options):
            raise ValueError(f"has {'python' if self.python else 'options'}, which only vLLM uses; set engine: vllm")
        return self
