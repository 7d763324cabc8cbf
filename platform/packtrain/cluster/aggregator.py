"""The actor between the rank groups and the driver: it merges the ranks' records and hands out orders."""

from __future__ import annotations

import asyncio
import contextlib
import pickle
import time
import uuid
from typing import Any

from packtrain.cluster.orders import Answered, News, Orders
from packtrain.metrics.records import Collator, GroupRecords


class Aggregator:
    """Relays between the rank groups and the driver.

    It holds nothing that they cannot say again, so it may be killed at any time.
    """

    def __init__(self, run: str) -> None:
        self._run = run
        self._incarnation = uuid.uuid4().hex
        self._orders = Orders()
        self._new_orders = asyncio.Event()
        self._groups: dict[int, tuple[object, bytes, float]] = {}
        self._messages: list[tuple[int, Any]] = []
        self._stored = 0, 0
        self._news = asyncio.Event()
        self._generation = 0
        self._collator = Collator()

    def __repr__(self) -> str:
        return f"Aggregator(run={self._run})"

    async def post(self, orders: Orders) -> None:
        if orders.version > self._orders.version:
            if self._orders.is_steady and not orders.is_steady:
                self._news.set()  # the driver may be in a long wait
            self._orders, changed, self._new_orders = orders, self._new_orders, asyncio.Event()
            changed.set()
            self._groups = {number: each for number, each in self._groups.items() if number in orders.groups}

    async def orders_after(self, version: int, timeout: float) -> Orders | None:
        if self._orders.version <= version:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._new_orders.wait(), timeout)
        return self._orders if self._orders.version > version else None

    async def report(self, packed: bytes) -> tuple[int, int]:
        """Take a group's report. Return a generation, and its last iteration whose record the driver has stored."""
        key, condition, status, messages = pickle.loads(packed)
        changed = self._groups.get(key, (None,))[0] != condition
        count = len(self._messages)
        self._groups[key] = condition, status, time.monotonic()
        for generation, message in messages:
            if generation > self._generation:
                self._generation, self._collator = generation, Collator()
            if isinstance(message, GroupRecords):
                message = self._collator.add(message) if generation == self._generation else None
            if message is not None:
                self._messages.append((generation, message))
        if changed or len(self._messages) > count:
            self._news.set()
        return self._stored

    async def answer(self, generation: int, answered: Answered) -> None:
        self._messages.append((generation, answered))
        self._news.set()

    async def wake(self) -> None:
        """Ends the driver's wait for news."""
        self._news.set()

    async def collect(self, incarnation: str, timeout: float, log_lines: list[str], stored: tuple[int, int]) -> News:
        self._stored = stored
        if log_lines:
            print(*log_lines, sep="\n", flush=True)
        if incarnation == self._incarnation:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._news.wait(), timeout)
        self._news.clear()
        messages = self._messages
        self._messages = []
        now = time.monotonic()
        groups = [(status, now - heard) for _, status, heard in self._groups.values()]
        return News(self._incarnation, groups, messages)
