"""Supplying the ranks with the steps that they cannot read themselves, as `elastic/dispatch.py` decides.

The control loop handles only references. A second thread reads the stored rows, deals them, and waits for Ray's object
store.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import ray
from ray.exceptions import GetTimeoutError, RayError

from packtrain.cluster.channel import Channel
from packtrain.cluster.object_store import FULL_STORE, STORE_IS_FULL
from packtrain.cluster.orders import Answered, CallOrder
from packtrain.data.steps.rows import StepRows
from packtrain.driver.requests import Request, Requests, ScoreRequest, StepRequest
from packtrain.driver.tasks import ScoringCall, training_tasks
from packtrain.elastic.dispatch import DispatchedCall, Dispatcher
from packtrain.elastic.events import CallsSeen
from packtrain.errors import RunError
from packtrain.metrics.fields import REPLICA_SPEEDS
from packtrain.metrics.rank_figures import with_ranks
from packtrain.node.calls import RankAnswer, RankTask, SaveCheckpoint
from packtrain.node.launch import Launch, LayoutPlan
from packtrain.runs.recorder import Recorder
from packtrain.runs.records.steps import StoredStepLog
from packtrain.storage.retries import is_transient

_FETCH_SECONDS = 1.0  # between two looks at whether an answer's ranks are still the present ones
_LONGEST_FETCH_SECONDS = 8.0  # a fetch that runs out of time starts again, so a slow one gets longer each time


class _Prepared(NamedTuple):
    tasks: tuple[Any, ...]  # references
    result_of: Callable[[Sequence[RankAnswer]], Any]


@dataclass
class _OpenCall:
    """A call that the ranks have not finished."""

    prepared: Future[_Prepared]
    is_ordered: bool = False
    answers: dict[tuple[int, ...], Any] = field(default_factory=dict)  # by a group's ranks, a reference
    result: Future[Any] | None = None


class StepSupply(Protocol):
    """The driver's end of the step source. The control loop tells it what happens to the ranks."""

    def begin(self, launch: Launch) -> None:
        """Start on a new generation of ranks."""

    def pause(self) -> None:
        """Give the ranks no further calls, since they are ending."""

    def add(self, answered: Answered) -> None:
        """Take a rank group's answer to a call."""

    def count_the_recorded(self) -> None:
        """Count each step whose metrics record has arrived."""

    def poll(self, ranks_are_ready: bool) -> Iterator[CallsSeen]:
        """Pass on new requests and finished answers, and yield whatever the controller must know of them."""

    def close(self) -> None:
        """Stop all work in the background."""


def step_supply(recorder: Recorder, requests: Requests, channel: Channel) -> StepSupply:
    """Return the supply for the run's step source."""
    steps = recorder.steps
    return CallSupply(recorder, steps, requests, channel) if isinstance(steps, StoredStepLog) else CorpusSupply()


class CorpusSupply:
    """Supplies nothing, since each rank reads its own samples of the corpus."""

    def begin(self, launch: Launch) -> None: ...

    def pause(self) -> None: ...

    def add(self, answered: Answered) -> None: ...

    def count_the_recorded(self) -> None: ...

    def poll(self, ranks_are_ready: bool) -> Iterator[CallsSeen]:
        return iter(())

    def close(self) -> None: ...


