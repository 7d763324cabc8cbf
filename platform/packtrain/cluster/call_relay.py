"""A rank group's part in the driver's calls: tasks come from Ray's object store, and answers go there."""

from __future__ import annotations

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import ray
from ray.exceptions import RayError

from packtrain.cluster.object_store import FULL_STORE, STORE_IS_FULL
from packtrain.cluster.orders import Answered, Orders
from packtrain.node.calls import HeldTask, RankAnswer
from packtrain.node.launch import Launch
from packtrain.node.messages import Failure, FailureKind
from packtrain.node.processes import RankLinks


class CallRelay:
    """Passes one generation's calls to a group's ranks, and their answers back.

    The group's thread calls it, and `later` runs a function on that thread.
    """

    def __init__(
        self,
        launch: Launch,
        ranks: RankLinks,
        aggregator: Any,
        later: Callable[[Callable[[], None]], None],
        report: Callable[[Failure], None],
    ) -> None:
        self._generation = launch.generation.number
        self._ranks = ranks
        self._first_rank = min(ranks.pids)
        self._replica = launch.plan.layout.place_of(self._first_rank)["data"].rank
        self._aggregator = aggregator
        self._later = later
        self._report = report
        self._thread = ThreadPoolExecutor(1)
        self._orders = Orders()
        self._fetched = self._delivered = 0  # the numbers of the latest calls
        self._tasks: dict[int, HeldTask] = {}
        self._answers: dict[int, list[RankAnswer]] = {}
        self._answered: dict[int, Answered] = {}

    def obey(self, orders: Orders) -> None:
        before = self._orders
        self._orders = orders
        unfinished = {call.number for call in orders.calls}
        self._answered = {number: each for number, each in self._answered.items() if number in unfinished}
        self._tasks = {number: each for number, each in self._tasks.items() if number in unfinished}
        for answered in self._answered.values() if orders.replay != before.replay else ():
            self._aggregator.answer.remote(self._generation, answered)
        for number, tasks in orders.calls:
            if number > self._fetched:
                self._fetched = number
                self._thread.submit(self._fetch, number, tasks[self._replica % len(tasks)])
        self._pass_on_the_finish()

    def _pass_on_the_finish(self) -> None:
        """Pass on the order to finish only after every call, so that all ranks finish at the same one."""
        if self._orders.finish and self._delivered == self._fetched:
            self._send_to_all(self._orders.finish)

    def _send_to_all(self, message: Any) -> None:
        for rank in self._ranks.pids:
            self._ranks.send(rank, message)

    def _fetch(self, number: int, reference: Any) -> None:
        try:
            self._later(functools.partial(self._deliver, HeldTask(number, ray.get(reference))))
        except (RayError, OSError) as error:
            self._fail("its rows", "fetched", error)

    def _deliver(self, held: HeldTask) -> None:
        self._delivered = held.call.number
        self._tasks[held.call.number] = held
        self._send_to_all(held.call)
        self._pass_on_the_finish()

    def add(self, answer: RankAnswer) -> None:
        answers = self._answers.setdefault(answer.number, [])
        answers.append(answer)
        if len(answers) == len(self._ranks.pids):
            self._thread.submit(self._put, answer.number, self._answers.pop(answer.number))

    def _put(self, number: int, answers: list[RankAnswer]) -> None:
        try:
            self._later(functools.partial(self._hand_on, Answered(number, tuple(self._ranks.pids), ray.put(answers))))
        except (RayError, OSError) as error:
            self._fail("its answer", "stored", error)

    def _hand_on(self, answered: Answered) -> None:
        self._answered[answered.number] = answered
        self._aggregator.answer.remote(self._generation, answered)

    def _fail(self, what: str, verb: str, error: Exception) -> None:
        failure = Failure(FailureKind.TRANSIENT, self._first_rank, f"{what} could not be {verb}: {error}"[:1000])
        if isinstance(error, STORE_IS_FULL):  # new ranks would meet the same store, and their node is not at fault
            failure = Failure(FailureKind.ERROR, self._first_rank, FULL_STORE.format(what), is_the_users=True)
        self._later(functools.partial(self._report, failure))
