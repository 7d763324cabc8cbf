"""Writing events.jsonl, and the log's line for each event."""

from __future__ import annotations

import time
from typing import Any

from packtrain.metrics.log import Log
from packtrain.runs.records.journal import Journal
from packtrain.text.credentials import redact


class EventLog:
    def __init__(self, journal: Journal, log: Log) -> None:
        self.journal = journal
        self._log = log
        self._said = set[str]()

    def add(self, event: str, text: str | None, **details: Any) -> None:
        details = {key: redact(value) if isinstance(value, str) else value for key, value in details.items()}
        self.journal.append({"time": time.time(), "event": event, **details})
        if text:
            self._log.line(text)

    def add_once(self, event: str, text: str, **details: Any) -> None:
        """Add an event, unless this driver has added one with the same text before."""
        if text not in self._said:
            self._said.add(text)
            self.add(event, text, **details)
