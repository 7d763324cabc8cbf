"""Where the rank groups are, and what they report of themselves."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from packtrain.node.messages import Failure, FailureKind, Heartbeat

NO_ROOM = "a rank group did not start, since its node had no room for it"

GroupState = Literal["idle", "starting", "running", "finished", "stopping"]


@dataclass(frozen=True)
class RankStatus:
    pid: int
    heartbeat: Heartbeat | None = None
    silent_s: float = 0.0
    stopped: bool = False  # by a signal or a debugger


@dataclass(frozen=True)
class GroupStatus:
    number: int  # a driver numbers its rank groups from 1, in the order in which it starts them
    node: str
    pid: int = 0
    store: tuple[str, int] = ("", 0)  # where the next generation meets, if this is the first group
    interface: str | None = None
    gpus: tuple[str, ...] = ()
    is_warm: bool = False  # whether its processes have done all that needs no other rank
    generation: int = 0  # the last one that it was told of
    state: GroupState = "idle"
    ranks: dict[int, RankStatus] = field(default_factory=dict)
    replicated: int = 0  # its newest iteration whose snapshots no longer depend on its ranks
    silent_s: float = 0.0  # since the aggregator heard from it

    @property
    def condition(self) -> tuple[int, GroupState, bool]:
        """The part of the status whose change the driver must hear of at once."""
        return self.generation, self.state, self.is_warm


def unanswering_group(number: int, node: str, seconds: float) -> Failure:
    """Return the failure of a rank group that has been silent for this long."""
    return Failure(FailureKind.GROUP, None, f"rank group {number} has not answered for {seconds:.0f} s", node=node)
