"""The files of a rescue, under `rescue/ATTEMPT/` in the run's folder.

The driver writes a ticket there, which permits its nodes to rescue, and removes it when it ends in order. Each rescuer
writes a report and, for each shard that it has put into `checkpoints/`, a receipt. All these names are unique to their
writer. A rescuer never writes a manifest or a metrics record, so it cannot damage a run that has been started again.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypedDict

from packtrain.checkpoint.about import About
from packtrain.errors import InputError
from packtrain.node.rescuer import SILENCE_SECONDS
from packtrain.runs.lock import is_alive
from packtrain.storage.location import Location, is_temporary, map_in_threads

FORMAT_VERSION = 1
# A rescuer that shows no sign of life for this long is given up. It may first need its silence to notice the loss.
PATIENCE_SECONDS = SILENCE_SECONDS + 20.0


class Ticket(TypedDict):
    about: About  # as for a checkpoint of the latest ranks' first iteration
    restored: int  # the iteration before that
    parameters: Any  # the parameter table, as a manifest stores it
    rescuers: dict[str, dict[str, Any]]  # by name, each one's process
    distrusted: tuple[int, int]  # up to this generation, the snapshots after this iteration may be wrong
    counts_steps: bool  # whether only the steps in the run's index of stored steps may be restored


class SnapshotPart(NamedTuple):
    """Names one rank's part of a snapshot."""

    iteration: int
    generation: int
    world_size: int
    rank: int


class Report(TypedDict):
    own_parts: list[SnapshotPart]  # that the node's ranks took
    copies: list[SnapshotPart]  # of other nodes' ranks
    beats: int  # grows while the rescuer lives
    has_ended: bool


class Receipt(TypedDict):
    shard: dict[str, Any]  # as a manifest stores it
    progress: dict[str, Any]
    standing: list[Any]  # the place in the data
    longest_sample: int  # of any phase so far
    records: list[dict[str, Any]]  # the rank group's, of the iterations that metrics.jsonl may lack


def newest_whole(parts: Iterable[SnapshotPart]) -> list[SnapshotPart]:
    """Return the parts, in the order of their ranks, of the newest snapshot that has all of them. There may be none."""
    snapshots: dict[tuple[int, int], list[SnapshotPart]] = {}
    for part in sorted(set(parts)):
        snapshots.setdefault((part.iteration, part.generation), []).append(part)
    return next((each for each in reversed(snapshots.values()) if len(each) == each[0].world_size), [])


@dataclass(frozen=True)
class RescueFolder:
    """The rescue files of one driver's ranks."""

    run: Location
    attempt: str

    @classmethod
    def all_of(cls, run: Location) -> list[RescueFolder]:
        return [cls(run, name) for name in (run / "rescue").names()]

    @property
    def location(self) -> Location:
        return self.run / "rescue" / self.attempt

    @property
    def poll_seconds(self) -> float:
        return 0.1 if self.run.is_local else 0.5

    def write_ticket(self, ticket: Ticket) -> None:
        self._write("ticket", ticket)

    def read_ticket(self) -> Ticket | None:
        return self._read("ticket")

    @property
    def has_a_ticket(self) -> bool:
        return (self.location / "ticket.json").size() is not None

    def write_report(self, rescuer: str, report: Report) -> None:
        self._write(f"report-{rescuer}", report, durable=False)

    def write_receipt(self, rescuer: str, part: SnapshotPart, receipt: Receipt) -> None:
        self._write("-".join(map(str, ("receipt", *part, rescuer))), receipt)

    def read_receipt(self, name: str) -> Receipt | None:
        return self._read(name)

    def look(self) -> tuple[dict[str, Report], dict[SnapshotPart, str]]:
        """Return each rescuer's report, and the name of a receipt for each part that has been written.

        The reports are read first, so every receipt of a rescuer that has ended is there.
        """
        names = [name for name in self._names() if name.startswith("report-")]
        read = zip(names, map_in_threads(self._read, names), strict=True)
        reports = {name.removeprefix("report-"): report for name, report in read if report}
        receipts = (name for name in self._names() if name.startswith("receipt-"))
        return reports, {SnapshotPart(*map(int, name.split("-")[1:-1])): name for name in receipts}

    def _names(self) -> list[str]:
        return [name.removesuffix(".json") for name in self.location.names() if not is_temporary(name)]

    def _write(self, name: str, content: Mapping[str, Any], durable: bool = True) -> None:
        (self.location / f"{name}.json").write_json({"version": FORMAT_VERSION, **content}, durable)

    def _read(self, name: str) -> Any:
        file = self.location / f"{name}.json"
        try:
            content = file.read_json()
        except ValueError:  # a power cut has emptied it
            return None
        if content and content["version"] > FORMAT_VERSION:
            raise InputError(
                f"{file} has format {content['version']}, and this Packtrain reads {FORMAT_VERSION}; upgrade it"
            )
        return content


def revoke_rescues(run: Location) -> None:
    """Remove every ticket, which ends any rescuer that still works, and then all other rescue files."""
    for folder in RescueFolder.all_of(run):
        (folder.location / "ticket.json").remove()
    with contextlib.suppress(OSError):  # a rescuer may be adding a file, which the next driver removes
        (run / "rescue").remove()


class RescuerWatch:
    """Follows the rescuers' reports, and tells which rescuers may still write something."""

    def __init__(
        self, folder: RescueFolder, ticket: Ticket, quiet_for: float = 0.0, clock: Callable[[], float] = time.monotonic
    ) -> None:
        """`quiet_for` is the number of seconds since the driver is known to have been lost."""
        self._folder = folder
        self._ticket = ticket
        self._beats = dict.fromkeys(ticket["rescuers"], (0, clock() - quiet_for))
        self._clock = clock
        self.working: dict[str, Report] = {}
        self.awaited = set[str]()  # those that have not reported yet, and still may
        self.written: dict[SnapshotPart, str] = {}  # with the name of each one's receipt
        self.has_seen_a_report = False

    def look(self) -> None:
        dead = {name for name, process in self._ticket["rescuers"].items() if is_alive(process) is False}
        reports, self.written = self._folder.look()
        now = self._clock()
        for name, report in reports.items():
            if report["beats"] != self._beats.get(name, (0,))[0]:
                self._beats[name] = report["beats"], now
        living = {name for name, (_, seen_at) in self._beats.items() if now - seen_at < PATIENCE_SECONDS} - dead
        self.working = {name: each for name, each in reports.items() if name in living and not each["has_ended"]}
        self.awaited = living - reports.keys()
        self.has_seen_a_report = not reports.keys().isdisjoint(self._ticket["rescuers"])

    def best(self) -> list[SnapshotPart]:
        """Return the parts of the newest snapshot that is written, or that the working rescuers can complete."""
        held = (SnapshotPart(*part) for each in self.working.values() for part in (*each["own_parts"], *each["copies"]))
        return newest_whole([*self.written, *held])
