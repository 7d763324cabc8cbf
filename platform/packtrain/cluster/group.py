"""A rank group: the Ray Train worker that holds a node's devices and starts, watches and ends its ranks."""

from __future__ import annotations

import contextlib
import functools
import os
import queue
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import psutil
import ray
from ray.exceptions import RayError

from packtrain.cluster.call_relay import CallRelay
from packtrain.cluster.orders import PLACEMENT_VARIABLE, Orders, Start, pack_report, report_seconds
from packtrain.elastic.groups import GroupState, GroupStatus, RankStatus
from packtrain.metrics.records import GroupRecords, RankRecord
from packtrain.node.calls import RankAnswer
from packtrain.node.host import interface_of
from packtrain.node.link import HEARTBEAT_SECONDS
from packtrain.node.messages import Done, Failure, FailureKind, Heartbeat, ReadSnapshot, Ready, Replicated, Taken
from packtrain.node.processes import RankProcesses, listening_socket, say

_REPLAY_MESSAGES = 4096
_ENDING_SECONDS = 120.0


def host_group(config: dict[str, Any]) -> None:
    RankGroup(config["aggregator"]).run()


class _Generation:
    """One start of this group's ranks."""

    def __init__(self, start: Start, ranks: RankProcesses, calls: CallRelay) -> None:
        self.start = start
        self.calls = calls
        self.ranks = ranks
        self.heartbeats: dict[int, tuple[Heartbeat | None, float]] = dict.fromkeys(ranks.pids, (None, time.monotonic()))
        self.taken = dict.fromkeys(ranks.pids, 0)
        self.replicated = dict.fromkeys(ranks.pids, 0)
        self.records: dict[int, list[RankRecord]] = {}  # by iteration, until all of the group's are there
        self.ready: set[int] = set()
        self.done: set[int] = set()

    @property
    def state(self) -> GroupState:
        if len(self.done) == len(self.heartbeats) and self.taken == self.replicated:
            return "finished"
        return "running" if len(self.ready) == len(self.heartbeats) else "starting"

    def rank_status(self, rank: int) -> RankStatus:
        (heartbeat, heard) = self.heartbeats[rank]
        pid = self.ranks.pids[rank]
        stopped = False
        if (silent := time.monotonic() - heard) > 2 * HEARTBEAT_SECONDS:
            with contextlib.suppress(psutil.Error):
                stopped = psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
        return RankStatus(pid, heartbeat, silent, stopped)


