"""A sparse layer's router as plain data, and the routing that the estimates assume. Imports no torch."""

from __future__ import annotations

import math
from typing import NamedTuple

from packtrain_models.placement import AxisPosition, even_split

# Under expert parallelism, the estimates and the trace give a rank this many times its even share, in every layer.
IMBALANCE = 1.5
ROUTER_LOGITS_REFUSAL = (
    "output_router_logits asks for Transformers' balancing loss, which depends on the micro-batch size; set "
    "model.config.output_router_logits=false, and moe.balance=sample or global for one that does not"
)


class Traffic(NamedTuple):
    """The tokens that expert parallelism moves, for each token of a micro-batch.

    A token travels once to each rank that has any of its experts.
    """

    sent: float  # to all ranks together, this one among them
    received: float  # from all ranks together
    assignments: float  # pairs of a received token and one of this rank's experts


class Router(NamedTuple):
    """The router of one sparse layer, which chooses `chosen` of the layer's `experts` for each token."""

    name: str  # the name of the module that holds the experts
    layer: int
    experts: int
    chosen: int  # for each token
    stored_bias: str | None = None  # the name of the routing bias, if the family's checkpoints have one

    @property
    def bias(self) -> str:
        """The name of the buffer that is added to the scores before the experts are chosen."""
        return self.stored_bias or f"{self.name}.balancing_bias"

    @property
    def excess_load(self) -> str:
        """The name of the buffer with each expert's load in the last iteration, as a multiple of the mean, less one."""
        return f"{self.name}.excess_load"

    def assumed_traffic(self, expert: AxisPosition) -> Traffic:
        """Return the traffic that the estimates assume for the rank at this position of the expert axis."""
        if expert.ranks == 1:
            return Traffic(1, 1, self.chosen)

        def share_of_tokens(rank: int) -> float:
            elsewhere = self.experts - len(even_split(self.experts, expert.ranks, rank))
            return 1 - math.comb(elsewhere, self.chosen) / math.comb(self.experts, self.chosen)

        held = len(even_split(self.experts, *expert))
        return Traffic(
            sent=sum(map(share_of_tokens, range(expert.ranks))),
            received=expert.ranks * min(IMBALANCE * share_of_tokens(expert.rank), 1),
            assignments=expert.ranks * min(IMBALANCE * self.chosen * held / self.experts, self.chosen, held),
        )
