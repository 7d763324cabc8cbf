"""The queue of jobs, and the rules by which samplers and training steps take turns.

A step has a *turn*. Within it no sampler loads weights, and a sampler generates only if it has a device of its own and
its weights will be at most `max_staleness` steps old when the step is done. Outside a turn, a sampler loads the newest
weights before it generates. Jobs that came before a step get their sampler first, so neither side starves the other.
"""

from __future__ import annotations

import contextlib
import enum
import itertools
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from packtrain.errors import RunError
from packtrain.sampling.jobs import Answer, Job

MOST_ANSWERS_AT_ONCE = 2048  # that one sampler is given
_QUIET_SECONDS = 0.01  # without a new job, before a batch is formed
_LONGEST_GATHERING = 0.1


class Sampled(NamedTuple):
    answers: list[Answer]
    iteration: int  # after which the weights were as they were


class SamplerHandle(Protocol):
    """The queue's end of one sampler. Each method blocks, and raises if the sampler is lost."""

    is_shared: bool  # whether it is on the ranks' devices

    def load(self) -> int | None:
        """Take the ranks' present weights and return their iteration, or None if the ranks were lost meanwhile."""

    def generate(self, jobs: Sequence[Job]) -> list[list[Answer]]: ...

    def sleep(self) -> None: ...


class _Action(enum.Enum):
    LOAD = enum.auto()
    GENERATE = enum.auto()
    SLEEP = enum.auto()


_WANTING_JOBS = _Action.LOAD, _Action.GENERATE


class _Waiting(NamedTuple):
    job: Job
    number: int  # in the order of arrival
    oldest: int  # the earliest iteration whose weights may answer it
    result: Future[Sampled]


@dataclass(eq=False)
class _Served:
    """What the queue knows of one sampler."""

    is_shared: bool
    held: int = -1  # the iteration of its weights; -1 while it has none that are whole
    action: _Action | None = None
    is_awake: bool = False
    batch: list[_Waiting] = field(default_factory=list)


@dataclass
class _Turn:
    jobs_before: int
    oldest: int  # the earliest iteration whose weights may generate during it
    expects_jobs: bool  # whether idle samplers should load before it, so that they can generate during it
    has_begun: bool = False


