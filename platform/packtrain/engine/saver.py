"""Snapshots and checkpoints of a rank's state, taken while the next iteration computes.

Only the optimiser's step changes the state, so a copy may run from the end of one step to the start of the next.
Two slots take turns. A step is a collective, so when any rank starts to overwrite one iteration's snapshot,
every rank has finished the following one: a complete snapshot always exists.
"""

from __future__ import annotations

import contextlib
import errno
import time
from collections.abc import Iterator
from concurrent.futures import Future

import torch

from packtrain.checkpoint.shards import Values, write_shard
from packtrain.checkpoint.snapshot import Slot, Snapshot
from packtrain.checkpoint.state import KINDS, Progress, plan_shard
from packtrain.checkpoint.store import CheckpointStore
from packtrain.engine.deepspeed_state import View
from packtrain.engine.link import Link, SaveFailed
from packtrain.engine.mesh import Mesh
from packtrain.engine.messages import Launch, Saved, Taken
from packtrain.storage import Place

_SAVED_UP_SECONDS = 5.0  # the most budget that quiet times can put by


class Saver:
    def __init__(self, launch: Launch, mesh: Mesh, views: list[View], link: Link) -> None:
        self._launch, self._rank, self._views, self._link = launch, mesh.rank, views, link
        self._shard = plan_shard([view.slice for view in views])
        self._store = CheckpointStore(Place.of(launch.recipe.run.dir or "") / "checkpoints")
        self._slots = [Slot(self._shard.size) for _ in range(2 if launch.snapshots else 0)]
        self._copier, self._writer = mesh.helper_thread(), mesh.helper_thread()
        self._copying: Future[float] | None = None
        self._writing: dict[int, Future[None]] = {}  # by slot
        self._taken = self._unsecured = 0
        self._credit, self._credited_at = 0.0, time.perf_counter()
        self._stream = torch.cuda.Stream(mesh.device) if mesh.device.type == "cuda" else None
        largest = max((view.slice.box.size for view in views), default=0)
        self._staging = torch.empty(largest, pin_memory=True) if self._stream else None
        self.last_checkpoint = launch.last_checkpoint

    def wants_snapshot(self) -> bool:
        """Whether the last one is safe, a slot is free, and the budget has paid for all before."""
        budget, now = self._launch.recipe.checkpoint.snapshot_budget, time.perf_counter()
        self._credit = min(self._credit + budget * (now - self._credited_at), _SAVED_UP_SECONDS)
        self._credited_at = now
        while not self._link.secured.empty():
            self._unsecured -= 1
            self._charge_cpu(self._link.secured.get().cost)
        for slot in [slot for slot, writing in self._writing.items() if writing.done()]:
            self._writing.pop(slot).result()
        free = bool(self._slots) and self._taken % 2 not in self._writing
        return free and budget > 0 and self._credit >= 0 and not self._unsecured

    def _charge_cpu(self, seconds: float) -> None:
        if self._stream is None:  # on a GPU, host threads take nothing from training
            self._credit -= seconds

    def save(self, progress: Progress, checkpoint: bool) -> None:
        """Start a snapshot and, from it, a checkpoint. Without memory for snapshots, write one before returning."""
        if checkpoint:
            self.last_checkpoint = progress.iteration
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream())
        with self._saving():
            if not self._slots:
                self._write(progress, self._live_values)
                return
            self.wait_for_copy()
            number = self._taken % 2
            if writing := self._writing.pop(number, None):
                writing.result()
        self._taken += 1
        self._unsecured += 1
        self._copying = copying = self._copier.submit(self._copy, progress, number)

        def write() -> None:
            copying.result()
            self._write(progress, self._slots[number].values(self._shard, progress.iteration))

        if checkpoint:
            self._writing[number] = self._writer.submit(write)

    def wait_for_copy(self) -> None:
        """Call before the state changes."""
        if self._copying:
            started, copying, self._copying = time.perf_counter(), self._copying, None
            with self._saving():
                cost = copying.result()
            if self._taken > 2:  # a slot's first copy also pays for its pages, once
                self._charge_cpu(cost)
                self._credit -= time.perf_counter() - started

    def finish(self) -> None:
        self.wait_for_copy()
        with self._saving():
            for writing in self._writing.values():
                writing.result()

    @contextlib.contextmanager
    def _saving(self) -> Iterator[None]:
        """Tell the watchdog that this may take long."""
        before, self._link.phase = self._link.phase, "saving"
        yield
        self._link.phase = before

    def _live_values(self, number: int, kind: int) -> memoryview:
        tensor = self._views[number].tensors[kind].view(-1)
        if tensor.is_cuda and self._staging is not None:
            with torch.cuda.stream(self._stream):
                tensor = self._staging[: len(tensor)].copy_(tensor)
        return tensor.numpy().data.cast("B")

    def _copy(self, progress: Progress, number: int) -> float:
        started, slot, launch = time.thread_time(), self._slots[number], self._launch
        slot.stamp = 0
        for index, piece in enumerate(self._shard.pieces):
            for kind in range(len(KINDS)):
                slot.write(piece.offset + kind * piece.length, self._live_values(index, kind))
        slot.stamp = progress.iteration
        snapshot = Snapshot(launch.generation, self._rank, launch.layout.world_size, number, progress, self._shard)
        self._link.send(Taken(snapshot, slot.path))
        return time.thread_time() - started

    def _write(self, progress: Progress, values: Values) -> None:
        file = self._store.shard_file(progress.iteration, self._rank, self._launch.attempt)
        try:
            shard = write_shard(self._shard, values, file)
        except OSError as error:
            full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
            fix = (
                "the disk is full; free space or lower checkpoint.keep" if full else "check the storage and its access"
            )
            raise SaveFailed(f"{file} could not be written ({error.strerror or error}): {fix}") from error
        self._link.send(Saved(self._rank, progress, shard))
