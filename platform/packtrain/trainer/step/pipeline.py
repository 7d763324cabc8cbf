"""A pipeline stage's way through its micro-batches, on the schedule of `layout/schedule.py`.

DeepSpeed's pipeline engine wants a fixed number of micro-batches of one shape, and averages their losses.
Here their number and sizes vary, and the loss is weighted by tokens.
"""

from __future__ import annotations

import contextlib
import enum
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from packtrain.layout.schedule import StageSchedule
from packtrain.node.launch import LayoutPlan
from packtrain.node.link import Link
from packtrain.trainer.communication.mesh import Mesh
from packtrain.trainer.step.feed import Work, objective_reads_full_batch
from packtrain.trainer.step.loss_sums import LossSums
from packtrain_models.batch import TokenBatch
from packtrain_models.layers.deferral import WeightProduct
from packtrain_models.layers.model import ModelShard
from packtrain_models.layers.output import ScoreOutputs

if TYPE_CHECKING:
    from packtrain.trainer.engine.engine import Engine


class _Neighbour(enum.IntEnum):
    """Names an adjacent stage by its offset along the pipeline."""

    PREVIOUS = -1
    NEXT = 1


class PipelineStage:
    """Runs one stage's forward and backward passes, and exchanges activations with the neighbouring stages.

    Without a pipeline it is the only stage, sends nothing, and so is plain gradient accumulation.
    """

    def __init__(self, model: ModelShard, mesh: Mesh, link: Link, plan: LayoutPlan) -> None:
        self.model = model
        self.mesh = mesh
        self.link = link
        self.plan = plan
        self.losses = self._losses_at(1)
        self._counts_losses = mesh.context.index == 0 or not objective_reads_full_batch(plan.run)
        # The stages before this one may have nothing to train.
        self._sends_gradients = plan.run.config.first_trained_layer < min(
            model.layers, default=plan.run.config.num_hidden_layers
        )

    def _losses_at(self, iteration: int) -> LossSums:
        plan = self.plan
        section = plan.run.recipe.at(iteration).objective
        return LossSums(plan.run.objective, plan.run.data.names, plan.run.recipe.train.exact, section)

    def begin(self, iteration: int) -> None:
        """Create the objective anew if this iteration's phase has changed its settings."""
        if self.plan.run.recipe.at(iteration).objective != self.losses.section:
            self.losses = self._losses_at(iteration)

    def find_totals(self, work: Work) -> None:
        """Give the objective what it needs to know of this whole global batch, before any micro-batch of it."""
        mesh = self.mesh
        if not (mesh.is_last_stage and work.batches):
            return
        totals = {}
        if counts := self.losses.counts(work.batches):
            local = torch.stack(list(counts.values())) * (mesh.context.index == 0)
            with mesh.clock.waiting():
                totals = dict(zip(counts, mesh.dense_holders.sum_(local).float(), strict=True))
        if self.plan.run.objective.estimates_kl:
            totals["kl"] = mesh.send_to_device([work.estimated_kl])[0].float()
        self.losses.totals = totals

    def _no_losses(self) -> Tensor:
        return torch.zeros(self.losses.size, dtype=torch.float64, device=self.mesh.device)

    def _counted(self, sums: Tensor) -> Tensor:
        """Return the sums, or zeros if they only repeat those of the context-parallel group's first rank."""
        return sums if self._counts_losses else self._no_losses()

    def train(self, engine: Engine, batches: Sequence[TokenBatch], scale: float, most_deferred: int = 0) -> Tensor:
        """Accumulate the gradients of `scale` times the summed loss. The last stage returns its `LossSums`."""
        count = len(batches)
        deferral = self.model.execution.deferral
        schedule = StageSchedule(self.mesh.pipeline.index, self.mesh.pipeline.size, count, most_deferred)
        defers = schedule.deferred > 0
        sums = self._no_losses()
        in_flight: deque[tuple[Tensor | None, Tensor]] = deque()
        deferred: deque[list[WeightProduct]] = deque()
        grad_x = None
        with deferral.collecting() if defers else contextlib.nullcontext():
            for turn in range(count + schedule.lead):
                back = turn - schedule.lead
                x = self._exchange(_Neighbour.PREVIOUS, grad_x, batches[turn] if turn < count else None)
                out = grad_x = None
                while len(deferred) > schedule.may_wait(turn):
                    engine.gradients.add_deferred(deferred.popleft(), last=False)
                if turn < count:
                    x = x if x is None else x.requires_grad_(self._sends_gradients)
                    out = self.model(batches[turn], x, scale, self.losses)
                    in_flight.append((x, out))
                grad_out = self._exchange(_Neighbour.NEXT, out, batches[back] if back >= 0 else None)
                if back >= 0:
                    x, out = in_flight.popleft()
                    if grad_out is None:
                        sums += self.losses.term(out)
                        grad_out = F.pad(out.new_full((1,), scale), (0, len(out) - 1))
                    engine.backward(out, grad_out, back == count - 1, defers)
                    # If no earlier stage trains, `x` goes back in the gradient's place, only as a signal.
                    grad_x = None if x is None else x.grad if self._sends_gradients else x
                    if defers:
                        deferred.append(deferral.take())
                grad_out = None
                self.link.steps += 1
        self._exchange(_Neighbour.PREVIOUS, grad_x, None)
        while deferred:
            engine.gradients.add_deferred(deferred.popleft(), last=not deferred)
            self.link.steps += 1
        if offloader := self.model.execution.offloader:
            offloader.end_iteration()
        return self._counted(sums)

    def score(self, work: Work) -> Tensor:
        """Run one global batch's forward passes. The last stage returns its `LossSums`, and the others zeros."""
        self.find_totals(work)
        return self._counted(sum(map(self.losses.term, self.forward(work.batches, self.losses)), self._no_losses()))

    @torch.no_grad()
    def forward(self, batches: Iterable[TokenBatch], score: ScoreOutputs) -> Iterator[Tensor]:
        """Run the micro-batches without gradients. On the last stage, yield the result of `score` for each."""
        for batch in batches:
            out = self.model(batch, self._exchange(_Neighbour.PREVIOUS, None, batch), score=score)
            self._exchange(_Neighbour.NEXT, out, None)
            self.link.steps += 1
            if self.mesh.is_last_stage:
                yield out

    def _exchange(self, neighbour: _Neighbour, send: Tensor | None, receive_for: TokenBatch | None) -> Tensor | None:
        """Send to and receive from a neighbouring stage. Both are done at once, or NCCL would deadlock.

        `receive_for` is the micro-batch whose activations, or their gradients, are expected.
        """
        mesh = self.mesh
        model = self.model
        if not 0 <= mesh.pipeline.index + neighbour < mesh.pipeline.size:
            return None
        peer = mesh.pipeline.ranks[mesh.pipeline.index + neighbour]
        group = mesh.pipeline.group
        operations = [] if send is None else [dist.P2POp(dist.isend, send.detach().contiguous(), peer, group)]
        received = None
        if receive_for is not None:
            tokens = len(receive_for.tokens) // (mesh.layout.tensor if model.execution.tensor_group.sequence else 1)
            received = torch.empty(tokens, model.config.hidden_size, dtype=model.execution.dtype, device=mesh.device)
            operations.append(dist.P2POp(dist.irecv, received, peer, group))
        with mesh.clock.waiting():
            for work in dist.batch_isend_irecv(operations) if operations else ():
                work.wait()
        return received