class SamplingQueue:
    def __init__(self, iteration: Callable[[], int]) -> None:
        """`iteration` returns the last step that counts."""
        self._iteration = iteration
        self._changed = threading.Condition()
        self._one_turn = threading.Lock()
        self._waiting = deque[_Waiting]()
        self._samplers: dict[SamplerHandle, _Served] = {}
        self._retired = set[SamplerHandle]()
        self._turn: _Turn | None = None
        self._submitted = self._submitted_at_last_turn = 0
        self._submitted_at = 0.0
        self._error: BaseException | None = None
        self.is_used = threading.Event()  # set by the first job

    @property
    def has_waiting_jobs(self) -> bool:
        return bool(self._waiting)

    @property
    def has_shared_samplers(self) -> bool:
        return any(each.is_shared for each in list(self._samplers))

    def submit(self, jobs: Sequence[Job]) -> list[Future[Sampled]]:
        with self._changed:
            if self._error:
                raise RunError(str(self._error)) from self._error
            oldest = 0 if self._turn else self._iteration()
            added = [_Waiting(job, number, oldest, Future()) for number, job in enumerate(jobs, self._submitted)]
            self._waiting += added
            self._submitted += len(added)
            self._submitted_at = time.monotonic()
            self._changed.notify_all()
        self.is_used.set()
        return [each.result for each in added]

    def fail_the_waiting(self, error: BaseException, for_good: bool = False) -> None:
        """Fail the jobs that no sampler has taken. With `for_good`, all later ones fail too."""
        with self._changed:
            self._error = self._error or (error if for_good else None)
            while self._waiting:
                self._waiting.pop().result.set_exception(error)
            self._changed.notify_all()

    @contextlib.contextmanager
    def turn(self, max_staleness: int | None) -> Iterator[None]:
        """Hold the ranks for a step, or with None for other work that needs their memory or moves their weights."""
        with self._one_turn:
            try:
                with self._changed:
                    oldest = self._iteration() + (0 if max_staleness is None else 1 - max_staleness)
                    is_sampling = self._submitted > self._submitted_at_last_turn
                    self._turn = turn = _Turn(self._submitted, max(oldest, 0), bool(max_staleness) and is_sampling)
                    if max_staleness is not None:
                        self._submitted_at_last_turn = self._submitted
                    self._changed.notify_all()
                    self._changed.wait_for(lambda: not any(map(self._holds_up_the_turn, self._samplers.values())))
                    turn.has_begun = True
                yield
            finally:
                with self._changed:
                    self._turn = None
                    self._changed.notify_all()

    def _may_overlap(self, sampler: _Served) -> bool:
        return not sampler.is_shared and self._turn is not None and sampler.held >= self._turn.oldest

    def _holds_up_the_turn(self, sampler: _Served) -> bool:
        action = sampler.action or self._next_action(sampler)
        return action is not None and not (action == _Action.GENERATE and self._may_overlap(sampler))

    def _jobs_for(self, sampler: _Served) -> Iterator[_Waiting]:
        """Yield the waiting jobs that the sampler may take now, with the weights that it has."""
        turn = self._turn
        now = self._iteration()
        if turn and self._may_overlap(sampler):
            return itertools.takewhile(lambda each: min(each.oldest, now) <= sampler.held, self._waiting)
        if sampler.held < now or (turn and turn.has_begun):
            return iter(())
        return itertools.takewhile(lambda each: not turn or each.number < turn.jobs_before, self._waiting)

    def _next_action(self, sampler: _Served) -> _Action | None:
        turn = self._turn
        if not (turn and turn.has_begun) and sampler.held < self._iteration():
            has_a_job = bool(self._waiting) and (not turn or self._waiting[0].number < turn.jobs_before)
            could_overlap = turn and turn.expects_jobs and not sampler.is_shared and not self._may_overlap(sampler)
            if has_a_job or could_overlap:
                return _Action.LOAD
        if next(self._jobs_for(sampler), None):
            return _Action.GENERATE
        return _Action.SLEEP if turn and sampler.is_shared and sampler.is_awake else None

    def serve(self, handle: SamplerHandle, has_generated: Callable[[], None] = lambda: None) -> None:
        """Give a sampler jobs until it is retired. If it raises, its jobs go back to the front of the queue."""
        sampler = _Served(handle.is_shared)
        with self._changed:
            self._samplers[handle] = sampler
        try:
            while action := self._wait_for_work(handle, sampler):
                if action == _Action.LOAD:
                    sampler.held = -1
                    sampler.held = -1 if (loaded := handle.load()) is None else loaded
                elif action == _Action.SLEEP:
                    handle.sleep()
                else:
                    answers = handle.generate([each.job for each in sampler.batch])
                    batch, sampler.batch = sampler.batch, []
                    for waiting, its_answers in zip(batch, answers, strict=True):
                        waiting.result.set_result(Sampled(its_answers, sampler.held))
                    has_generated()
                sampler.is_awake = action != _Action.SLEEP
        finally:
            with self._changed:
                del self._samplers[handle]
                self._retired.discard(handle)
                self._waiting = deque(sorted([*sampler.batch, *self._waiting], key=lambda each: each.number))
                self._changed.notify_all()
            if self._error:
                self.fail_the_waiting(self._error)

    def retire(self, handle: SamplerHandle) -> None:
        """Have `serve` return once the sampler has finished what it is doing."""
        with self._changed:
            self._retired.add(handle)
            self._changed.notify_all()

    def _wait_for_work(self, handle: SamplerHandle, sampler: _Served) -> _Action | None:
        with self._changed:
            sampler.action = None
            self._changed.notify_all()
            gathering_until = math.inf
            while handle not in self._retired:
                action = self._next_action(sampler)
                now = time.monotonic()
                # The threads of episodes call within moments of each other, and their jobs should share a batch.
                gathering_until = min(gathering_until, now + _LONGEST_GATHERING) if action else math.inf
                pause = min(self._submitted_at + _QUIET_SECONDS, gathering_until) - now
                if action is None or (action == _Action.GENERATE and pause > 0):
                    self._changed.wait(pause if action else None)
                    continue
                sampler.batch = self._take_a_batch(sampler) if action == _Action.GENERATE else []
                sampler.action = action
                self._changed.notify_all()
                return action
        return None

    def _take_a_batch(self, sampler: _Served) -> list[_Waiting]:
        """Take this sampler's even share of the jobs, counting the other samplers that are about to want some."""
        wanting = sum(
            each.action == _Action.LOAD or (not each.action and self._next_action(each) in _WANTING_JOBS)
            for each in self._samplers.values()
        )
        sizes = [len(each.job.seeds) for each in self._jobs_for(sampler)]
        share = min(sum(sizes) / wanting, MOST_ANSWERS_AT_ONCE)
        count = sum(before < share for before in itertools.accumulate(sizes[:-1], initial=0))
        return [self._waiting.popleft() for _ in range(count)]