class RankGroup:
    """Starts, watches and ends a group's ranks.

    One thread does everything; others only wait for Ray and hand it the results.
    """

    def __init__(self, aggregator: Any) -> None:
        self._aggregator = aggregator
        self._orders = Orders()
        self._address = ray.util.get_node_ip_address()
        self._listener = listening_socket(self._address)
        epoch, index = map(int, os.environ[PLACEMENT_VARIABLE].split())
        self._status = GroupStatus(
            epoch=epoch,
            index=index,
            node=ray.get_runtime_context().get_node_id(),
            pid=os.getpid(),
            store=self._listener.getsockname()[:2],
            interface=interface_of(self._address),
            gpus=tuple(map(str, ray.get_gpu_ids())),
        )
        self._running: _Generation | None = None
        self._outbox: list[tuple[int, Any]] = []
        self._sent: deque[tuple[int, Any]] = deque(maxlen=_REPLAY_MESSAGES)
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._wake, self._waker = socket.socketpair()
        self._wake.settimeout(HEARTBEAT_SECONDS)

    def run(self) -> None:
        threading.Thread(target=self._await_orders, daemon=True).start()
        told = None
        told_at = 0.0
        try:
            while not self._orders.closing:
                state = self._status.generation, self._running.state if self._running else "idle"
                is_due = time.monotonic() - told_at > report_seconds(self._orders)
                if (self._outbox or state != told or is_due) and self._report():
                    told = state
                    told_at = time.monotonic()
                self._wait()
        finally:
            self._stop()

    def _wait(self) -> None:
        if running := self._running:
            for rank, message in running.ranks.receive(HEARTBEAT_SECONDS, self._wake):
                self._handle(running, rank, message)
        with contextlib.suppress(TimeoutError):
            if not running or not self._inbox.empty():
                self._wake.recv(1)
                self._inbox.get()()

    def _later(self, action: Callable[[], None]) -> None:
        self._inbox.put(action)
        self._waker.send(b".")

    def _await_orders(self) -> None:
        version = 0
        while not self._orders.closing:
            try:
                orders = ray.get(self._aggregator.orders_after.remote(version, 60))
            except RayError:  # the aggregator is restarting
                time.sleep(0.2)
                continue
            if orders:
                version = orders.version
                self._later(lambda orders=orders: self._obey(orders))  # type: ignore[misc]

    def _report(self, stopping: bool = False) -> bool:
        status = replace(self._status, state="stopping") if stopping else self._status
        if running := self._running:
            ranks = {rank: running.rank_status(rank) for rank in running.heartbeats}
            status = replace(status, state=running.state, ranks=ranks, replicated=min(running.replicated.values()))
        try:
            ray.get(self._aggregator.report.remote(pack_report(status, self._outbox)), timeout=5)
        except RayError:
            time.sleep(0.1)
            return False
        self._sent += self._outbox
        self._outbox = []
        return True

    def _obey(self, orders: Orders) -> None:
        before = self._orders
        self._orders = orders
        if orders.replay != before.replay:
            self._outbox = [*self._sent, *self._outbox]
            self._sent.clear()
        ours = orders.placement is not None and orders.placement.epoch == self._status.epoch
        is_new = orders.generation != self._status.generation
        if is_new or orders.start is None or not ours:
            self._stop()
        self._status = replace(self._status, generation=orders.generation)
        if is_new and ours and orders.start is not None:
            self._begin(ray.get(orders.start))
        if self._running:
            self._running.calls.obey(orders)

    def _begin(self, start: Start) -> None:
        specs = [start.specs[rank] for rank in start.launch.plan.layout.ranks_of_group(self._status.index)]
        with self._listener as listener:
            self._listener = listening_socket(self._address)
            self._status = replace(self._status, store=self._listener.getsockname()[:2])
            try:
                ranks = RankProcesses(start.servers[self._status.node], start.launch, specs, listener)
                report = functools.partial(self._pass_on, start.launch.generation.number)
                calls = CallRelay(start.launch, ranks, self._aggregator, self._later, report)
                self._running = _Generation(start, ranks, calls)
                for rank, pid in ranks.pids.items():
                    say(rank, f"started as process {pid}, in {start.launch.plan.layout}")
            except OSError as error:
                self._outbox.append(
                    (self._status.generation, Failure(FailureKind.CRASH, specs[0].rank, f"it did not start: {error}"))
                )

    def _pass_on(self, generation: int, message: Any) -> None:
        self._outbox.append((generation, message))

    def _stop(self) -> None:
        if running := self._running:
            self._running = None
            for rank, message in running.ranks.receive(0):  # what they finished still counts
                if not isinstance(message, ReadSnapshot):
                    self._handle(running, rank, message)
            # A GPU's driver can take many seconds to free a process. Meanwhile the driver must hear of the fault's
            # cause, and that this group is alive.
            deadline = time.monotonic() + _ENDING_SECONDS
            while not running.ranks.end(HEARTBEAT_SECONDS) and time.monotonic() < deadline:
                self._report(stopping=True)
            running.ranks.close(patience=0)

    def _handle(self, running: _Generation, rank: int, message: Any) -> None:
        if isinstance(message, Heartbeat):
            running.heartbeats[rank] = message, time.monotonic()
        elif isinstance(message, Ready | Done):
            (running.ready if isinstance(message, Ready) else running.done).add(rank)
        elif isinstance(message, Taken):
            running.taken[rank] = message.snapshot.progress.iteration
            adopted = self._orders.agents[self._status.node].adopt.remote(message.snapshot, message.path)
            with contextlib.suppress(RayError):  # a rank that dies first takes this one snapshot with it
                ray.get(adopted, timeout=5)
            threading.Thread(target=self._replicate, args=(running, rank, message), daemon=True).start()
        elif isinstance(message, RankRecord):
            records = running.records.setdefault(message.shared["iteration"], [])
            records.append(message)
            if len(records) == len(running.heartbeats):
                del running.records[message.shared["iteration"]]
                self._outbox.append(
                    (
                        running.start.launch.generation.number,
                        GroupRecords.of(sorted(records, key=lambda each: each.rank)),
                    )
                )
        elif isinstance(message, RankAnswer):
            running.calls.add(message)
        elif isinstance(message, ReadSnapshot):
            threading.Thread(target=self._read, args=(running, rank, message), daemon=True).start()
        else:
            if isinstance(message, Failure):
                say(rank, message.detail or message.cause)
            self._outbox.append((running.start.launch.generation.number, message))

    def _replicate(self, running: _Generation, rank: int, taken: Taken) -> None:
        agents = self._orders.agents
        node = self._status.node
        cost = 0.0
        started = time.monotonic()
        if partner := self._orders.partners.get(node):
            with contextlib.suppress(RayError):  # without its partner, a snapshot still covers a rank's crash
                cost = ray.get(agents[partner].copy.remote(taken.snapshot, agents[node]))
        seconds = time.monotonic() - started

        def acknowledge() -> None:
            running.replicated[rank] = max(running.replicated[rank], taken.snapshot.progress.iteration)
            running.ranks.send(rank, Replicated(cost, seconds))

        self._later(acknowledge)

    def _read(self, running: _Generation, rank: int, read: ReadSnapshot) -> None:
        data = b""
        restore = running.start.launch.generation.restore
        assert restore is not None
        with contextlib.suppress(RayError, KeyError):
            agent = self._orders.agents[running.start.holders[read.key]]
            data = ray.get(agent.read.remote(read.key, restore.progress.iteration, read.offset, read.length))
        self._later(lambda: running.ranks.send(rank, data))
