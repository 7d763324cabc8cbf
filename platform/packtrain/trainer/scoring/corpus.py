"""Scoring the samples of the corpus before training begins.

The run's own ranks do it, and only for the samples that the run will draw. Each replica stores its share as it goes,
so after a fault or a resize only the missing samples are scored.
"""

from __future__ import annotations

import functools
import time

import numpy as np
import torch

from packtrain.data.order.plan import Needed
from packtrain.node.launch import LayoutPlan, RankSpec
from packtrain.node.link import Link
from packtrain.node.messages import Scored
from packtrain.trainer.communication.mesh import Mesh
from packtrain.trainer.scoring.scores import scores_of
from packtrain.trainer.step.feed import Feed
from packtrain.trainer.step.pipeline import PipelineStage

STORE_SECONDS = 10.0  # between two writes of a replica's scores


class CorpusScoring:
    """Scores the samples that the run needs from `first_iteration` on. Creating it finds out which are `missing`."""

    def __init__(self, link: Link, plan: LayoutPlan, spec: RankSpec, mesh: Mesh, first_iteration: int) -> None:
        assert plan.scoring is not None
        self._plan = plan.scoring
        self._store = plan.scoring.store
        self._link = link
        self._spec = spec
        self._mesh = mesh
        self._store.refresh()
        needed = plan.run.data.needed(first_iteration, plan.run.last_iteration)
        self.missing = [missing for missing in map(self._missing_of, needed) if len(missing.samples)]
        self._needed_count = sum(len(group.samples) for group in needed)
        self._scored_count = self._needed_count - sum(len(group.samples) for group in self.missing)

    def _missing_of(self, needed: Needed) -> Needed:
        """Return the samples that any rank lacks. A rank that was given up for lost may store more while they look."""
        mesh = self._mesh
        lacking = self._store.lacks(needed.packing.key, needed.samples, mesh.rank, mesh.layout.world_size)
        votes = mesh.sum_(mesh.to_device(torch.from_numpy(lacking).float()))
        return needed._replace(samples=needed.samples[votes.cpu().numpy() > 0])

    def report(self) -> None:
        """Tell the driver how many samples have their scores."""
        if self._mesh.rank == 0:
            self._link.send(Scored(self._scored_count, self._needed_count, self._plan.scorer.model))

    def score(self, stage: PipelineStage) -> bool:
        """Score the missing samples with this stage's model. Return False if the ranks were asked to finish first."""
        self._link.activity = "scoring"
        feed = Feed(stage.plan, self._spec, stage.mesh)
        if not all(self._score_packing(missing, stage, feed) for missing in self.missing):
            return False
        stage.mesh.barrier()
        self._store.refresh()
        return True

    def _score_packing(self, missing: Needed, stage: PipelineStage, feed: Feed) -> bool:
        mesh = stage.mesh
        read_scores = functools.partial(scores_of, plan=self._plan)
        unstored: dict[int, np.ndarray] = {}  # by sample
        stored_at = time.monotonic()
        samples_left = len(missing.samples)
        for work in feed.for_scoring(missing):
            scores = list(stage.forward(work.batches, read_scores))
            if mesh.reports_for_replica and work.score_rows:
                by_sample = torch.cat(scores).cpu().split(list(work.score_rows.values()))
                unstored |= {sample: rows.numpy() for sample, rows in zip(work.score_rows, by_sample, strict=True)}
            scored_by_all = min(samples_left, missing.phase.global_size)
            self._scored_count += scored_by_all
            samples_left -= scored_by_all
            votes = self._link.finish is not None, time.monotonic() - stored_at > STORE_SECONDS
            is_finishing, is_time_to_store = mesh.clock.read(mesh.sum_(mesh.send_to_device(votes)))
            if is_finishing or is_time_to_store or not samples_left:
                if unstored:
                    self._store.write(missing.packing.key, unstored)
                unstored = {}
                stored_at = time.monotonic()
                self.report()
            if is_finishing:
                return False
        return True
