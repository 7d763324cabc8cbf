"""Deciding which calls the ranks get, so that each step is applied once whatever happens to them.

A step counts from when its record arrives, and only a recorded state is ever restored. So new ranks first train the
stored rows of the steps that count and that their state lacks, and then get every request that is still unanswered.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Generic, NamedTuple, Protocol, TypeVar

CALLS_AT_ONCE = 2  # so that the next one is at hand when the ranks have finished the last


class _Request(Protocol):
    @property
    def trains(self) -> bool: ...


RequestT = TypeVar("RequestT", bound=_Request)


class DispatchedCall(NamedTuple, Generic[RequestT]):
    number: int
    iteration: int | None  # that it trains
    request: RequestT | None  # None for a step whose rows are stored


class Dispatcher(Generic[RequestT]):
    def __init__(self, counted: int, to_replay: int = 0) -> None:
        """`counted` is the last step that counts, and `to_replay` the last that another run has stored for this one."""
        self.counted = counted
        self.open: dict[int, DispatchedCall[RequestT]] = {}  # by number, those that the present ranks have not finished
        self._to_replay = to_replay
        self._numbers = itertools.count(1)
        self._position = self._last = 0  # where the ranks will be after those calls, and where they end by themselves

    def begin(self, restored: int, last: int) -> None:
        """Start on new ranks, which have the state after iteration `restored` and end by themselves after `last`."""
        self.open = {}
        self._position = restored
        self._last = last

    def pause(self) -> None:
        """Issue no further calls, since the ranks are ending. What they still finish counts."""
        self._last = self._position

    def issue(self, requests: Sequence[RequestT]) -> list[DispatchedCall[RequestT]]:
        """Return the calls that the ranks can take next. `requests` are all unanswered ones, the oldest first."""
        calls = []
        while len(self.open) < CALLS_AT_ONCE and self._position < self._last and (call := self._next(requests)):
            self._position = call.iteration or self._position
            self.open[call.number] = call
            calls.append(call)
        return calls

    def _next(self, requests: Sequence[RequestT]) -> DispatchedCall[RequestT] | None:
        if self._position < max(self.counted, self._to_replay):
            return DispatchedCall(next(self._numbers), self._position + 1, None)
        asked = [call.request for call in self.open.values() if call.request]
        request = next((each for each in requests if each not in asked), None)
        # A new step goes alone, since a request beside it that had to be repeated would meet other weights.
        if request is None or (self.open and any(each.trains for each in (request, *asked))):
            return None
        return DispatchedCall(next(self._numbers), self._position + 1 if request.trains else None, request)

    def recorded(self, iteration: int) -> list[DispatchedCall[RequestT]]:
        """Note that the run's records have reached this iteration, and return the steps that count from now on."""
        done = [call for call in self.open.values() if call.iteration and call.iteration <= iteration]
        new = [call for call in done if call.iteration and call.iteration > self.counted]
        for call in done:
            del self.open[call.number]
            self.counted = max(self.counted, call.iteration or 0)
        return new

    def close(self, number: int) -> None:
        """Close a call that trains nothing. If its request is still unanswered, it is issued again."""
        self.open.pop(number, None)
