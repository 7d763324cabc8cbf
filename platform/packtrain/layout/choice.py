"""What is chosen for a set of devices: a layout with its settings, and the recipe that results."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from packtrain.layout.ranks import Layout
from packtrain.recipe.layout import Memory, Parallel
from packtrain.recipe.phases import Phase
from packtrain.recipe.recipe import Recipe


class Candidate(NamedTuple):
    """One way to run a phase: a layout, with a value for every other key that the run may choose."""

    layout: Layout
    zero: int = 1
    sequence: bool = False
    recompute: str = "none"
    offload: bool = False
    offload_activations: bool = False
    micro_size: int = 1

    @classmethod
    def as_stated(cls, recipe: Recipe, layout: Layout, micro_size: int) -> Candidate:
        """Return the recipe's own settings at this layout."""
        parallel = recipe.parallel
        return cls(layout, parallel.zero, parallel.sequence, **dict(recipe.memory), micro_size=micro_size)

    def sections(self, recipe: Recipe) -> dict[str, Any]:
        """Return the recipe's `parallel` and `memory` sections with these settings, and without `devices`."""
        parallel = {**self.layout, "devices": None, "zero": self.zero, "sequence": self.sequence}
        memory = {key: getattr(self, key) for key in Memory.model_fields}
        return {
            "parallel": recipe.parallel.model_copy(update=parallel),
            "memory": recipe.memory.model_copy(update=memory),
        }

    def __str__(self) -> str:
        words = [str(self.layout), f"ZeRO-{self.zero}", f"micro-batch {self.micro_size}"]
        words += ["sequence parallelism"] * (self.sequence and self.layout.tensor > 1)
        words += [f"{self.recompute} recomputation"] * (self.recompute != "none")
        words += ["optimiser offload"] * self.offload + ["activation offload"] * self.offload_activations
        return ", ".join(words)


class BatchShape(NamedTuple):
    """The size of a phase's global batch. Phases of one shape get the same micro-batch size."""

    samples: int
    seq_len: int

    @classmethod
    def of(cls, phase: Recipe) -> BatchShape:
        return cls(phase.batch.global_size, phase.data.seq_len)


class TimeParts(NamedTuple):
    """An iteration's predicted seconds, in the parts that measured times correct separately."""

    computing: float  # with the pipeline's bubble and the optimiser's step
    within_replicas: float  # tensor-parallel, context-parallel and expert-parallel communication
    between_replicas: float  # data-parallel communication, and that between pipeline stages


@dataclass(frozen=True)
class LayoutChoice:
    """A layout with all of its settings. Two choices are equal if their ranks would run alike."""

    layout: Layout
    parallel: Parallel
    memory: Memory
    # What `batch.micro_size: auto` comes to. A shape that is not listed is left to the rule in `layout/memory.py`.
    micro_sizes: tuple[tuple[BatchShape, int], ...]
    # The rest describes the phase that the choice was made in.
    candidate: Candidate = field(compare=False)
    shape: BatchShape = field(compare=False)
    deferred: int = field(compare=False)  # the pipeline schedule's `most_deferred`
    parts: TimeParts = field(compare=False)  # before any correction
    seconds: float = field(compare=False)  # for an iteration, corrected by what the run has measured
    needed_bytes: int = field(compare=False)  # on the fullest rank
    reason: str = field(compare=False)
    needed_is_a_bound: bool = field(default=False, compare=False)  # a plainly small model gets no estimate

    @property
    def micro_size(self) -> int:
        return self.candidate.micro_size

    def applied_to(self, recipe: Recipe) -> Recipe:
        """Return the recipe that the ranks get. Like `Recipe.with_layout_of`, it has this layout in every phase."""
        concrete = recipe.with_layout_of(1).model_copy(update={"parallel": self.parallel, "memory": self.memory})
        if not (chosen := dict(self.micro_sizes)):
            return concrete

        def micro_size(start: int) -> int | str:
            phase = recipe.at(start)
            stated = phase.batch.micro_size
            return chosen.get(BatchShape.of(phase), stated) if stated == "auto" else stated

        phases = tuple(
            Phase(start=each.start, set=each.set | {"batch.micro_size": micro_size(each.start)})
            for each in concrete.phases
        )
        batch = recipe.batch.model_copy(update={"micro_size": micro_size(1)})
        return concrete.model_copy(update={"batch": batch, "phases": phases})
