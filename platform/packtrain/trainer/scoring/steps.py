"""Scoring a step's micro-batches just before they are trained, for steps that are not known ahead."""

from __future__ import annotations

import contextlib
import functools

from packtrain.node.launch import ScoringPlan
from packtrain.trainer.scoring.initial_model import InitialModel
from packtrain.trainer.scoring.scores import scores_of, with_scores
from packtrain.trainer.scoring.second_model import load_second_model
from packtrain.trainer.step.feed import local_share
from packtrain.trainer.step.rank import Rank
from packtrain_models.batch import TokenBatch


class StepScoring:
    """Scores each step on the ranks that train it. A second model stays on them, at the trained model's layout."""

    def __init__(self, rank: Rank, plan: ScoringPlan, initial_model: InitialModel) -> None:
        self._rank = rank
        self._read_scores = functools.partial(scores_of, plan=plan)
        self._initial_model = initial_model
        self._second_model = plan.second_model and load_second_model(rank.link, plan.second_model, rank.spec, rank.mesh)

    def scored(self, batches: list[TokenBatch], iteration: int) -> list[TokenBatch]:
        """Return the replica's micro-batches with their scores, on the host. Only the last stage gets any scores."""
        mesh = self._rank.mesh
        second_model = self._second_model
        with contextlib.nullcontext(second_model) if second_model else self._initial_model.in_place() as stage:
            size = self._rank.plan.micro_size(iteration)
            shares = (local_share(batch, stage.plan, mesh, iteration, True, size) for batch in batches)
            on_device = (share.to(mesh.device) for share in shares)
            scores = [matrix.cpu() for matrix in stage.forward(on_device, self._read_scores)]
        self._rank.clock.mark("compute")
        return list(map(with_scores, batches, scores)) if mesh.is_last_stage else batches
