"""What the user's own loop, the loop of rollouts and the samplers ask of the driver, from their own threads."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, wait
from dataclasses import dataclass, field
from typing import Any

from packtrain.data.steps.rows import StepRows
from packtrain.errors import RunError
from packtrain.node.calls import PlainTask
from packtrain.preparation.prepared_run import PreparedRun
from packtrain.sampling.turns import SamplingQueue

_PATIENCE_SECONDS = 0.1


@dataclass(frozen=True)
class StepRequest:
    """A request to train one step. Its result is the iteration's record."""

    rows: StepRows
    notes: tuple[str, ...] = ()  # on how the rows were read


@dataclass(frozen=True)
class ScoreRequest:
    """A request to score rows. Its result has each token's log-probability, or 0 for one that is not trained."""

    rows: StepRows
    temperature: float
    initial: bool


@dataclass(eq=False)
class Request:
    """A request with the future for its result. The result of a plain task is every rank's `RankAnswer`."""

    asked: StepRequest | ScoreRequest | PlainTask
    result: Future[Any] = field(default_factory=Future)

    @property
    def trains(self) -> bool:
        return isinstance(self.asked, StepRequest)


class Requests:
    prepared: PreparedRun  # these two are there once any request has been answered
    precision: str

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waiting: list[Request] = []
        self._unanswered: set[Request] = set()
        self._error: BaseException | None = None
        self._wake: Callable[[], None] | None = None
        self.iteration = 0  # the last step that counts
        self.has_ended = False  # whether the loop will ask for no more
        self.stop: str | None = None  # why it does not wait for its last step's checkpoint
        self.ranks_are_ready = False
        self.sampling = SamplingQueue(lambda: self.iteration)
        self.events = deque[tuple[str, str | None, dict[str, Any]]]()  # that the driver has yet to record

    def ask(self, asked: StepRequest | ScoreRequest | PlainTask) -> Future[Any]:
        request = Request(asked)
        with self._lock:
            if self._error:
                raise RunError(str(self._error)) from self._error
            self._waiting.append(request)
            self._unanswered.add(request)
        self.wake()
        return request.result

    def ask_until(self, asked: ScoreRequest | PlainTask, given_up: threading.Event) -> Any:
        """Return the request's result, or raise `CancelledError` once `given_up` is set."""
        result = self.ask(asked)
        while not wait([result], _PATIENCE_SECONDS).done:
            if given_up.is_set():
                raise CancelledError
        return result.result()

    @property
    def has_failed(self) -> bool:
        return self._error is not None

    def tell(self, event: str, text: str | None, **details: Any) -> None:
        """Have the driver record an event, and log its text."""
        self.events.append((event, text, details))

    def wake(self) -> None:
        with self._lock:
            if self._wake:
                self._wake()

    # For the driver.

    def wake_with(self, wake: Callable[[], None] | None) -> None:
        with self._lock:
            self._wake = wake

    def waiting(self) -> list[Request]:
        with self._lock:
            return list(self._waiting)

    def take(self, request: Request) -> None:
        """Take a request off the waiting list, once the ranks have done their part of it."""
        with self._lock:
            self._waiting.remove(request)

    def answer(self, request: Request, result: Any) -> None:
        with self._lock:
            if request in self._unanswered:
                self._unanswered.remove(request)
                request.result.set_result(result)

    def fail(self, error: BaseException) -> None:
        """Fail every unanswered request with this error, and all later ones too."""
        with self._lock:
            self._error = error
            while self._unanswered:
                self._unanswered.pop().result.set_exception(error)
        self.sampling.fail_the_waiting(error, for_good=True)
