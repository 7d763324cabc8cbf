"""Writing a rank's shard of a checkpoint in the background, through storage that may be away for minutes."""

from __future__ import annotations

import errno
import os
import time
from concurrent.futures import Future, ThreadPoolExecutor, wait

from packtrain.checkpoint.shards import ReadValues, write_shard
from packtrain.checkpoint.state import DamagedState, Progress, Shard
from packtrain.checkpoint.store import CheckpointStore
from packtrain.node.launch import Generation, RunSpec
from packtrain.node.link import Link, SaveFailed
from packtrain.node.messages import Saved
from packtrain.storage.location import Location
from packtrain.storage.retries import is_transient

STALL_SECONDS = 30.0  # without a piece being taken by the storage


class CheckpointWriter:
    """Writes a rank's checkpoint shards on a background thread, one at a time.

    A write that stalls or fails for a transient reason is given up, so that training goes on. A checkpoint is then
    owed: the ranks write a later state as soon as they can.
    """

    def __init__(self, run: RunSpec, generation: Generation, rank: int, shard: Shard, link: Link) -> None:
        self._run = run
        self._generation = generation
        self._rank = rank
        self._shard = shard
        self._link = link
        self._folder = Location.of(run.recipe.run.dir or "")
        self._store = CheckpointStore(self._folder / "checkpoints")
        self._thread = ThreadPoolExecutor(1)
        self._writing: Future[bool] | None = None
        self._given_up = False
        self._last_progress_at = 0.0
        self._stall_limit = STALL_SECONDS
        self._owed = False
        self._failing_since: float | None = None
        self.last_problem = "it does not answer"

    def close(self) -> None:
        """Wait for the thread to end. A released rank gives its write up at the next slice."""
        self._thread.shutdown()

    def _collect(self) -> None:
        """Take in the result of the last write, if it has ended."""
        if self._writing and self._writing.done():
            written = self._writing.result()
            self._writing = None
            self._owed |= not written
            if written:
                self._stall_limit = STALL_SECONDS

    @property
    def needs_its_values(self) -> bool:
        """This is true while the state that is being written must stay as it is. Asking gives up a stalled write."""
        self._collect()
        if self._writing and not self._given_up and time.monotonic() - self._last_progress_at > self._stall_limit:
            # More patience each time, or storage that is only slow would never get a whole checkpoint.
            self._given_up = True
            self._stall_limit = 2 * self._stall_limit
        return self._writing is not None and not self._given_up

    @property
    def is_free(self) -> bool:
        """This is true if no write is running, not even one that was given up."""
        self._collect()
        return self._writing is None

    @property
    def owes_a_checkpoint(self) -> bool:
        """This is true if a write was given up, and the writer is free to make up for it."""
        return self.is_free and self._owed

    def wait(self) -> None:
        """Block until the current write is done or given up."""
        while self.needs_its_values and self._writing:
            wait([self._writing], timeout=0.1)

    def start(self, progress: Progress, values: ReadValues, after: Future[float] | None = None) -> None:
        """Start a write, which first waits for `after`, the copy that the values come from.

        If the last write is still stuck, this checkpoint is owed instead.
        """
        self._owed = not self.is_free
        if not self._owed:
            self._given_up = False
            self._last_progress_at = time.monotonic()
            self._writing = self._thread.submit(self._write, progress, values, after)

    def _write(self, progress: Progress, values: ReadValues, after: Future[float] | None) -> bool:
        """Write the shard and tell the driver. Return False if the write was given up."""
        furthest = -1
        attempt = self._generation.attempt

        def read_and_note_progress(number: int, kind: str) -> bytes | memoryview:
            nonlocal furthest
            if number > furthest:  # a retry from the start is no progress
                furthest = number
                self._last_progress_at = time.monotonic()
                self._link.steps += 1
            data = values(number, kind)
            if self._given_up or self._link.is_released:
                raise DamagedState("the state has moved on")
            return data

        file = self._store.shard_file(progress.iteration, self._rank, attempt)
        if after:
            after.result()
        if self._link.is_released:
            return False
        try:
            if self._generation.number and self._folder.is_local and not os.path.exists(self._folder.path):
                raise FileNotFoundError(errno.ENOENT, "the run's folder was moved or deleted")
            self._store.begin(progress.iteration, attempt)
            shard = write_shard(self._shard, read_and_note_progress, file)
        except DamagedState:
            return False
        except OSError as error:
            if is_transient(error):
                return self._try_later(file, error)
            full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
            fix = (
                "the disk is full; free space or lower checkpoint.keep" if full else "check the storage and its access"
            )
            raise SaveFailed(f"{file} could not be written ({error.strerror or error}): {fix}") from error
        self._link.send(Saved(self._rank, progress, shard))
        self._failing_since = None
        return True

    def _try_later(self, file: Location, error: OSError) -> bool:
        """Note a transient error and return False, or raise `SaveFailed` once writes have failed for too long.

        An outage ends the run at the storage's time-out. An error that outlasts it will not pass.
        """
        self.last_problem = str(error.strerror or error)
        self._failing_since = self._failing_since or time.monotonic()
        if (seconds := time.monotonic() - self._failing_since) > 2 * self._run.recipe.checkpoint.storage_timeout:
            raise SaveFailed(f"{file} could not be written, nor any checkpoint for {seconds:.0f} s: {error}") from error
        return False
