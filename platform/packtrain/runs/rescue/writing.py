"""A node's part in a rescue: it agrees with the other nodes on a snapshot, and writes its share."""

from __future__ import annotations

import contextlib
import pickle
import threading
import time
from dataclasses import asdict, dataclass

from packtrain.checkpoint.shards import write_shard
from packtrain.checkpoint.snapshot import Slot, Snapshot
from packtrain.checkpoint.state import DamagedState
from packtrain.checkpoint.store import RESCUE_ATTEMPT, CheckpointStore, shard_to_json
from packtrain.data.order.plan import DataPlan
from packtrain.data.steps.store import StepStore
from packtrain.node.rescuer import HeldState
from packtrain.runs.rescue.files import Receipt, Report, RescueFolder, RescuerWatch, SnapshotPart, Ticket
from packtrain.storage.location import Location, map_in_threads
from packtrain.storage.retries import is_transient

_BEAT_SECONDS = 2.0
_GATHERING_SECONDS = 3.0  # for the other nodes' reports, before a node writes the copies that it has of their parts


class _Revoked(Exception):
    """The ticket is gone: another driver has taken over, or the run's folder was moved."""


@dataclass(frozen=True)
class Rescue:
    """The function that a node's rescuer calls when the driver is lost."""

    folder: RescueFolder
    name: str  # of this rescuer
    data: DataPlan
    storage_timeout: float

    def __call__(self, held: HeldState) -> None:
        deadline = time.monotonic() + self.storage_timeout
        writing = None
        while time.monotonic() < deadline:
            try:
                if not (ticket := self.folder.read_ticket()):
                    return
                writing = writing or _Writing(self, ticket, held)
                return writing.run()
            except OSError as error:
                if not is_transient(error):
                    raise
                time.sleep(_BEAT_SECONDS)


class _Writing:
    def __init__(self, rescue: Rescue, ticket: Ticket, held: HeldState) -> None:
        self._rescue = rescue
        self._folder = rescue.folder
        self._ticket = ticket
        self._records = held.records
        self._store = CheckpointStore(self._folder.run / "checkpoints")
        self._parts: dict[SnapshotPart, tuple[Snapshot, Slot]] = {}
        self._report = Report(own_parts=[], copies=[], beats=0, has_ended=False)
        self._reporting = threading.Lock()
        self._is_revoked = False
        index = StepStore(self._folder.run).read_index() if ticket["counts_steps"] else None
        for file, description in held.slots.values():
            snapshot, is_a_copy = pickle.loads(description)
            slot = Slot(snapshot.shard.size, Location.of_open(file).path)
            iteration = snapshot.progress.iteration
            counts = index is None or iteration <= index.last
            if slot.stamp == iteration and counts and snapshot.is_trusted(ticket["distrusted"]):
                part = SnapshotPart(iteration, snapshot.generation, snapshot.world_size, snapshot.rank)
                self._parts[part] = snapshot, slot
                (self._report["copies"] if is_a_copy else self._report["own_parts"]).append(part)
        threading.Thread(target=self._keep_reporting, daemon=True).start()

    def run(self) -> None:
        with contextlib.suppress(_Revoked):
            self._send_report()
            try:
                self._write_the_newest()
            except OSError as error:
                self._report["has_ended"] = not is_transient(error)
                raise
            else:
                self._report["has_ended"] = True
            finally:
                self._send_report()

    def _write_the_newest(self) -> None:
        """Write this node's share of the newest whole snapshot, until that is written and no newer can turn up."""
        # Time passes only as this node's own reports get through, so an outage of the storage makes no node look dead.
        watch = RescuerWatch(self._folder, self._ticket, clock=lambda: self._report["beats"] * _BEAT_SECONDS)
        gathered_at = time.monotonic() + _GATHERING_SECONDS
        while not self._is_revoked:
            watch.look()
            best = watch.best()
            is_needed = bool(best) and best[0].iteration > max(self._store.iterations(), default=0)
            missing = [part for part in best if is_needed and part not in watch.written]
            has_gathered = not watch.awaited or time.monotonic() > gathered_at
            if has_gathered and (share := [part for part in missing if self._is_the_writer_of(part, watch)]):
                map_in_threads(self._write, share)
            elif missing or watch.awaited:
                time.sleep(self._folder.poll_seconds)
            else:
                return

    def _is_the_writer_of(self, part: SnapshotPart, watch: RescuerWatch) -> bool:
        """Return whether this node writes the part. Its rank's own node does, or else the first that has a copy."""
        holders = (
            name
            for kind in ("own_parts", "copies")
            for name, report in sorted(watch.working.items())
            if list(part) in report[kind]
        )
        return next(holders, None) == self._rescue.name

    def _write(self, part: SnapshotPart) -> None:
        snapshot, slot = self._parts[part]
        attempt = f"{RESCUE_ATTEMPT}{self._rescue.name}"
        file = self._store.shard_file(part.iteration, part.rank, attempt)
        values = slot.values(snapshot.shard, part.iteration)

        def values_until_revoked(number: int, kind: str) -> bytes | memoryview:
            if self._is_revoked:
                raise _Revoked
            return values(number, kind)

        self._require_the_ticket()
        try:
            shard = write_shard(snapshot.shard, values_until_revoked, file)
            self._require_the_ticket()
        except _Revoked:
            file.remove()  # it has no receipt, so no manifest names it
            raise
        except DamagedState:  # a rank began to overwrite the slot just before it died
            for parts in (self._report["own_parts"], self._report["copies"]):
                parts[:] = [each for each in parts if each != part]
            return self._send_report()
        data = self._rescue.data
        records = sorted(self._records.get((part.generation, part.rank), {}).items())
        receipt = Receipt(
            shard=shard_to_json(shard),
            progress=asdict(snapshot.progress),
            standing=list(data.phase(part.iteration).standing(part.iteration)),
            longest_sample=max(phase.seq_len for phase, _ in data.spans(part.iteration)),
            records=[pickle.loads(each).to_json() for iteration, each in records if iteration <= part.iteration],
        )
        self._folder.write_receipt(self._rescue.name, part, receipt)

    def _require_the_ticket(self) -> None:
        self._is_revoked = self._is_revoked or not self._folder.has_a_ticket
        if self._is_revoked:
            raise _Revoked

    def _send_report(self) -> None:
        with self._reporting:
            self._require_the_ticket()
            self._report["beats"] += 1
            self._folder.write_report(self._rescue.name, self._report)

    def _keep_reporting(self) -> None:
        while not self._is_revoked:
            time.sleep(_BEAT_SECONDS)
            with contextlib.suppress(OSError, _Revoked):
                self._send_report()
