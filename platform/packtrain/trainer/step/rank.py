"""One iteration on a rank: from a global batch to new weights and a record. The caller decides when to save."""

from __future__ import annotations

import functools
import itertools
import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from packtrain.checkpoint.export import ReadBox
from packtrain.checkpoint.state import Progress, SavedState
from packtrain.layout.gpus import rated_flops
from packtrain.metrics.records import RankRecord, source_fields, source_validation_fields, validation_fields
from packtrain.node.host import peak_resident_memory
from packtrain.node.launch import LayoutPlan, RankSpec
from packtrain.node.link import Link
from packtrain.recipe.schedule import learning_rate
from packtrain.trainer.communication.mesh import Mesh
from packtrain.trainer.engine.engine import Engine
from packtrain.trainer.engine.shard_model import model_builder
from packtrain.trainer.evaluation.examiner import TaskScorer
from packtrain.trainer.evaluation.generating import gathering_reader
from packtrain.trainer.saving.loading import StateLoader
from packtrain.trainer.saving.rank_state import views_to_save
from packtrain.trainer.step import spikes
from packtrain.trainer.step.balance import Balance, RoutingTotals
from packtrain.trainer.step.feed import Work
from packtrain.trainer.step.pipeline import PipelineStage
from packtrain.trainer.step.progress import advance, first_loss_scale, validated, without_update

Vote = Callable[[], Sequence[float]]


class IterationTotals(NamedTuple):
    """Holds what all ranks must agree on in an iteration, summed over them in one collective."""

    gradient_square: float | None  # None if the iteration must be computed again
    votes: list[float]
    source_tokens: list[float]  # for each named source
    load: RoutingTotals  # of the experts
    losses: list[float]  # the objective's `LossSums`


class LossScales(NamedTuple):
    """Holds the factors that an iteration's loss is multiplied by before the backward pass."""

    fp16: float  # the loss scale, which is 1 in the other precisions
    total: float  # all that the summed loss is multiplied by


