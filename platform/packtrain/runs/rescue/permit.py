"""The running driver's part in a rescue: it keeps the ticket up to date, and takes it away when it ends in order."""

from __future__ import annotations

from typing import Any

from packtrain.runs.recorder import Recorder
from packtrain.runs.rescue.files import RescueFolder, Ticket, revoke_rescues
from packtrain_models.stored_table import table_to_json


class RescuePermit:
    def __init__(self, recorder: Recorder, folder: RescueFolder) -> None:
        self._recorder = recorder
        self._folder = folder
        self._written: object = None

    def renew(self, rescuers: dict[str, dict[str, Any]], distrusted: tuple[int, int]) -> None:
        """Queue a new ticket if the ranks, the rescuers or the distrusted snapshots have changed."""
        recorder = self._recorder
        if (now := (recorder.generations.count, set(rescuers), distrusted)) == self._written:
            return
        self._written = now
        launch = recorder.generations.launch
        first = launch.generation.first_iteration
        ticket = Ticket(
            about=recorder.about(first),
            restored=first - 1,
            parameters=table_to_json(recorder.prepared.config.parameters),
            rescuers=rescuers,
            distrusted=distrusted,
            counts_steps=not launch.plan.run.source.is_known_ahead,
        )
        recorder.writer.submit(lambda: self._folder.write_ticket(ticket))

    def revoke(self) -> None:
        if self._written:
            self._recorder.writer.submit(lambda: revoke_rescues(self._folder.run))
