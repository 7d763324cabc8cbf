"""A rank group's part in the snapshots: it hands each to the node's agent and to that node's partners."""

from __future__ import annotations

import contextlib
import pickle
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import ray
from ray.exceptions import RayError

from packtrain.cluster.agent import UnstoredRecords
from packtrain.cluster.orders import Orders, Start
from packtrain.metrics.records import GroupRecords
from packtrain.node.messages import ReadSnapshot, Replicated, Taken
from packtrain.node.processes import RankLinks

_MOST_RECORDS = 20_000  # that wait for the storage; with more, a rescue would leave a gap and is not used


class SnapshotRelay:
    """Serves one generation's snapshots. The group's thread calls it, and `later` runs a function on that thread.

    A snapshot is of no use without the metrics records up to its iteration. So those that the driver has not stored yet
    go wherever the group's first rank's snapshots go, each to each holder once.
    """

    def __init__(self, node: str, start: Start, links: RankLinks, later: Callable[[Callable[[], None]], None]) -> None:
        self._node = node
        self._start = start
        self._links = links
        self._later = later
        self._taken = dict.fromkeys(links.pids, 0)
        self._replicated = dict.fromkeys(links.pids, 0)
        self._records: deque[tuple[int, bytes]] = deque(maxlen=_MOST_RECORDS)
        self._given: dict[Any, int] = {}  # by agent, the last iteration whose record it has
        self._stored = 0
        self._waiting: Taken | None = None  # the first rank's, until the group's other ranks have sent their records
        self.orders = Orders()

    @property
    def replicated(self) -> int:
        """The newest iteration whose snapshots no longer depend on the group's ranks."""
        return min(self._replicated.values())

    @property
    def is_settled(self) -> bool:
        return self._taken == self._replicated

    def add_records(self, records: GroupRecords) -> None:
        self._records.append((records.shared["iteration"], pickle.dumps(records)))
        if waiting := self._waiting:
            self._waiting = None
            self._hand_on(waiting)

    def note_stored(self, iteration: int) -> None:
        """Drop the records up to this iteration, which the driver has stored."""
        self._stored = max(self._stored, iteration)
        while self._records and self._records[0][0] <= iteration:
            self._records.popleft()

    def take(self, taken: Taken, has_its_records: bool) -> None:
        """Have the node's agent hold a rank's snapshot before this returns, and have it copied in the background."""
        snapshot = taken.snapshot
        self._taken[snapshot.rank] = snapshot.progress.iteration
        agent = self.orders.agents[self._node]
        records = self._records_for(agent, snapshot.rank)
        with contextlib.suppress(RayError):  # a rank that dies first takes this one snapshot with it
            ray.get(agent.adopt.remote(snapshot, taken.path, records), timeout=5)
            self._note_given(agent, records)
        if has_its_records or records is None:
            self._copy(taken)
        else:
            self._waiting = taken

    def _hand_on(self, taken: Taken) -> None:
        agent = self.orders.agents[self._node]
        agent.add_records.remote(self._records_for(agent, taken.snapshot.rank))
        self._copy(taken)

    def _records_for(self, agent: Any, rank: int) -> UnstoredRecords | None:
        if rank != min(self._links.pids):
            return None
        given = self._given.get(agent, 0)
        new = [each for each in self._records if each[0] > given]
        return UnstoredRecords(self._start.launch.generation.number, rank, new, self._stored)

    def _note_given(self, agent: Any, records: UnstoredRecords | None) -> None:
        if records and records.records:
            self._given[agent] = records.records[-1][0]

    def _copy(self, taken: Taken) -> None:
        snapshot = taken.snapshot
        agents = self.orders.agents
        partners = [agents[name] for name in self.orders.partners.get(self._node, ())]
        parcels = [(partner, self._records_for(partner, snapshot.rank)) for partner in partners]

        def acknowledge(replicated: Replicated) -> None:
            self._replicated[snapshot.rank] = max(self._replicated[snapshot.rank], snapshot.progress.iteration)
            self._links.send(snapshot.rank, replicated)

        def copy() -> None:
            cost = 0.0
            started = time.monotonic()
            # One after another, so that the first copy has the node's link to itself and protects the state sooner.
            for partner, records in parcels:
                with contextlib.suppress(RayError):  # without this copy, the snapshot still covers other faults
                    cost += ray.get(partner.copy.remote(snapshot, agents[self._node], records))
                    self._note_given(partner, records)
            replicated = Replicated(cost, time.monotonic() - started)
            self._later(lambda: acknowledge(replicated))

        threading.Thread(target=copy, daemon=True).start()

    def read(self, rank: int, request: ReadSnapshot) -> None:
        """Fetch bytes of the snapshot that the ranks start from, in the background, and send them to the rank."""
        restore = self._start.launch.generation.restore
        assert restore is not None

        def fetch() -> None:
            data = b""
            with contextlib.suppress(RayError, KeyError):
                agent = self.orders.agents[self._start.holders[request.key]]
                data = ray.get(
                    agent.read.remote(request.key, restore.progress.iteration, request.offset, request.length)
                )
            self._later(lambda: self._links.send(rank, data))

        threading.Thread(target=fetch, daemon=True).start()
