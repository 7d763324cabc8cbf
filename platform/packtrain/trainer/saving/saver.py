"""Snapshots and checkpoints of a rank's state, taken while the next iteration computes.

Only the optimiser's step changes the state, so a copy may run from the end of one update to the start of the next.
Two snapshot buffers take turns. A collective comes before each update, so when any rank starts to overwrite one
iteration's snapshot, every rank has finished the following one: a complete snapshot always exists. Where the
hosts have the memory, a third buffer stands in for one that a checkpoint is being written from.
"""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import replace

from packtrain.checkpoint.shards import ReadValues
from packtrain.checkpoint.snapshot import Slot, Snapshot
from packtrain.checkpoint.state import Progress, plan_shard
from packtrain.node.launch import Generation, RunSpec
from packtrain.node.link import Link, SaveFailed
from packtrain.node.messages import Taken
from packtrain.trainer.communication.mesh import Mesh
from packtrain.trainer.saving.checkpoint_writer import CheckpointWriter
from packtrain.trainer.saving.rank_state import StateView
from packtrain.trainer.saving.slot_filling import GpuFiller, HostFiller
from packtrain.trainer.saving.snapshot_budget import SnapshotBudget
from packtrain_models.boxes import Box


class Saver:
    """Copies a rank's state into snapshots in host memory, and writes checkpoints from those."""

    def __init__(self, run: RunSpec, generation: Generation, mesh: Mesh, views: list[StateView], link: Link) -> None:
        self._run = run
        self._generation = generation
        self._mesh = mesh
        self._link = link
        self._shard = plan_shard([view.slice for view in views], run.config.parameters)
        self._shard = replace(self._shard, digest=0 if run.recipe.train.exact else None)
        by_slice: dict[tuple[str, Box], StateView] = {view.slice: view for view in views}
        self._views = views = [by_slice[piece.name, piece.box] for piece in self._shard.slices()]
        self.writer = CheckpointWriter(run, generation, mesh.rank, self._shard, link)
        # A buffer takes no memory until it is first filled.
        self._buffers = [Slot(self._shard.size) for _ in range(generation.snapshots * (2 + generation.spare_buffer))]
        self._newest_buffer: int | None = None
        self._filled = set[int]()
        self._is_a_first_fill = False
        from_gpu = mesh.on_gpu and not run.recipe.memory.offload
        self._filler = GpuFiller(views, self._shard, mesh.device) if from_gpu else HostFiller(views, self._shard)
        self._copier = mesh.helper_thread()
        self._copying: Future[float] | None = None
        self._buffer_being_written = 0
        self._last_checkpoint_state: tuple[Progress, ReadValues] | None = None
        self._unreplicated = 0
        self._budget = SnapshotBudget(run.recipe.checkpoint.snapshot_budget, time.perf_counter())
        self.last_checkpoint = generation.last_checkpoint
        self.last_snapshot = 0
        link.until_closed.callback(self._close)

    def _close(self) -> None:
        """Let go of the buffers, once no thread uses them. The node's agent keeps those that it has opened."""
        self._copier.shutdown()
        self.writer.close()
        for buffer in self._buffers:
            buffer.close()

    def wants_snapshot(self) -> bool:
        """Return whether the last snapshot has its second copy, a buffer is free, and the budget allows another."""
        while not self._link.replicated.empty():
            replicated = self._link.replicated.get()
            self._unreplicated -= 1
            self._charge_cpu(replicated.cost)
            self._budget.transferred(replicated.seconds)
        return self._budget.allows(time.perf_counter()) and self._free_buffer() is not None and not self._unreplicated

    def _free_buffer(self) -> int | None:
        """Return a buffer that holds neither the newest snapshot nor a checkpoint that is being written."""
        busy = self._newest_buffer, self._buffer_being_written if self.writer.needs_its_values else None
        return next((number for number in range(len(self._buffers)) if number not in busy), None)

    def saw_iteration(self, communication_seconds: float) -> None:
        """Tell the snapshot budget how long an iteration waited for other ranks."""
        self._budget.saw_iteration(communication_seconds, transferring=self._unreplicated > 0)

    def _charge_cpu(self, seconds: float) -> None:
        if not self._mesh.on_gpu:  # on a GPU, host threads take nothing from training
            self._budget.charge(seconds)

    def save(self, progress: Progress, checkpoint: bool) -> None:
        """Start a snapshot and, from it, a checkpoint. Without memory for snapshots, write one before returning."""
        if checkpoint:
            self.last_checkpoint = progress.iteration
        self.wait_for_copy()
        with self._saving():
            if checkpoint or self._free_buffer() is None:
                self.writer.wait()
            if (number := self._free_buffer()) is None:
                self._write_checkpoint(progress, self._live_values)
                self.writer.wait()
                return
        self._newest_buffer = number
        self._is_a_first_fill = number not in self._filled
        self._filled.add(number)
        self.last_snapshot = progress.iteration
        self._unreplicated += 1
        self._filler.state_is_ready()
        self._copying = self._copier.submit(self._copy, progress, number)
        if checkpoint:
            self._buffer_being_written = number
            self._write_checkpoint(progress, self._buffers[number].values(self._shard, progress.iteration))

    def _write_checkpoint(self, progress: Progress, values: ReadValues) -> None:
        self._last_checkpoint_state = progress, values
        self.writer.start(progress, values, after=self._copying)

    def wait_for_copy(self) -> None:
        """Block until the current snapshot has been copied. Call this before the state changes."""
        if self._copying:
            started = time.perf_counter()
            copying = self._copying
            self._copying = None
            with self._saving():
                cost = copying.result()
            if not self._is_a_first_fill:  # a buffer's first copy also pays for its pages, once
                self._charge_cpu(cost)
                self._budget.charge(time.perf_counter() - started)

    def finish(self, must_be_written: bool) -> None:
        """Wait for the saves that are under way.

        With `must_be_written`, the last state saved was a checkpoint, which is retried until the storage's time-out.
        """
        self.wait_for_copy()
        timeout = self._run.recipe.checkpoint.storage_timeout
        deadline = time.monotonic() + timeout
        with self._saving():
            self.writer.wait()
            while must_be_written and self._last_checkpoint_state:
                if self.writer.is_free and not self.writer.owes_a_checkpoint:
                    return
                if time.monotonic() > deadline:
                    raise SaveFailed(f"no checkpoint could be written for {timeout:.0f} s: {self.writer.last_problem}")
                time.sleep(0.2)
                self._link.steps += 1
                if self.writer.is_free and self.writer.owes_a_checkpoint:
                    self.writer.start(*self._last_checkpoint_state)
                    self.writer.wait()

    @contextlib.contextmanager
    def _saving(self) -> Iterator[None]:
        """Tell the watchdog that this may take long."""
        before = self._link.activity
        self._link.activity = "saving"
        yield
        self._link.activity = before

    def _live_values(self, number: int, kind: str) -> memoryview:
        """Return a copy of one slice, since a write that is given up may still be running when the state changes."""
        return self._views[number].tensors[kind].view(-1).to("cpu", copy=True).numpy().data.cast("B")

    def _copy(self, progress: Progress, number: int) -> float:
        """Fill a snapshot buffer and announce it, on the helper thread. Return the CPU seconds that this took."""
        started = time.thread_time()
        buffer = self._buffers[number]
        if self._link.is_released:  # the state may come from a broken collective, and the buffer has a good one
            return 0.0
        buffer.stamp = 0
        self._filler.fill(buffer)
        if self._link.is_released:
            return 0.0
        buffer.stamp = progress.iteration
        snapshot = Snapshot(
            self._generation.number, self._mesh.rank, self._mesh.layout.world_size, number, progress, self._shard
        )
        # A path by way of this thread ends with it, so it can never lead to a buffer of the process's next generation.
        path = buffer.path.replace(f"/{os.getpid()}/", f"/{threading.get_native_id()}/", 1)
        self._link.send(Taken(snapshot, path))
        return time.thread_time() - started