class Rank:
    """Holds one rank's engine, pipeline stage and counters, and trains or validates one iteration at a time."""

    def __init__(self, link: Link, plan: LayoutPlan, spec: RankSpec, mesh: Mesh) -> None:
        self.link = link
        self.plan = plan
        self.run = plan.run
        self.spec = spec
        self.mesh = mesh
        self.clock = mesh.clock
        self.engine = Engine(self.run, mesh, model_builder(plan, mesh, link))
        self.stage = PipelineStage(self.engine.model, mesh, link, plan)
        self._balance = Balance(self.run, mesh, self.engine.model)
        self._loader = StateLoader(link, self.run, spec, self.engine)
        self._set_progress(Progress(loss_scale=first_loss_scale(self.run)))
        link.device_timer = self.clock.device_timer
        link.is_waiting = lambda: self.clock.is_waiting
        self._recipes = {phase.start: self.run.recipe.at(phase.start) for phase in self.run.data.phases}

    def load(self, state: SavedState | None) -> None:
        """Take on a snapshot's or a checkpoint's state, or with None the run's initial weights."""
        self._loader.load(state)
        if state:
            self._set_progress(state.progress)

    def _set_progress(self, progress: Progress) -> None:
        self.progress = progress
        self.engine.gradients.grid_exponent = progress.grid_exponent

    def iterate(self, work: Work, vote: Vote = tuple, lr: float | None = None) -> tuple[RankRecord, list[float]]:
        """Train one iteration, and return its record and the summed votes.

        `vote` is called before the weights change. Its numbers come back summed over all ranks. `lr` replaces the
        schedule's rate.
        """
        iteration = self.progress.iteration + 1
        phase = self.run.data.phase(iteration)
        optim = self._recipes[phase.start].optim
        balance_weight = self._recipes[phase.start].moe.weight
        global_size = work.global_size or phase.global_size
        scales = self.scales(iteration)
        self.stage.begin(iteration)
        self.stage.find_totals(work)
        self.clock.mark("data")

        totals = self._gradients(work, scales.total, balance_weight, vote)
        if totals.gradient_square is None:  # exact mode's fixed-point scale overflowed or was too coarse
            totals = self._gradients(work, scales.total, balance_weight, vote)
        self.progress = replace(self.progress, grid_exponent=self.engine.gradients.grid_exponent)
        means = self.stage.losses.means(totals.losses)
        divisor = scales.total * (means.weight or 1)
        grad_norm = math.nan if totals.gradient_square is None else math.sqrt(totals.gradient_square) / divisor

        lr = learning_rate(optim, iteration, phase.iterations) if lr is None else lr
        outcome = self._advance(means.values["loss"], grad_norm, global_size, is_in_data_skip=not work.batches)
        with self.clock.during("optimizer"):
            if not outcome["skipped"]:
                clipping = max((grad_norm + 1e-6) / optim.clip, 1.0) if optim.clip else 1.0
                self.engine.step(optim, lr, divisor * clipping)
                self._balance.update(totals.load, balance_weight)

        values = means.values if work.batches else dict.fromkeys(means.values)
        outcome |= {"pairs": means.pairs} if self.run.objective.pairs else {}
        outcome |= source_fields(means.by_source, totals.source_tokens) | self._balance.fields(totals.load, iteration)
        outcome["global_batch_size"] = global_size
        record = self._record(work, **values, lr=lr, grad_norm=grad_norm, loss_scale=scales.fp16, **outcome)
        return record, totals.votes

    def scales(self, iteration: int) -> LossScales:
        """Return the iteration's loss scales.

        The batch's weight is known only once it is summed with the gradient norm, so the passes divide by a power of
        two near the batch's tokens instead.
        """
        phase = self.run.data.phase(iteration)
        loss_scale = self.progress.loss_scale if self.run.precision == "fp16" else 1.0
        return LossScales(loss_scale, loss_scale / 2 ** (phase.global_size * phase.seq_len - 1).bit_length())

    def _gradients(self, work: Work, scale: float, balance_weight: float, vote: Vote) -> IterationTotals:
        """Run all forward and backward passes, reduce the gradients, and sum the iteration's totals over the ranks."""
        self._balance.begin(work.batches, scale * balance_weight)
        losses = self.stage.train(self.engine, work.batches, scale, self.plan.deferred(self.progress.iteration + 1))
        if work.batches:
            square = self.engine.finish_gradients()
        else:
            square = losses.new_full((self.engine.gradients.norm_terms,), math.nan)
        self.clock.mark("compute")
        votes = vote()
        self.clock.mark("saving")
        return self._agree(square, votes, work, losses)

    def _advance(self, loss: float, grad_norm: float, samples: int, is_in_data_skip: bool) -> dict[str, Any]:
        """Count the iteration, and decide whether it updates the weights. Return that as fields of its record."""
        before = self.progress
        iteration = self.progress.iteration + 1
        phase = self.run.data.phase(iteration)
        finite = math.isfinite(grad_norm)
        recent = before.recent if phase.has_same_batches_as(self.run.data.phase(before.iteration)) else ()
        spike = finite and self._recipes[phase.start].train.skip_spikes and spikes.is_spike(recent, loss, grad_norm)
        if is_in_data_skip or spike:
            after = without_update(before, samples)
        else:
            nan = not finite and not math.isfinite(loss)
            after = advance(before, samples, not finite, nan, self.run.precision == "fp16")
        self.progress = replace(after, recent=spikes.remember(recent, loss, grad_norm))
        if finite and not spike:
            return {"skipped": False}
        return {"skipped": True, "skip_cause": "data.skip" if is_in_data_skip else "spike" if spike else "not finite"}

    def _agree(self, square: Tensor, votes: Sequence[float], work: Work, losses: Tensor) -> IterationTotals:
        """Sum the iteration's totals over all ranks. This is the iteration's one wait for the device."""
        mesh = self.mesh
        tokens = [work.source_tokens.get(name, 0) * mesh.reports_for_replica for name in self.run.data.names]
        load = self._balance.end()
        model_sums = self._on_first_tensor_rank(torch.cat((load, losses)))
        local_sums = torch.cat((square.reshape(-1), mesh.send_to_device([*votes, *tokens]), model_sums))
        sums = iter(self.clock.read(mesh.sum_(local_sums)))
        return IterationTotals(
            gradient_square=self.engine.gradients.squared_norm(list(itertools.islice(sums, square.numel()))),
            votes=list(itertools.islice(sums, len(votes))),
            source_tokens=list(itertools.islice(sums, len(tokens))),
            load=self._balance.load(list(itertools.islice(sums, len(load)))),
            losses=list(sums),
        )

    def _on_first_tensor_rank(self, losses: Tensor) -> Tensor:
        """Return the sums on a tensor-parallel group's first rank, and zeros on the others, which have the same."""
        return losses if self.mesh.tensor.index == 0 else torch.zeros_like(losses)

    def validate(self, validation: Iterable[Work], record: RankRecord) -> RankRecord:
        """Score the validation samples, tasks and prompts, and return the iteration's record with the results."""
        self.link.activity = "validating"
        run = self.run
        iteration = self.progress.iteration
        shared = record.shared
        if run.data.phase(iteration).validation_samples:
            losses = functools.reduce(torch.add, map(self.stage.score, validation))
            means = self.stage.losses.means(self.clock.read(self.mesh.sum_(self._on_first_tensor_rank(losses))))
            shared = shared | validation_fields(means.values, means.tokens, self.stage.losses.cross_entropy)
            shared |= {"validation_pairs": means.pairs} if run.objective.pairs else {}
            shared |= source_validation_fields(shared, means.by_source)
        answers = TaskScorer(self.plan, self.mesh, self.stage, iteration).fields(
            self.spec, self.link, self._weight_reader
        )
        self.clock.restart()
        tasks = answers.get("tasks", {})
        scored_on = run.scored_on.get(run.data.phase(iteration).start)
        self.progress = validated(self.progress, shared.get("validation_loss"), tasks, run.recipe.checkpoint, scored_on)
        return replace(record, shared=shared | answers)

    def _weight_reader(self) -> ReadBox:
        self.engine.updater.wait_for_weights()
        return gathering_reader(views_to_save(self.engine), self.mesh)

    def _record(self, work: Work, **shared: Any) -> RankRecord:
        run = self.run
        device = self.mesh.device
        progress = self.progress
        counters = "iteration", "consumed_samples", "skipped_iterations", "nan_iterations"
        shared = {key: getattr(progress, key) for key in counters} | shared
        phase = run.data.phase(progress.iteration)
        micro_size = self.plan.micro_size(progress.iteration)
        shared |= {"micro_batch_size": micro_size, "seq_len": phase.seq_len}
        on_gpu = self.mesh.on_gpu
        peak = rated_flops(torch.cuda.get_device_name(device), run.precision) if on_gpu else self.spec.core_flops
        return RankRecord(
            rank=self.mesh.rank,
            node=self.spec.node,
            layout=self.mesh.layout,
            shared=shared | {"time": time.time()},
            tokens=work.tokens,
            trained_tokens=work.trained_tokens,
            shared_tokens=work.shared_tokens,
            flops=work.flops,
            peak_flops=peak,
            peak_memory=torch.cuda.max_memory_allocated(device) if on_gpu else peak_resident_memory(),
            **self.clock.lap(),
        )
