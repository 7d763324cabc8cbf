"""A rank that waits for calls. All ranks get the same ones in the same order, with any `Finish` after them."""

from __future__ import annotations

import contextlib
import functools
from collections import defaultdict, deque
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from packtrain.data.steps.rows import StepRows
from packtrain.node.calls import Answer, Call, ReadWeights, ScoreRows, TrainOn, Values
from packtrain.trainer.kernel_trials import DTYPES
from packtrain.trainer.loop import Loop
from packtrain.trainer.objectives.teacher import ResidentTeacher
from packtrain.trainer.saving.rank_state import View
from packtrain.trainer.serving.batches import batch_of
from packtrain.trainer.serving.initial import InitialWeights
from packtrain.trainer.step.feed import Feed, Work, own_share
from packtrain.trainer.step.rank import Rank
from packtrain_models.batch import TokenBatch
from packtrain_models.boxes import Slice
from packtrain_models.layers.output import Outputs

# The watchdog allows a micro-batch five times as long as the longest of the last 20 iterations took.
_REMEMBERED_STEPS = 10
_LARGER = 1.5


class Server:
    def __init__(self, rank: Rank, feed: Feed) -> None:
        self._rank = rank
        self._launch = launch = rank.launch
        self._teacher = launch.distilling and ResidentTeacher(launch.distilling, rank.spec, rank.mesh, rank.link)
        self._initial = InitialWeights(rank)
        self._recent_sizes = deque[int](maxlen=_REMEMBERED_STEPS)
        rank.clock.laps_are_apart = True
        self._loop = Loop(rank, feed)
        self._views: dict[str, list[View]] = defaultdict(list)
        for view in self._loop.views:
            self._views[view.slice.name].append(view)

    def run(self) -> None:
        link = self._rank.link
        while self._loop.goes_on:
            self._rank.engine.updater.wait_for_weights()
            link.phase = "waiting"
            call = link.calls.get()
            link.phase = "training"  # so that the watchdog allows it as long as it does an iteration
            link.steps += 1
            self._rank.clock.restart()
            if isinstance(call, Call):
                self._carry_out(call)
            else:
                self._loop.finish_between_iterations()
        self._loop.end()

    def _carry_out(self, call: Call) -> None:
        rank = self._rank
        task = call.task()
        if isinstance(task, TrainOn):
            return self._train(task)
        if not self._recent_sizes:
            rank.link.phase = "scoring"
        value = self._score(task) if isinstance(task, ScoreRows) else self._weights(task)
        rank.link.send(Answer(call.number, rank.mesh.rank, rank.progress.iteration, value))

    def _is_usual(self, tokens: int) -> bool:
        """Whether the watchdog's patience, which follows the last iterations, will do for a micro-batch this large."""
        return tokens <= _LARGER * max(self._recent_sizes, default=0)

    def _train(self, task: TrainOn) -> None:
        iteration = self._rank.progress.iteration + 1
        self._rank.link.phase = "training" if self._is_usual(task.largest) else "first iteration"
        is_skipped = self._launch.recipe.data.skips(iteration)
        self._recent_sizes.append(0 if is_skipped else task.largest)

        def batch_to_check() -> TokenBatch:
            assert task.to_check is not None
            return self._work([task.to_check], task.global_size, iteration).batches[0]

        micro_batches = [] if is_skipped else task.micro_batches
        self._loop.iterate(functools.partial(self._work, micro_batches, task.global_size, iteration), batch_to_check)

    def _work(self, micro_batches: list[StepRows], global_size: int, iteration: int) -> Work:
        launch = self._launch
        batches = [batch_of(rows, launch) for rows in micro_batches]
        if self._teacher:
            fields = self._teacher.fields(batches, iteration, launch.micro_size(iteration))
            batches = [replace(batch, fields=each) for batch, each in zip(batches, fields, strict=True)]
            self._rank.clock.mark("compute")
        lengths = [length for rows in micro_batches for length in rows.lengths.tolist()]
        trained = sum(len(batch.trained) for batch in batches)
        shared = sum(sum(batch.lengths) - len(batch.tokens) for batch in batches)
        flops = launch.config.flops(lengths, trained, shared)
        return Work(self._own(batches, iteration), sum(lengths), trained, flops, global_size=global_size)

    def _own(self, batches: list[TokenBatch], iteration: int, whole: bool = False) -> list[TokenBatch]:
        mesh = self._rank.mesh
        tiles = self._launch.tiles(iteration)
        return [own_share(batch, self._launch, mesh, tiles, whole).to(mesh.device) for batch in batches]

    def _score(self, task: ScoreRows) -> np.ndarray | None:
        rank = self._rank
        batches = [batch_of(rows, self._launch) for rows in task.micro_batches]

        def log_probs(outputs: Outputs) -> Tensor:
            if task.temperature == 1:
                return -outputs.token_losses()
            return outputs.token_statistics(temperature=task.temperature).log_probs

        if not self._is_usual(max(len(rows.tokens) for rows in task.micro_batches)):
            rank.link.phase = "scoring"
        if task.initial:
            self._loop.saver.wait_for_copy()
        with self._initial.in_place() if task.initial else contextlib.nullcontext():
            scores = list(rank.stage.forward(self._own(batches, rank.progress.iteration + 1, whole=True), log_probs))
        return torch.cat(scores).cpu().numpy() if rank.mesh.speaks_for_its_replica else None

    def _weights(self, task: ReadWeights) -> list[Values]:
        found = []
        for name, box in task.slices:
            precision = "fp32" if self._launch.config.parameters[name].buffer else task.precision
            for (_, held), tensors in self._views[name]:
                if part := held.overlap(box):
                    values = tensors["weight"].detach()[part.within(held)].to(DTYPES[precision]).cpu()
                    found.append(Values(Slice(name, part), precision, values.flatten().view(torch.uint8).numpy()))
        return found
