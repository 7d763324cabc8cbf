"""A rank that waits for the driver's calls. All ranks get the same calls in the same order, and then any `Finish`."""

from __future__ import annotations

import contextlib
import functools
import os
from collections import defaultdict, deque
from dataclasses import replace

import numpy as np
import torch

from packtrain.data.steps.rows import StepRows
from packtrain.node.calls import (
    OfferWeights,
    PlainTask,
    RankAnswer,
    RankCall,
    ReadWeights,
    SaveCheckpoint,
    ScoreRows,
    TrainOn,
    WeightOffer,
    WeightValues,
)
from packtrain.sampling.weight_stream import WeightServer
from packtrain.trainer.kernel_trials import DTYPES
from packtrain.trainer.loop import PendingStep, TrainingLoop
from packtrain.trainer.saving.rank_state import StateView
from packtrain.trainer.scoring.scores import target_log_probs
from packtrain.trainer.scoring.steps import StepScoring
from packtrain.trainer.serving.batches import batch_of
from packtrain.trainer.step.feed import Work, local_mismatched, local_share
from packtrain.trainer.step.rank import Rank
from packtrain_models.batch import TokenBatch
from packtrain_models.boxes import Slice

# The watchdog allows a micro-batch five times as long as the longest of the last 20 iterations took.
_REMEMBERED_STEPS = 10
_USUAL_GROWTH = 1.5


class CallServer:
    """Reads the steps that come from the driver. While it waits for one, it answers the driver's other calls."""

    def __init__(self, rank: Rank, loop: TrainingLoop) -> None:
        self._rank = rank
        self._loop = loop
        self._weight_server: WeightServer | None = None
        self._initial_model = loop.initial_model
        self._scoring = None
        if (scoring := rank.plan.scoring) and not scoring.scorer.is_stored_with_steps:
            self._scoring = StepScoring(rank, scoring, self._initial_model)
        self._recent_sizes = deque[int](maxlen=_REMEMBERED_STEPS)  # the tokens in each step's largest micro-batch
        rank.clock.idles_between_laps = True
        self._views: dict[str, list[StateView]] = defaultdict(list)  # by the tensor's name
        for view in loop.views:
            self._views[view.slice.name].append(view)

    def next_step(self) -> PendingStep | None:
        """Answer the driver's calls until one brings a step. Return None if the ranks are asked to finish instead."""
        rank = self._rank
        link = rank.link
        while True:
            rank.engine.updater.wait_for_weights()
            link.activity = "waiting"
            call = link.calls.get()
            link.activity = "training"  # so that the watchdog allows it as long as it does an iteration
            link.steps += 1
            rank.clock.restart()
            if not isinstance(call, RankCall):
                return None
            task = call.task()
            if self._weight_server and (isinstance(task, TrainOn) or (isinstance(task, ScoreRows) and task.initial)):
                self._weight_server.withdraw()
            if isinstance(task, TrainOn):
                return self._pending_step(task)
            if not self._recent_sizes:
                link.activity = "scoring"
            link.send(RankAnswer(call.number, rank.mesh.rank, rank.progress.iteration, self._answer(task)))

    def _answer(self, task: ScoreRows | PlainTask) -> object:
        match task:
            case ScoreRows():
                return self._score(task)
            case ReadWeights():
                return self._read_weights(task)
            case OfferWeights():
                return self._offer_weights(task)
            case SaveCheckpoint():
                self._loop.save_now()
                return None

    def _is_usual(self, tokens: int) -> bool:
        """Return whether the watchdog's patience, which follows the last iterations, suits a micro-batch this large."""
        return tokens <= _USUAL_GROWTH * max(self._recent_sizes, default=0)

    def _pending_step(self, task: TrainOn) -> PendingStep:
        iteration = self._rank.progress.iteration + 1
        self._rank.link.activity = "training" if self._is_usual(task.largest) else "first iteration"
        is_skipped = self._rank.run.recipe.data.skips(iteration)
        self._recent_sizes.append(0 if is_skipped else task.largest)

        def batch_to_check() -> TokenBatch:
            assert task.to_check is not None
            return self._work([task.to_check], task.global_size, iteration).batches[0]

        micro_batches = [] if is_skipped else task.micro_batches

        def load() -> Work:
            work = self._work(micro_batches, task.global_size, iteration)
            if is_skipped or task.mismatched is None:
                return work
            return replace(
                work, mismatched=local_mismatched(task.mismatched, self._rank.plan, self._rank.mesh, iteration)
            )

        return PendingStep(load, batch_to_check, task.settings)

    def _work(self, micro_batches: list[StepRows], global_size: int, iteration: int) -> Work:
        batches = [batch_of(rows, self._rank.plan) for rows in micro_batches]
        if self._scoring:
            batches = self._scoring.scored(batches, iteration)
        lengths = [length for rows in micro_batches for length in rows.lengths.tolist()]
        return Work.of(
            batches, self._local_shares(batches, iteration, trains=True), lengths, self._rank.run, global_size
        )

    def _local_shares(self, batches: list[TokenBatch], iteration: int, trains: bool) -> list[TokenBatch]:
        """Return this rank's shares on the device. Those that are only scored refer to their whole micro-batch."""
        mesh = self._rank.mesh
        shares = (local_share(batch, self._rank.plan, mesh, iteration, not trains, trains=trains) for batch in batches)
        return [share.to(mesh.device) for share in shares]

    def _score(self, task: ScoreRows) -> np.ndarray | None:
        """Return the log-probability of each trained token, on one rank of each replica."""
        rank = self._rank
        if not self._is_usual(max(len(rows.tokens) for rows in task.micro_batches)):
            rank.link.activity = "scoring"
        batches = [batch_of(rows, rank.plan) for rows in task.micro_batches]
        with self._initial_model.in_place() if task.initial else contextlib.nullcontext(rank.stage) as stage:
            shares = self._local_shares(batches, rank.progress.iteration + 1, trains=False)
            scores = list(stage.forward(shares, functools.partial(target_log_probs, temperature=task.temperature)))
        return torch.cat(scores).cpu().numpy() if rank.mesh.reports_for_replica else None

    def _offer_weights(self, task: OfferWeights) -> WeightOffer:
        """Let samplers read the slices that this rank would save, until the next step."""
        rank = self._rank
        if self._weight_server is None:
            shares = {
                view.slice: view.tensors["weight"].detach() for view in self._loop.views if "weight" in view.tensors
            }
            self._weight_server = WeightServer(shares, rank.spec.store)
            rank.link.until_closed.callback(self._weight_server.close)
        gpu = None
        if rank.mesh.on_gpu:
            torch.cuda.synchronize()  # the server's threads read on another stream than the one that updates
            if task.frees_memory:
                torch.cuda.empty_cache()
            visible = os.environ.get("CUDA_VISIBLE_DEVICES")
            gpu = visible.split(",")[rank.spec.device_index] if visible else str(rank.spec.device_index)
        self._weight_server.offer(rank.progress.iteration)
        return WeightOffer(self._weight_server.address, self._weight_server.password, rank.spec.node, gpu)

    def _read_weights(self, task: ReadWeights) -> list[WeightValues]:
        """Return the parts of the wanted slices that this rank would save."""
        found = []
        for name, box in task.slices:
            precision = "fp32" if self._rank.run.config.parameters[name].buffer else task.precision
            for (_, held), tensors in self._views[name]:
                if part := held.overlap(box):
                    values = tensors["weight"].detach()[part.within(held)].to(DTYPES[precision]).cpu()
                    found.append(WeightValues(Slice(name, part), precision, values.flatten().view(torch.uint8).numpy()))
        return found
