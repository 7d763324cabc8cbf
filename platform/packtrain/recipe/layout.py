"""The recipe's `parallel` and `memory` sections."""

from __future__ import annotations

import math
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    field_validator,
    model_validator,
)

from packtrain.recipe.sections import (
    Count,
    Section,
    Text,
    no_flag,
)

MOST_CONTEXT_RANKS = 4096


def _as_a_range(size: int | tuple[int, int]) -> tuple[int, int]:
    return size if isinstance(size, tuple) else (size, size)


class Parallel(Section):
    """How the run is spread over devices.

    With `parallel.devices`, the run chooses each key that the recipe omits, in place of its default.
    """

    devices: Count | tuple[Count, Count] | None = None
    """A number of devices or `[min, max]`, in place of `parallel.data`. The run then [chooses](layouts.md) the keys of
    `parallel` and `memory` that the recipe omits."""
    accelerators: tuple[Text, ...] = ()
    """Ray's accelerator types that the run may use, such as `[H100]`. By default it may use any."""
    tensor: Count = 1
    """The tensor-parallel size. Such a group's ranks are on one node, and there can be no more of them than attention
    heads."""
    pipeline: Count = 1
    """The number of pipeline stages. With more than one, `parallel.zero` must be 0 or 1."""
    data: Count | tuple[Count, Count] = 1
    """The number of data-parallel replicas, or `[min, max]` for an [elastic](elasticity.md) run."""
    expert: Count = 1
    """The expert-parallel size, which is how many replicas [share one copy of the
    experts](experts.md#expert-parallelism). The replica count must be a multiple of it."""
    context: Annotated[Count, Field(le=MOST_CONTEXT_RANKS)] = 1
    """The context-parallel size, which is how many ranks [divide each sample's
    tokens](long-context.md#context-parallelism). Any size works."""
    zero: Literal[0, 1, 2, 3] = 1
    """DeepSpeed's ZeRO stage across the replicas and the context-parallel ranks."""
    sequence: bool = False
    """Whether to use Megatron's sequence parallelism, which splits the tokens among a tensor-parallel group between
    layers."""
    schedule: Literal["auto", "1f1b"] = "auto"
    """The [pipeline's schedule](models.md#layouts). `auto` fills the bubble as far as memory allows, and `1f1b` is the
    plain one-forward-one-backward schedule."""

    @field_validator("zero", mode="before")
    @classmethod
    def _quoted_stage(cls, raw: Any) -> Any:
        return int(raw) if raw in ("0", "1", "2", "3") else no_flag(raw)

    @property
    def replicas(self) -> tuple[int, int]:
        """The fewest and the most replicas that the run may have. Both are multiples of `expert`."""
        if self.devices is not None:  # at the stated sizes; a chosen layout may have larger replicas, and so fewer
            return self.device_range[0] // self.replica_size, self.device_range[1] // self.replica_size
        fewest, most = _as_a_range(self.data)
        return self.in_whole_steps(fewest), most - most % self.expert

    def in_whole_steps(self, replicas: int) -> int:
        """Round a number of replicas up to a multiple of `expert`."""
        return replicas + -replicas % self.expert

    @field_validator("accelerators", mode="before")
    @classmethod
    def _one_accelerator(cls, raw: Any) -> Any:
        return [raw] if isinstance(raw, str) else raw

    @property
    def replica_size(self) -> int:
        """The devices of one replica, at the sizes that the recipe states."""
        return self.tensor * self.context * self.pipeline

    @property
    def device_range(self) -> tuple[int, int]:
        """The fewest and the most devices that the run may have, whether the recipe counts devices or replicas.

        With `devices`, both are multiples of the product of the sizes that the recipe states.
        """
        replica = self.replica_size
        if self.devices is None:
            return replica * self.replicas[0], replica * self.replicas[1]
        fewest, most = _as_a_range(self.devices)
        step = replica * self.expert
        return fewest + -fewest % step, most - most % step

    def most_devices_on(self, cores: int) -> int:
        """Return how many CPU ranks the run may have on one machine with this many cores.

        A range of `devices` stops at the cores, but its minimum always runs. A stated number of replicas is kept.
        """
        fewest, most = self.device_range
        return most if self.devices is None else max(fewest, min(most, cores))

    def _check_the_devices(self, devices: int | tuple[int, int]) -> None:
        if "data" in self.model_fields_set:
            raise ValueError("has both devices and data; keep devices, from which the number of replicas follows")
        if self.device_range[0] > self.device_range[1]:
            sizes = {axis: getattr(self, axis) for axis in ("tensor", "context", "pipeline", "expert")}
            stated = " x ".join(f"{axis} {size}" for axis, size in sizes.items() if size > 1)
            raise ValueError(
                f"devices is {list(devices) if isinstance(devices, tuple) else devices}, but {stated} needs a multiple "
                f"of {math.prod(sizes.values())} devices; use parallel.devices={self.device_range[0]}, or remove a size"
            )

    @model_validator(mode="after")
    def _can_work(self) -> Self:
        for key, value in (("devices", self.devices), ("data", self.data)):
            if isinstance(value, tuple) and value[0] > value[1]:
                raise ValueError(f"{key} is {list(value)} but means [min, max]; use {sorted(value)}")
        fewest, most = _as_a_range(self.data)
        if self.devices is not None:
            self._check_the_devices(self.devices)
        elif self.replicas[0] > self.replicas[1]:
            raise ValueError(
                f"expert is {self.expert}, so the replicas come in multiples of that, but data is "
                f"{most if fewest == most else [fewest, most]}; use parallel.data={self.replicas[0]}"
            )
        if self.pipeline > 1 and self.zero > 1:
            raise ValueError(
                f"pipeline {self.pipeline} cannot work with zero {self.zero}, which needs each backward pass to follow "
                "its forward pass; use parallel.zero=1"
            )
        return self


class Memory(Section):
    """Settings that save device memory at the cost of time."""

    recompute: Literal["none", "selective", "full"] = "none"
    """`selective` recomputes the outputs of the norms and of SwiGLU. `full` recomputes whole layers, and computes a
    long sample [in tiles](long-context.md#tiles)."""
    offload: bool = False
    """Whether the optimiser is kept in host memory. That needs a `parallel.zero` of 1 or more."""
    offload_activations: bool = False
    """Whether the layers' inputs are kept [in host memory](long-context.md#offloading-activations). All else is then
    recomputed."""

    @property
    def recomputation(self) -> str:
        """The recomputation in effect. Offloading keeps only a layer's input, so all the rest is computed again."""
        return "full" if self.offload_activations else self.recompute