class CallSupply:
    """Sends the ranks a call for each stored step that their state lacks, and then one for each request."""

    def __init__(self, recorder: Recorder, steps: StoredStepLog, requests: Requests, channel: Channel) -> None:
        self._recorder = recorder
        self._steps = steps
        self._requests = requests
        self._channel = channel
        self._dispatcher = Dispatcher[Request](steps.counted, steps.to_replay)
        self._thread = ThreadPoolExecutor(1)
        self._open: dict[int, _OpenCall] = {}
        self._superseded = threading.Event()  # set once the ranks that the thread works for are gone
        self._takes_calls = False
        self._polled_at = time.monotonic()
        requests.prepared = recorder.prepared
        requests.iteration = steps.counted
        requests.wake_with(channel.wake)

    def close(self) -> None:
        self._requests.wake_with(None)
        self._requests.ranks_are_ready = False
        self._record_events()
        self._superseded.set()
        self._thread.shutdown(cancel_futures=True)

    def begin(self, launch: Launch) -> None:
        self._superseded.set()
        self._superseded = threading.Event()
        self._plan = launch.plan
        self._record_before_these_ranks = self._recorder.iterations.latest
        self._requests.precision = launch.plan.run.precision
        self._dispatcher.begin(launch.generation.first_iteration - 1, launch.plan.run.last_iteration)
        self._open = {}
        self._takes_calls = True

    def pause(self) -> None:
        self._dispatcher.pause()
        self._takes_calls = False

    def add(self, answered: Answered) -> None:
        if (call := self._open.get(answered.number)) and call.result is None:
            call.answers[answered.ranks] = answered.answers
            if sum(map(len, call.answers)) == self._plan.layout.world_size:
                call.result = self._in_the_thread(self._result, call, self._superseded)

    def count_the_recorded(self) -> None:
        for call in self._dispatcher.recorded(self._recorder.iterations.last):
            self._count(call)
        # The ranks measure their speeds, and later calls are dealt by them.
        record = self._recorder.iterations.latest
        if record and record is not self._record_before_these_ranks:
            self._plan = replace(self._plan, replica_speeds=tuple(record.get(REPLICA_SPEEDS, ())))

    def poll(self, ranks_are_ready: bool) -> Iterator[CallsSeen]:
        self._requests.ranks_are_ready = ranks_are_ready
        self._count_the_wait(ranks_are_ready)
        self._record_events()
        for number, each in self._open.items():
            if each.result and each.result.done() and not self._awaits_its_manifest(number, each.result):
                self._answer(number, each.result)
        # First, since the user's thread sets it after its last request.
        has_ended = self._requests.has_ended and not self._requests.stop
        waiting = self._requests.waiting()
        self._open = {number: self._open[number] for number in self._dispatcher.open}
        for call in self._dispatcher.issue(waiting):
            self._issue(call)
        self._order()
        self._steps.has_ended = has_ended and not waiting
        yield CallsSeen(not self._open, self._steps.counted if self._steps.has_ended else None)

    def _record_events(self) -> None:
        while self._requests.events:
            event, text, details = self._requests.events.popleft()
            self._recorder.events.add(event, text, **details)

    def _awaits_its_manifest(self, number: int, result: Future[Any]) -> bool:
        """Return whether this is a call for a checkpoint whose shards are written, and which is not committed yet."""
        call = self._dispatcher.open.get(number)
        if not (call and call.request and isinstance(call.request.asked, SaveCheckpoint)) or result.exception():
            return False
        return self._recorder.checkpoints.iteration < result.result()[0].iteration

    def _count_the_wait(self, ranks_are_ready: bool) -> None:
        before = self._polled_at
        self._polled_at = time.monotonic()
        if ranks_are_ready and self._takes_calls and not any(call.iteration for call in self._dispatcher.open.values()):
            self._recorder.waited_for_a_step(self._polled_at - before)

    def _in_the_thread(self, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        future = self._thread.submit(function, *arguments)
        future.add_done_callback(lambda _: self._requests.wake())
        return future

    def _issue(self, call: DispatchedCall[Request]) -> None:
        asked = call.request and call.request.asked
        if isinstance(asked, StepRequest) and call.iteration:
            self._steps.add(call.iteration, asked.rows)
            for note in asked.notes:
                self._recorder.events.add_once("rows_note", f"rows: {note}", cause=note)
        prepared = self._in_the_thread(self._prepare, call, self._plan, self._steps.counted + 1, self._superseded)
        self._open[call.number] = _OpenCall(prepared)

    def _order(self) -> None:
        for each in self._open.values() if self._takes_calls else ():
            if not each.prepared.done():
                break
            each.is_ordered = True
        ordered = ((number, each) for number, each in self._open.items() if each.is_ordered)
        self._channel.order(calls=tuple(CallOrder(number, each.prepared.result().tasks) for number, each in ordered))

    def _count(self, call: DispatchedCall[Request]) -> None:
        requests = self._requests
        iteration = call.iteration or 0
        record = self._recorder.iterations.latest  # a new step goes alone

        def when_stored() -> None:
            requests.iteration = iteration
            if call.request and record:
                requests.answer(call.request, with_ranks(record))

        if call.request:
            requests.take(call.request)
        self._steps.count(iteration, self._recorder.checkpoints.trusted, when_stored)

    def _answer(self, number: int, result: Future[Any]) -> None:
        """Close a call, and pass its result to its request. An answer lost with its node is asked for again."""
        request = self._dispatcher.open[number].request
        self._dispatcher.close(number)
        if request and not isinstance(result.exception(), RayError):
            self._requests.take(request)
            self._requests.answer(request, result.result())

    # On the second thread.

    def _prepare(
        self, call: DispatchedCall[Request], plan: LayoutPlan, following: int, superseded: threading.Event
    ) -> _Prepared:
        asked = call.request and call.request.asked
        tasks: Sequence[RankTask] = ()
        result_of: Callable[[Sequence[RankAnswer]], Any] = list
        if call.iteration:
            rows = asked.rows if isinstance(asked, StepRequest) else self._stored_rows(call.iteration, plan, superseded)
            tasks = training_tasks(rows, plan, call.iteration) if rows else ()
        elif isinstance(asked, ScoreRequest):
            scoring = ScoringCall(asked, plan, following)
            tasks = scoring.tasks()
            result_of = scoring.result
        elif asked and not isinstance(asked, StepRequest):
            tasks = [asked]
        try:
            return _Prepared(tuple(map(ray.put, tasks)), result_of)
        except STORE_IS_FULL:
            raise RunError(FULL_STORE.format("the rows")) from None

    def _stored_rows(self, step: int, plan: LayoutPlan, superseded: threading.Event) -> StepRows | None:
        patience = plan.run.recipe.checkpoint.storage_timeout
        deadline = time.monotonic() + patience
        while not superseded.is_set():
            try:
                return self._steps.rows(step)
            except OSError as error:
                if not is_transient(error) or time.monotonic() > deadline:
                    raise RunError(f"step {step} cannot be read ({error}); once it can, the run continues") from None
            superseded.wait(1)
        return None

    def _result(self, call: _OpenCall, superseded: threading.Event) -> Any:
        references = list(call.answers.values())
        patience = _FETCH_SECONDS
        while not superseded.is_set():
            try:  # `ray.wait` would wait for ever for an object that this node has no room for
                groups = ray.get(references, timeout=patience)
            except GetTimeoutError:
                patience = min(2 * patience, _LONGEST_FETCH_SECONDS)
                continue
            except STORE_IS_FULL:
                raise RunError(FULL_STORE.format("the ranks' answer")) from None
            return call.prepared.result().result_of([answer for group in groups for answer in group])
        return None
