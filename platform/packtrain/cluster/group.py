"""A rank group: the actor that holds some of a node's devices, and starts, watches and releases their ranks."""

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

import ray
from ray.exceptions import RayError

from packtrain.cluster.call_relay import CallRelay
from packtrain.cluster.orders import Orders, Start, pack_report, report_seconds
from packtrain.cluster.snapshot_relay import SnapshotRelay
from packtrain.elastic.groups import GroupState, GroupStatus, RankStatus
from packtrain.metrics.records import GroupRecords, RankRecord
from packtrain.node.calls import RankAnswer
from packtrain.node.host import interface_of, is_stopped
from packtrain.node.link import HEARTBEAT_SECONDS
from packtrain.node.messages import CheckpointAfter, Done, Failure, FailureKind, Heartbeat, ReadSnapshot, Ready, Taken
from packtrain.node.processes import RankLinks, RankProcesses, listening_socket, say

_REPLAY_MESSAGES = 4096
_ENDING_SECONDS = 120.0  # a GPU's driver can take that long to free a process


class _Generation:
    """One generation of this group's ranks."""

    def __init__(self, number: int, links: RankLinks, calls: CallRelay, snapshots: SnapshotRelay) -> None:
        self.number = number
        self.links = links
        self.calls = calls
        self.snapshots = snapshots
        self.heartbeats: dict[int, tuple[Heartbeat | None, float]] = dict.fromkeys(links.pids, (None, time.monotonic()))
        self.records: dict[int, list[RankRecord]] = {}  # by iteration, until all of the group's are there
        self.ready: set[int] = set()
        self.done: set[int] = set()
        self.released_at: float | None = None

    @property
    def state(self) -> GroupState:
        if self.released_at is not None:
            return "stopping"
        if len(self.done) == len(self.heartbeats) and self.snapshots.is_settled:
            return "finished"
        return "running" if len(self.ready) == len(self.heartbeats) else "starting"

    def rank_status(self, rank: int) -> RankStatus:
        heartbeat, heard = self.heartbeats[rank]
        pid = self.links.pids[rank]
        silent = time.monotonic() - heard
        return RankStatus(pid, heartbeat, silent, silent > 2 * HEARTBEAT_SECONDS and is_stopped(pid))


