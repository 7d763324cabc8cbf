"""How often a rank can afford a snapshot. Pure arithmetic."""

from __future__ import annotations

import math

_CREDIT_CAP_SECONDS = 5.0  # the cap on unused snapshot budget
_NOTICEABLE_SECONDS = 1.0  # a shorter transfer's effect on the collectives is lost in their noise


class SnapshotBudget:
    """Earns a share of the wall time, and pays for the time that snapshots take from training."""

    def __init__(self, share: float, now: float) -> None:
        self._share = share
        self._credit = 0.0
        self._earned_until = now
        self._undisturbed = math.inf  # an iteration's wait for other ranks while no snapshot travels
        self._delay = self._transfer = 0.0

    def allows(self, now: float) -> bool:
        """Add the credit earned until `now`, and return whether all earlier snapshots are paid for."""
        self._credit = min(self._credit + self._share * (now - self._earned_until), _CREDIT_CAP_SECONDS)
        self._earned_until = now
        return self._share > 0 and self._credit >= 0

    def charge(self, seconds: float) -> None:
        self._credit -= seconds

    def transferred(self, seconds: float) -> None:
        """Note that a snapshot's second copy has arrived on another node, after this many seconds."""
        self._transfer += seconds

    def saw_iteration(self, communication_seconds: float, transferring: bool) -> None:
        """Charge for an iteration's longer waits while a second copy shares the network with the gradients."""
        if not transferring and not self._transfer:
            self._undisturbed = communication_seconds
            return
        self._undisturbed = min(self._undisturbed, communication_seconds)
        self._delay += communication_seconds - self._undisturbed
        if self._transfer:
            if self._transfer > _NOTICEABLE_SECONDS:
                self.charge(min(self._delay, self._transfer))
            self._delay = self._transfer = 0.0
