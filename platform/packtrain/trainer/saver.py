"""Snapshots and checkpoints of a rank's state, taken while the next iteration computes.

Only the optimiser's step changes the state, so a copy may run from the end of one step to the start of the next.
Two slots take turns. A collective comes before each step, so when any rank starts to overwrite one iteration's
snapshot, every rank has finished the following one: a complete snapshot always exists.
"""

from __future__ import annotations

import contextlib
import errno
import time
from collections.abc import Iterator
from concurrent.futures import Future

from packtrain.checkpoint.shards import Values, write_shard
from packtrain.checkpoint.snapshot import Slot, Snapshot
from packtrain.checkpoint.state import Progress, plan_shard
from packtrain.checkpoint.store import CheckpointStore
from packtrain.node.link import Link, SaveFailed
from packtrain.node.messages import Launch, Saved, Taken
from packtrain.storage import Location
from packtrain.trainer.mesh import Mesh
from packtrain.trainer.rank_state import View
from packtrain.trainer.slot_filling import GpuFiller, HostFiller
from packtrain.trainer.snapshot_budget import SnapshotBudget


class Saver:
    def __init__(self, launch: Launch, mesh: Mesh, views: list[View], link: Link) -> None:
        self._launch, self._mesh, self._views, self._link = launch, mesh, views, link
        self._shard = plan_shard([view.slice for view in views], launch.config.parameters)
        self._store = CheckpointStore(Location.of(launch.recipe.run.dir or "") / "checkpoints")
        self._slots = [Slot(self._shard.size) for _ in range(2 if launch.snapshots else 0)]
        from_gpu = mesh.on_gpu and not launch.recipe.memory.offload
        self._filler = GpuFiller(views, self._shard, mesh.device) if from_gpu else HostFiller(views, self._shard)
        self._copier, self._writer = mesh.helper_thread(), mesh.helper_thread()
        self._copying: Future[float] | None = None
        self._writing: dict[int, Future[None]] = {}  # by slot
        self._taken = self._unreplicated = 0
        self._budget = SnapshotBudget(launch.recipe.checkpoint.snapshot_budget, time.perf_counter())
        self.last_checkpoint = launch.last_checkpoint

    def wants_snapshot(self) -> bool:
        """Whether the last one is safe, a slot is free, and the budget has paid for all before."""
        while not self._link.replicated.empty():
            replicated = self._link.replicated.get()
            self._unreplicated -= 1
            self._charge_cpu(replicated.cost)
            self._budget.transferred(replicated.seconds)
        for slot in [slot for slot, writing in self._writing.items() if writing.done()]:
            self._writing.pop(slot).result()
        free = bool(self._slots) and self._taken % 2 not in self._writing
        return self._budget.allows(time.perf_counter()) and free and not self._unreplicated

    def saw_iteration(self, communication_seconds: float) -> None:
        self._budget.saw_iteration(communication_seconds, transferring=self._unreplicated > 0)

    def _charge_cpu(self, seconds: float) -> None:
        if not self._mesh.on_gpu:  # on a GPU, host threads take nothing from training
            self._budget.charge(seconds)

    def save(self, progress: Progress, checkpoint: bool) -> None:
        """Start a snapshot and, from it, a checkpoint. Without memory for snapshots, write one before returning."""
        if checkpoint:
            self.last_checkpoint = progress.iteration
        with self._saving():
            if not self._slots:
                self._write(progress, self._live_values)
                return
            self.wait_for_copy()
            number = self._taken % 2
            if writing := self._writing.pop(number, None):
                writing.result()
        self._taken += 1
        self._unreplicated += 1
        self._filler.state_is_ready()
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
                self._budget.charge(time.perf_counter() - started)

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

    def _live_values(self, number: int, kind: str) -> memoryview:
        return self._views[number].tensors[kind].view(-1).cpu().numpy().data.cast("B")

    def _copy(self, progress: Progress, number: int) -> float:
        started, slot, launch = time.thread_time(), self._slots[number], self._launch
        slot.stamp = 0
        self._filler.fill(slot)
        slot.stamp = progress.iteration
        snapshot = Snapshot(launch.generation, self._mesh.rank, launch.layout.world_size, number, progress, self._shard)
        self._link.send(Taken(snapshot, slot.path))
        return time.thread_time() - started

    def _write(self, progress: Progress, values: Values) -> None:
        file = self._store.shard_file(progress.iteration, self._mesh.rank, self._launch.attempt)
        try:
            shard = write_shard(self._shard, values, file)
        except OSError as error:
            full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
            fix = (
                "the disk is full; free space or lower checkpoint.keep" if full else "check the storage and its access"
            )
            raise SaveFailed(f"{file} could not be written ({error.strerror or error}): {fix}") from error
        self._link.send(Saved(self._mesh.rank, progress, shard))
