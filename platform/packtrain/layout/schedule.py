"""The pipeline's schedule: 1F1B, with the weights' gradients deferred into the bubble as in ZB-H1.

A stage sends its input's gradient back before it computes its weights' gradients. During its last forward passes it
does not compute them at all, so that the stages before it get their last gradients sooner. It catches up while those
stages finish, when it would otherwise be idle. Each micro-batch that waits keeps the factors of its products in memory.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass


@dataclass(frozen=True)
class StageSchedule:
    """Describes the order of one stage's passes, in turns.

    A turn is a forward pass and then a backward pass. The warm-up turns have no backward pass, and the cool-down turns
    no forward pass.
    """

    stage: int
    stages: int
    micro_batches: int
    most_deferred: int = 0  # micro-batches whose weight gradients may wait at once on any stage; 0 is plain 1F1B

    @property
    def lead(self) -> int:
        """The stage makes this many warm-up turns before its first backward pass."""
        return min(self.stages - 1 - self.stage, self.micro_batches)

    @property
    def deferred(self) -> int:
        """At most this many micro-batches wait on this stage. No stage waits for the first, so that defers nothing."""
        return min(self.stage + 1, self.most_deferred, self.micro_batches) if self.stage else 0

    def may_wait(self, turn: int) -> int:
        """Return how many earlier micro-batches may still lack their weight gradients when this turn begins."""
        return max(min(turn - (self.micro_batches - self.deferred), self.deferred - 1), 0)

    def fullest_turns(self) -> Iterator[tuple[int, int, int]]:
        """Yield the turns that may need the most memory.

        Each is three numbers: the micro-batch of its backward pass, how many earlier ones wait for their weight
        gradients, and how many later ones have made their forward pass.
        """
        last = self.micro_batches - 1
        for turn in {self.lead, last - 1, last, self.lead + self.deferred - 1, self.lead + self.deferred}:
            if 0 <= (back := turn - self.lead) <= last:
                yield back, min(self.may_wait(turn), back), min(turn, last) - back
