"""Setting aside a node that keeps failing or stays slow, and letting it back after a wait that grows."""

from __future__ import annotations

from dataclasses import dataclass, replace

MAX_FAULTS = 3
FORGIVEN_AFTER = 1800.0  # seconds of good conduct, after which a node's faults no longer count
FIRST_WAIT = 60.0
LONGEST_WAIT = 4 * 3600.0
_WAIT_GROWTH = 4

STRAGGLER_SECONDS = 30.0  # how long a node must stay slow
WORTH_A_RESIZE = 0.9  # of the iteration's time with it


@dataclass(frozen=True)
class NodeConduct:
    """One node's record of faults, and of the times that it was set aside."""

    faults: tuple[int, ...] = ()  # for each recent one, the furthest iteration that the run had reached
    last_fault_at: float = 0.0
    times_set_aside: int = 0
    aside_until: float = 0.0

    def _remembered(self, now: float) -> NodeConduct:
        return NodeConduct() if now - max(self.last_fault_at, self.aside_until) > FORGIVEN_AFTER else self

    def is_suspect(self, now: float) -> bool:
        """Return whether the node has been set aside, and not yet forgiven."""
        return self._remembered(now).times_set_aside > 0

    def after_fault(self, now: float, furthest: int) -> NodeConduct:
        earlier = self._remembered(now)
        return replace(earlier, faults=(*earlier.faults, furthest)[-MAX_FAULTS:], last_fault_at=now)

    @property
    def keeps_failing(self) -> bool:
        """Whether the node has reached the limit of faults.

        They are kept while it is set aside, so after its return one more is enough.
        """
        return len(self.faults) == MAX_FAULTS

    @property
    def blocks_progress(self) -> bool:
        return self.keeps_failing and self.faults[0] == self.faults[-1]

    def set_aside(self, now: float) -> NodeConduct:
        earlier = self._remembered(now)
        wait = min(FIRST_WAIT * _WAIT_GROWTH ** min(earlier.times_set_aside, 16), LONGEST_WAIT)
        return replace(earlier, times_set_aside=earlier.times_set_aside + 1, aside_until=now + wait)


def is_faster_without(global_size: int, replicas: int, replicas_without: int, slowdown: float) -> bool:
    """Return whether dropping a slow node speeds the run up enough to be worth a resize.

    An iteration takes as long as the largest share of the batch. `slowdown` is how many times longer it takes with the
    node than with equal shares at the usual speed, although the node's replica has already been dealt fewer rows.
    """
    return -(-global_size // replicas_without) < WORTH_A_RESIZE * slowdown * -(-global_size // replicas)
