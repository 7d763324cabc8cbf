"""A rank's work: load the state, then iterate."""

from __future__ import annotations

import contextlib
import math
import os
import time
from dataclasses import replace

import torch

from packtrain.checkpoint.shards import StateReader
from packtrain.checkpoint.snapshot import STAMP_BYTES, Slot
from packtrain.checkpoint.state import Progress
from packtrain.engine.deepspeed_engine import Engine
from packtrain.engine.deepspeed_state import RankState, View
from packtrain.engine.feed import Feed, Work
from packtrain.engine.host import keep_freed_memory, peak_resident_memory
from packtrain.engine.link import Link
from packtrain.engine.mesh import join
from packtrain.engine.messages import Done, Launch, Ready, Seat
from packtrain.engine.pipeline import Stage
from packtrain.engine.profiling import traced
from packtrain.engine.saver import Saver
from packtrain.engine.shard_model import initial_weights
from packtrain.metrics.gpus import rated_flops
from packtrain.metrics.records import RankRecord
from packtrain.recipe.schedule import learning_rate

_SCALE_WINDOW = 1000  # good iterations before fp16's loss scale doubles


class Rank:
    def __init__(self, link: Link, launch: Launch, seat: Seat) -> None:
        torch.set_flush_denormal(True)  # on a CPU they are slow, and a converged softmax is full of them
        torch.set_num_threads(seat.threads)
        self.link, self.launch, self.seat = link, launch, seat
        self.mesh = join(launch, seat, link.store_descriptor)
        self.engine = Engine(launch, self.mesh)
        self.stage, self.feed = Stage(self.engine.model, self.mesh, link), Feed(launch, seat, self.mesh)
        self.progress = launch.restore.progress if launch.restore else Progress(loss_scale=first_loss_scale(launch))
        state = RankState(self.engine)
        self._load(state)
        self.saver = Saver(launch, self.mesh, state.to_save(), link)
        self.mesh.host_sum(0)  # so that no rank's loading counts towards another's first iteration
        self.clock = self.mesh.clock
        self.clock.start(self.engine.model)

    def _load(self, state: RankState) -> None:
        launch = self.launch
        saved = launch.restore and StateReader(launch.restore, None if launch.restore.folder else self._read_snapshot)
        initial = None if saved else initial_weights(launch, self.seat)

        def fill(view: View) -> None:
            self.link.steps += 1
            if initial:
                initial.read(*view.slice, view.tensors[0])
            if saved:
                for kind, tensor in enumerate(view.tensors):
                    tensor.copy_(torch.from_numpy(saved.read(*view.slice, kind)))

        state.load(fill, self.progress.iteration - self.progress.skipped_iterations)

    def _read_snapshot(self, key: str, offset: int, length: int) -> bytes:
        if key not in self.seat.local_snapshots:
            return self.link.read_snapshot(key, offset, length)
        path = self.seat.local_snapshots[key]
        with contextlib.closing(Slot(os.path.getsize(path) - STAMP_BYTES, path)) as slot:
            return slot.read_if(self.progress.iteration, offset, length)

    def run(self) -> None:
        launch, link, saver = self.launch, self.link, self.saver
        every, feed = launch.recipe.checkpoint.every, self.feed.training(self.progress.consumed_samples)
        if launch.device == "cpu":
            keep_freed_memory()
        link.phase = "first iteration"
        link.send(Ready())
        while self.progress.iteration < launch.iterations:
            with traced(launch.recipe, self.progress.iteration + 1, self.mesh.rank, link):
                record = self.iterate(next(feed))
            iteration, finish = self.progress.iteration, link.finish
            # All ranks must agree on whether to go on and whether to save.
            votes = finish is not None, finish is not None and finish.checkpoint, not saver.wants_snapshot()
            finishing, checkpoint, no_snapshot = self.mesh.host_sum(*votes)
            last = iteration == launch.iterations
            if launch.data.validation_samples and (last or iteration % launch.recipe.train.validate_every == 0):
                record = replace(record, validation=self.validate())
            link.phase = "training"
            link.send(record)
            # "Due" rather than "a multiple", so that a save which a fault cut short is made up for.
            due = bool(every) and iteration // every > saver.last_checkpoint // every
            if due or last or finishing or not no_snapshot:
                saver.save(self.progress, due or last or bool(checkpoint) or not launch.snapshots)
            self.clock.mark("saving")
            if finishing:
                break
        if saver.last_checkpoint < launch.iterations == self.progress.iteration:
            saver.save(self.progress, checkpoint=True)
        saver.finish()

    def iterate(self, work: Work) -> RankRecord:
        launch, mesh, engine, clock, before = self.launch, self.mesh, self.engine, self.clock, self.progress
        clock.mark("data")
        counts_for_replica = mesh.is_first and mesh.tensor_rank == 0
        (trained_tokens,) = mesh.host_sum(work.trained_tokens if counts_for_replica else 0)
        clock.mark("communication")
        loss_scale = before.loss_scale if launch.precision == "fp16" else 1.0
        # DeepSpeed averages over the replicas, but the loss is a sum over the global batch by its token count.
        loss = self.stage.train(engine, work.batches, loss_scale * launch.layout.dp / max(trained_tokens, 1))
        clock.mark("compute")
        engine.reduce_gradients()
        clock.mark("communication")
        self.saver.wait_for_copy()
        clock.mark("saving")
        lr = learning_rate(launch.recipe.optim, before.iteration + 1, launch.iterations)
        grad_norm = engine.step(lr, loss_scale)
        clock.mark("optimizer")
        loss_sum, skipped = loss.item(), not math.isfinite(grad_norm)
        nan = skipped and mesh.host_sum(not math.isfinite(loss_sum))[0] > 0
        self.progress = advance(before, launch.recipe.batch.global_size, skipped, nan, launch.precision == "fp16")
        return self._record(work, loss_sum, lr=lr, grad_norm=grad_norm, loss_scale=loss_scale, skipped=skipped)

    def validate(self) -> tuple[float, int]:
        """This replica's summed loss and its tokens."""
        self.link.phase = "validating"
        scores = [
            (self.stage.score(self.engine.forward, work.batches), work.trained_tokens)
            for work in self.feed.validation()
        ]
        self.mesh.host_sum(0)
        self.clock.restart()
        return sum(loss for loss, _ in scores), sum(tokens for _, tokens in scores)

    def _record(self, work: Work, loss_sum: float, **shared: float) -> RankRecord:
        launch, device, progress = self.launch, self.mesh.device, self.progress
        counters = "iteration", "consumed_samples", "skipped_iterations", "nan_iterations"
        shared = {key: getattr(progress, key) for key in counters} | shared
        shared |= {"global_batch_size": launch.recipe.batch.global_size, "micro_batch_size": launch.micro_size}
        cuda = device.type == "cuda"
        peak = rated_flops(torch.cuda.get_device_name(device), launch.precision) if cuda else self.seat.core_flops
        return RankRecord(
            self.mesh.rank, self.seat.node, launch.layout, shared | {"time": time.time()},
            work.tokens, work.trained_tokens, work.flops, loss_sum,
            peak_flops=peak,
            peak_memory=torch.cuda.max_memory_allocated(device) if cuda else peak_resident_memory(),
            **self.clock.lap(),
        )  # fmt: skip


def first_loss_scale(launch: Launch) -> float:
    """About the batch's tokens, which the loss is divided by: a small batch then starts without overflowing."""
    return 2.0 ** min((launch.recipe.batch.global_size * launch.data.seq_len).bit_length(), 16)


def advance(before: Progress, samples: int, skipped: bool, nan: bool, scaling: bool) -> Progress:
    scale, streak = before.loss_scale, 0 if skipped else (before.good_streak + 1) % _SCALE_WINDOW
    if scaling and streak == 0:
        scale = max(scale / 2, 1.0) if skipped else scale * 2
    counts = before.skipped_iterations + skipped, before.nan_iterations + nan
    return Progress(before.iteration + 1, before.consumed_samples + samples, *counts, scale, streak)


def train(link: Link, launch: Launch, seat: Seat) -> None:
    rank = Rank(link, launch, seat)
    rank.run()
    link.phase = "done"
    link.send(Done(rank.progress.iteration))