class RankGroup:
    """Keeps one process for each of its devices, from before its first generation until the driver ends the group.

    One thread does everything; others only wait for Ray and hand it the results.
    """

    def __init__(self, name: str, number: int, aggregator: Any) -> None:
        self._name = name
        self._aggregator = aggregator
        self._orders = Orders()
        self._address = ray.util.get_node_ip_address()
        self._listener = listening_socket(self._address)
        self._status = GroupStatus(
            number=number,
            node=ray.get_runtime_context().get_node_id(),
            pid=os.getpid(),
            store=self._listener.getsockname()[:2],
            interface=interface_of(self._address),
            gpus=tuple(map(str, ray.get_gpu_ids())),
        )
        self._ranks = RankProcesses()
        self._warmed_from: str | None = None  # the fork server
        self._running: _Generation | None = None
        self._outbox: list[tuple[int, Any]] = []
        self._sent: deque[tuple[int, Any]] = deque(maxlen=_REPLAY_MESSAGES)
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._wake, self._waker = socket.socketpair()

    def __repr__(self) -> str:
        return f"RankGroup({self._name})"

    def run(self) -> None:
        threading.Thread(target=self._await_orders, daemon=True).start()
        told = None
        told_at = 0.0
        try:
            while not self._orders.closing:
                self._follow_the_orders()
                status = self._present_status()
                is_due = time.monotonic() - told_at > report_seconds(self._orders)
                if (self._outbox or status.condition != told or is_due) and self._report(status):
                    told = status.condition
                    told_at = time.monotonic()
                self._wait()
        finally:
            self._ranks.close()

    def _wait(self) -> None:
        for rank, message in self._ranks.receive(HEARTBEAT_SECONDS, self._wake):
            if self._running:
                self._handle(self._running, rank, message)
        if not self._inbox.empty():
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
                self._later(functools.partial(self._take_orders, orders))

    def _present_status(self) -> GroupStatus:
        status = replace(self._status, is_warm=self._warmed_from is not None and self._ranks.is_warm)
        if running := self._running:
            ranks = {rank: running.rank_status(rank) for rank in running.heartbeats}
            return replace(status, state=running.state, ranks=ranks, replicated=running.snapshots.replicated)
        return status

    def _report(self, status: GroupStatus) -> bool:
        try:
            generation, stored = ray.get(self._aggregator.report.remote(pack_report(status, self._outbox)), timeout=5)
        except RayError:
            time.sleep(0.1)
            return False
        if self._running and self._running.number == generation:
            self._running.snapshots.note_stored(stored)
        self._sent += self._outbox
        self._outbox = []
        return True

    def _take_orders(self, orders: Orders) -> None:
        before = self._orders
        self._orders = orders
        if orders.replay != before.replay:
            self._outbox = [*self._sent, *self._outbox]
            self._sent.clear()
        if (running := self._running) and running.released_at is None:
            if orders.start is None or orders.generation != running.number:
                running.released_at = time.monotonic()
                self._ranks.release()
            else:
                self._pass_orders_on(running)

    def _pass_orders_on(self, running: _Generation) -> None:
        running.snapshots.orders = self._orders
        running.calls.obey(self._orders)
        for rank in running.links.pids if self._orders.checkpoint_after else ():
            running.links.send(rank, CheckpointAfter(self._orders.checkpoint_after))

    def _follow_the_orders(self) -> None:
        """Once the last generation's ranks are idle, begin the next generation, or else warm up for one."""
        orders = self._orders
        if running := self._running:
            if running.released_at is None:
                return
            if not self._ranks.is_idle and time.monotonic() < running.released_at + _ENDING_SECONDS:
                return
            self._running = None
        is_new = orders.generation != self._status.generation
        self._status = replace(self._status, generation=orders.generation)
        if is_new and orders.start is not None and self._status.number in orders.placement:
            self._begin(ray.get(orders.start), orders.placement.index(self._status.number))
        elif (node := orders.ready_nodes.get(self._status.node)) and node.server != self._warmed_from:
            self._warmed_from = node.server
            with contextlib.suppress(OSError):  # the fork server has died, which the driver hears from the agent
                self._ranks.warm_up(node.server, node.seats(self._status.gpus, orders.group_size))

    def _begin(self, start: Start, index: int) -> None:
        size = self._orders.group_size
        specs = start.specs[index * size : (index + 1) * size]
        generation = start.launch.generation.number
        server = self._warmed_from = start.servers[self._status.node]
        if not start.keep_processes:
            self._ranks.close()
        with self._listener as listener:
            self._listener = listening_socket(self._address)
            self._status = replace(self._status, store=self._listener.getsockname()[:2])
            try:
                links = self._ranks.start(server, start.launch, specs, listener)
            except OSError as error:
                failure = Failure(FailureKind.CRASH, specs[0].rank, f"it did not start: {error}")
                return self._pass_on(generation, failure)
        report = functools.partial(self._pass_on, generation)
        calls = CallRelay(start.launch, links, self._aggregator, self._later, report)
        self._running = _Generation(
            generation, links, calls, SnapshotRelay(self._status.node, start, links, self._later)
        )
        self._pass_orders_on(self._running)
        for rank, pid in links.pids.items():
            say(rank, f"started as process {pid}, in {start.launch.plan.layout}")

    def _pass_on(self, generation: int, message: Any) -> None:
        self._outbox.append((generation, message))

    def _handle(self, running: _Generation, rank: int, message: Any) -> None:
        if isinstance(message, Heartbeat):
            running.heartbeats[rank] = message, time.monotonic()
        elif isinstance(message, Ready | Done):
            (running.ready if isinstance(message, Ready) else running.done).add(rank)
        elif isinstance(message, Taken):
            running.snapshots.take(message, has_its_records=message.snapshot.progress.iteration not in running.records)
        elif isinstance(message, RankRecord):
            records = running.records.setdefault(message.shared["iteration"], [])
            records.append(message)
            if len(records) == len(running.heartbeats):
                del running.records[message.shared["iteration"]]
                packed = GroupRecords.of(sorted(records, key=lambda each: each.rank))
                running.snapshots.add_records(packed)
                self._pass_on(running.number, packed)
        elif isinstance(message, RankAnswer):
            running.calls.add(message)
        elif isinstance(message, ReadSnapshot):
            running.snapshots.read(rank, message)
        else:
            if isinstance(message, Failure):
                say(rank, message.detail or message.cause)
            self._pass_on(running.number, message)
