"""Writing metrics.jsonl: each iteration once and in order, however its record arrives."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from packtrain.data.prepare import PreparedData
from packtrain.metrics.log import Log
from packtrain.metrics.records import Record
from packtrain.recipe.running import ENDLESS
from packtrain.runs.records.headline import Headline
from packtrain.runs.records.journal import Journal
from packtrain.runs.records.tally import Tally


class IterationLog:
    """Writes metrics.jsonl. Each of `listeners` gets an iteration's record when this driver first trains it."""

    def __init__(
        self,
        journal: Journal,
        log: Log,
        tally: Tally,
        headline: Headline,
        checkpoint: int,
        data: PreparedData,
        listeners: Sequence[Callable[[Record], None]],
    ) -> None:
        self.journal = journal
        self._log = log
        self._tally = tally
        self._listeners = listeners
        self._headline = headline
        self._total = data.iterations
        self._work_through = data.plan.positions_through
        self.inherited = journal.last_at_opening  # the last record of an earlier driver
        self.last = max(checkpoint, self.inherited["iteration"] if self.inherited else 0)  # in the file
        self.furthest = checkpoint
        self.last_update = 0  # the last iteration that was not skipped
        self.latest: Record | None = None  # of this driver's own records
        self._early: dict[int, Record] = {}

    @property
    def stored(self) -> int:
        """The last iteration of the present ranks whose record would outlast the driver's machine, or 0."""
        record = self.journal.last_stored
        return record["iteration"] if record else 0

    def roll_back(self, restored: int) -> None:
        """Drop the records after iteration `restored`, since the ranks start again from its state."""
        self._tally.roll_back(self.last, restored)
        self.journal.cut(lambda record: record["iteration"] > restored)
        self.journal.publish(durable=True)  # a rescue can supply only the new ranks' records
        self.last, self.last_update = restored, min(self.last_update, restored)
        self._early.clear()

    def add(self, record: Record) -> list[Record]:
        """Take a record, and return those that could now be written in order.

        After the aggregator restarts, some come twice or out of order.
        """
        written = []
        if record["iteration"] > self.last:
            self._early[record["iteration"]] = record
        while (following := self._early.pop(self.last + 1, None)) is not None:
            self.last = self.last + 1
            self.latest = following
            self.journal.append(following)
            if not following["skipped"]:
                self.last_update = self.last
            self._tally.add(following)
            self._headline.add(following)
            self._log_iteration(following)
            if self.last > self.furthest:
                self.furthest = self.last
                for listener in self._listeners:
                    listener(following)
            written.append(following)
        return written

    def _log_iteration(self, record: Record) -> None:
        total = share = seconds_left = None
        if self._total != ENDLESS:
            done = self._work_through(self.last)
            whole = self._work_through(self._total)
            total, share, seconds_left = self._total, done / whole, self._headline.fields["seconds_left"]
            self._log.bar("training", done, whole)
        self._log.iteration(record, total, share, seconds_left)
        self._log.progress(record, total, share, seconds_left)
