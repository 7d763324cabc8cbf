"""A rank's work: load the state, then iterate."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import time
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from packtrain.checkpoint.shards import StateReader
from packtrain.checkpoint.snapshot import STAMP_BYTES, Slot
from packtrain.checkpoint.state import Progress
from packtrain.layout.gpus import rated_flops
from packtrain.layout.ranks import accumulation
from packtrain.metrics.records import RankRecord, source_fields, source_validation_fields, validation_fields
from packtrain.node.host import keep_freed_memory, peak_resident_memory
from packtrain.node.link import Diverged, Link
from packtrain.node.messages import Done, Launch, RankSpec, Ready
from packtrain.recipe.schedule import learning_rate
from packtrain.trainer.communication.mesh import Mesh, join
from packtrain.trainer.engine.engine import Engine
from packtrain.trainer.engine.shard_model import build_model, initial_source
from packtrain.trainer.exact.cross_check import check_interval, cross_check, state_digest
from packtrain.trainer.objectives.reference import ReferenceScorer
from packtrain.trainer.profiling import traced
from packtrain.trainer.saving.rank_state import View, load_state, views_to_save
from packtrain.trainer.saving.saver import Saver
from packtrain.trainer.step import spikes
from packtrain.trainer.step.feed import Feed, Work
from packtrain.trainer.step.pipeline import PipelineStage
from packtrain.trainer.step.progress import advance, first_loss_scale, has_diverged, is_due, validated, without_update


class Totals(NamedTuple):
    """What all ranks must agree on in an iteration, summed over them in one collective."""

    gradient_square: float | None  # None if the iteration must be computed again
    asked_to_finish: float
    asked_for_checkpoint: float
    against_snapshot: float
    owe_a_checkpoint: float
    source_tokens: list[float]  # for each named source
    losses: list[float]  # the objective's `LossSums`


class Rank:
    def __init__(self, link: Link, launch: Launch, spec: RankSpec, mesh: Mesh) -> None:
        self.link, self.launch, self.spec, self.mesh, self.clock = link, launch, spec, mesh, mesh.clock
        self.engine = Engine(launch, mesh, lambda: build_model(launch, mesh, link))
        self.stage = PipelineStage(self.engine.model, mesh, link, launch)
        self.progress = launch.restore.progress if launch.restore else Progress(loss_scale=first_loss_scale(launch))
        self.engine.gradients.grid_exponent = self.progress.grid_exponent
        self._views = views_to_save(self.engine)
        self.saver = Saver(launch, mesh, self._views, link)
        link.device_phase = self.clock.device_phase
        link.is_waiting = lambda: self.clock.is_waiting
        self._is_loaded = False
        self._recipes = {phase.start: launch.recipe.at(phase.start) for phase in launch.data.phases}

    def load(self, initial_state: bool = False) -> None:
        """The state to go on from, or else the run's initial one. Frozen weights are read only the first time."""
        restore = None if initial_state else self.launch.restore
        saved = restore and StateReader(restore, None if restore.folder else self._read_snapshot)
        initial = functools.cache(lambda: initial_source(self.launch, self.spec))

        def fill(view: View) -> None:
            self.link.steps += 1
            if saved and self.launch.config.parameters[view.slice.name].trains:
                for kind, tensor in view.tensors.items():
                    tensor.copy_(torch.from_numpy(saved.read(*view.slice, kind)))
            else:
                initial().read(*view.slice, view.tensors["weight"])

        load_state(self.engine, fill, self.progress.iteration - self.progress.skipped_iterations, not self._is_loaded)
        self._is_loaded = True

    def _read_snapshot(self, key: str, offset: int, length: int) -> bytes:
        if key not in self.spec.local_snapshots:
            return self.link.read_snapshot(key, offset, length)
        path = self.spec.local_snapshots[key]
        with contextlib.closing(Slot(os.path.getsize(path) - STAMP_BYTES, path)) as slot:
            return slot.read_if(self.progress.iteration, offset, length)

    def run(self, feed: Feed) -> None:
        launch, link, saver = self.launch, self.link, self.saver
        batches, needs_checkpoint = feed.training(self.progress.iteration), False
        self.mesh.barrier()  # so that no rank's loading counts towards another's first iteration
        self.clock.start(self.engine.model)
        if launch.device == "cpu":
            keep_freed_memory()
        link.phase = "first iteration"
        link.send(Ready())
        if self._lacks_its_checkpoint():
            saver.save(self.progress, checkpoint=True)
        while self.progress.iteration < launch.iterations:
            with traced(launch.recipe, self.progress.iteration + 1, self.mesh.rank, link):
                record, totals = self.iterate(work := next(batches))
            iteration = self.progress.iteration
            last = iteration == launch.iterations
            has_validation = launch.data.phase(iteration).validation_samples
            if has_validation and (last or iteration % launch.recipe.train.validate_every == 0):
                record = self.validate(feed, record)
            checkpoint = last or self._wants_checkpoint(totals)
            if launch.recipe.train.exact:
                record = self._examine(feed, record, must=checkpoint or bool(totals.asked_to_finish))
            # The watchdog cannot know how long a new phase's iterations take.
            link.phase = "first iteration" if iteration + 1 in self._recipes or not work.batches else "training"
            link.send(record)
            if has_diverged(self.progress, launch.iterations, record.shared["loss_scale"]):
                skipped = self.progress.skipped_in_a_row
                raise Diverged(f"the run has diverged: {skipped} iterations in a row were skipped", iteration - skipped)
            if checkpoint or totals.asked_to_finish or not totals.against_snapshot:
                saver.save(self.progress, checkpoint or not launch.snapshots)
            self.clock.mark("saving")
            if totals.asked_to_finish:
                needs_checkpoint = bool(totals.asked_for_checkpoint) or not launch.snapshots
                break
        self.engine.optimizer.wait_for_weights()
        if saver.last_checkpoint < launch.iterations == self.progress.iteration:
            saver.save(self.progress, checkpoint=True)
        saver.finish(must_be_written=needs_checkpoint or self.progress.iteration == launch.iterations)

    def _lacks_its_checkpoint(self) -> bool:
        """Whether the state just restored is a branch's first, or one to be kept whose save a fault cut short."""
        progress, policy = self.progress, self.launch.recipe.checkpoint
        to_be_kept = is_due(progress, self.saver.last_checkpoint, policy.model_copy(update={"every": 0}))
        return self.launch.inherits or to_be_kept

    def _wants_checkpoint(self, totals: Totals) -> bool:
        due = is_due(self.progress, self.saver.last_checkpoint, self.launch.recipe.checkpoint)
        return due or bool(totals.owe_a_checkpoint or totals.asked_for_checkpoint)

    def _examine(self, feed: Feed, record: RankRecord, must: bool) -> RankRecord:
        """`must`: the state is about to be kept or handed on, so the ranks that made it are checked first."""
        launch, progress, iteration = self.launch, self.progress, self.progress.iteration
        train, layout, phase = launch.recipe.train, launch.layout, launch.data.phase(iteration)
        if layout.dp == 1 or not train.cross_check_budget:
            self.progress = replace(progress, agreed=iteration)
        else:
            steps = accumulation(phase.global_size, layout.dp, launch.micro_size(iteration))
            is_time = iteration - progress.agreed >= check_interval(train.cross_check_budget, steps, layout.pp)
            if must or is_time or iteration == launch.first_iteration:
                batch, scale = feed.for_checking(iteration), self._scales(iteration)[1]
                cross_check(self.engine, self.stage, batch, scale, self.spec.node, progress.agreed)
                self.progress = replace(progress, agreed=iteration)
        if iteration % train.digest_every == 0 or iteration == launch.iterations:
            record = replace(record, shared=record.shared | {"digest": state_digest(self._views, self.mesh)})
        self.clock.mark("compute")
        return record

    def _scales(self, iteration: int) -> tuple[float, float]:
        """fp16's loss scale, and all that the loss is multiplied by.

        The batch's weight is only summed with the norm, so the passes divide by a power of two near its tokens.
        """
        phase, loss_scale = self.launch.data.phase(iteration), self.progress.loss_scale
        loss_scale = loss_scale if self.launch.precision == "fp16" else 1.0
        return loss_scale, loss_scale / 2 ** (phase.global_size * phase.seq_len - 1).bit_length()

    def _gradients(self, work: Work, scale: float) -> Totals:
        gradients, clock = self.engine.gradients, self.clock
        losses = self.stage.train(self.engine, work.batches, scale, self.launch.deferred(self.progress.iteration + 1))
        square = self.engine.finish_gradients() if work.batches else losses.new_full((gradients.norm_terms,), math.nan)
        clock.mark("compute")
        self.saver.wait_for_copy()
        clock.mark("saving")
        return self._agree(square, work, losses)

    def iterate(self, work: Work) -> tuple[RankRecord, Totals]:
        engine, clock, before = self.engine, self.clock, self.progress
        phase = self.launch.data.phase(iteration := before.iteration + 1)
        recipe = self._recipes[phase.start]
        clock.mark("data")
        loss_scale, scale = self._scales(iteration)
        for _ in range(2):  # the second time on the grid that the first has found
            if (square := (totals := self._gradients(work, scale)).gradient_square) is not None:
                break
        self.progress = replace(before, grid_exponent=engine.gradients.grid_exponent)
        means = self.stage.losses.means(totals.losses)
        divisor = scale * (means.weight or 1)
        grad_norm = math.nan if square is None else math.sqrt(square) / divisor
        lr = learning_rate(recipe.optim, iteration, phase.iterations)
        outcome = self._advance(means.values["loss"], grad_norm, passed_over=not work.batches)
        if not outcome["skipped"]:
            clipping = max((grad_norm + 1e-6) / recipe.optim.clip, 1.0) if recipe.optim.clip else 1.0
            engine.step(recipe.optim, lr, divisor * clipping)
        clock.mark("optimizer")
        values = means.values if work.batches else dict.fromkeys(means.values)
        outcome |= {"pairs": means.pairs} if self.launch.objective.pairs else {}
        outcome |= source_fields(means.by_source, totals.source_tokens)
        record = self._record(work, **values, lr=lr, grad_norm=grad_norm, loss_scale=loss_scale, **outcome)
        self.saver.saw_iteration(record.phase_ms["communication"] / 1000)
        return record, totals

    def _advance(self, loss: float, grad_norm: float, passed_over: bool) -> dict[str, Any]:
        """Count the iteration, and decide whether it updates the weights. Returns that as fields of its record."""
        before, iteration = self.progress, self.progress.iteration + 1
        phase, finite = self.launch.data.phase(iteration), math.isfinite(grad_norm)
        recent = before.recent if phase.feeds_as(self.launch.data.phase(before.iteration)) else ()
        spike = finite and self._recipes[phase.start].train.skip_spikes and spikes.is_spike(recent, loss, grad_norm)
        if passed_over or spike:
            after = without_update(before, phase.global_size)
        else:
            nan = not finite and not math.isfinite(loss)
            after = advance(before, phase.global_size, not finite, nan, self.launch.precision == "fp16")
        self.progress = replace(after, recent=spikes.remember(recent, loss, grad_norm))
        if finite and not spike:
            return {"skipped": False}
        return {"skipped": True, "skip_cause": "data.skip" if passed_over else "spike" if spike else "not finite"}

    def _agree(self, square: Tensor, work: Work, losses: Tensor) -> Totals:
        """This is the iteration's one wait for the device."""
        finish, names, mesh = self.link.finish, self.launch.data.names, self.mesh
        votes = (
            finish is not None,
            finish is not None and finish.checkpoint,
            not self.saver.wants_snapshot(),
            self.saver.writer.owes_a_checkpoint,
        )
        counts_tokens = mesh.tensor.index == 0 and mesh.is_last_stage
        tokens = (work.source_tokens.get(name, 0) if counts_tokens else 0 for name in names)
        own = torch.cat((square.reshape(-1), mesh.send_to_device([*votes, *tokens]), self._once_a_replica(losses)))
        read, gradients = self.clock.read(mesh.sum_(own)), self.engine.gradients
        gradient_square = gradients.squared_norm(read[: gradients.norm_terms])
        finishing, checkpoint, no_snapshot, owing, *sums = read[gradients.norm_terms :]
        return Totals(
            gradient_square, finishing, checkpoint, no_snapshot, owing, sums[: len(names)], sums[len(names) :]
        )

    def _once_a_replica(self, losses: Tensor) -> Tensor:
        """Every rank of the last stage's group has the same."""
        return losses if self.mesh.tensor.index == 0 else torch.zeros_like(losses)

    def validate(self, feed: Feed, record: RankRecord) -> RankRecord:
        """Returns the iteration's record with the results."""
        self.link.phase = "validating"
        losses = self.stage.score(batch for work in feed.validation(self.progress.iteration) for batch in work.batches)
        means = self.stage.losses.means(self.clock.read(self.mesh.sum_(self._once_a_replica(losses))))
        self.clock.restart()
        shared = record.shared | validation_fields(means.values, means.tokens, self.launch.objective.kind == "lm")
        shared |= {"validation_pairs": means.pairs} if self.launch.objective.pairs else {}
        shared |= source_validation_fields(shared, means.by_source)
        self.progress = validated(self.progress, shared["validation_loss"], self.launch.recipe.checkpoint.keep_best)
        return replace(record, shared=shared)

    def _record(self, work: Work, **shared: Any) -> RankRecord:
        launch, device, progress = self.launch, self.mesh.device, self.progress
        counters = "iteration", "consumed_samples", "skipped_iterations", "nan_iterations"
        shared = {key: getattr(progress, key) for key in counters} | shared
        phase, micro_size = launch.data.phase(progress.iteration), launch.micro_size(progress.iteration)
        shared |= {"global_batch_size": phase.global_size, "micro_batch_size": micro_size, "seq_len": phase.seq_len}
        on_gpu = self.mesh.on_gpu
        peak = rated_flops(torch.cuda.get_device_name(device), launch.precision) if on_gpu else self.spec.core_flops
        return RankRecord(
            rank=self.mesh.rank,
            node=self.spec.node,
            layout=launch.layout,
            shared=shared | {"time": time.time()},
            tokens=work.tokens,
            trained_tokens=work.trained_tokens,
            flops=work.flops,
            peak_flops=peak,
            peak_memory=torch.cuda.max_memory_allocated(device) if on_gpu else peak_resident_memory(),
            **self.clock.lap(),
        )


def _choose_deterministic_kernels(launch: Launch) -> None:
    if launch.device == "cpu" or launch.recipe.memory.offload:
        torch.set_num_threads(1)  # where a CPU kernel is cut between threads changes its rounding
    if launch.device == "cuda":
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        torch.use_deterministic_algorithms(True)
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]


def train(link: Link, launch: Launch, spec: RankSpec) -> None:
    torch.set_flush_denormal(True)  # on a CPU they are slow, and a converged softmax is full of them
    torch.set_num_threads(spec.threads)
    if launch.recipe.train.exact:
        _choose_deterministic_kernels(launch)
    link.is_waiting = lambda: True
    mesh = join(launch, spec, link.store_descriptor)
    link.is_waiting = lambda: False
    rank = Rank(link, launch, spec, mesh)
    feed, may_train = Feed(launch, spec, rank.mesh), True
    if launch.objective.needs_reference:
        scorer = ReferenceScorer(launch, rank.mesh, link, rank.stage, feed)
        may_train = scorer.score_what_is_missing(functools.partial(rank.load, initial_state=True))
    if may_train:
        rank.load()
        rank.run(feed)
    link.phase = "done"
    link.send(Done(rank.progress.iteration))
