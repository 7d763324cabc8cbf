"""Scoring a run's samples before it trains, with a model that need not be held afterwards.

The same ranks do it, and only for the samples that the run will draw. Each replica stores its share as it goes, so
after a fault or a resize only what is missing is scored.
"""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from packtrain.data.order.plan import Needed, Packing
from packtrain.node.link import Link
from packtrain.node.messages import Launch, Scored
from packtrain.trainer.communication.mesh import Mesh
from packtrain.trainer.step.feed import Feed
from packtrain.trainer.step.pipeline import PipelineStage
from packtrain_models.layers.output import ScoreOutputs

STORE_SECONDS = 10.0


class ScoreStore(Protocol):
    def lacks(self, packing: Packing, samples: np.ndarray, rank: int, ranks: int) -> np.ndarray:
        """A sample is scored if any rank finds it lacking."""

    def store(self, packing: Packing, samples: Sequence[int], counts: Sequence[int], scores: np.ndarray) -> None:
        """`counts` has each sample's rows of `scores`."""


class Scoring:
    """Making one finds out what is `missing`. `scorer` names the model in the run's log."""

    def __init__(self, launch: Launch, mesh: Mesh, link: Link, store: ScoreStore, scorer: str) -> None:
        self._mesh = mesh
        self._link = link
        self._store = store
        self._scorer = scorer
        needed = launch.data.needed(launch.first_iteration, launch.last_iteration)
        self.missing = [each for each in map(self._missing, needed) if len(each.samples)]
        self._total = sum(len(each.samples) for each in needed)
        self._done = self._total - sum(len(each.samples) for each in self.missing)

    def _missing(self, needed: Needed) -> Needed:
        """The samples that any rank lacks. A rank that was given up for lost may store more while they look."""
        mesh = self._mesh
        lacking = self._store.lacks(needed.packing, needed.samples, mesh.rank, mesh.layout.world_size)
        votes = mesh.sum_(mesh.to_device(torch.from_numpy(lacking).float()))
        return needed._replace(samples=needed.samples[votes.cpu().numpy() > 0])

    def score(self, stage: PipelineStage, feed: Feed, score: ScoreOutputs) -> bool:
        """False if the ranks were asked to finish first."""
        self._link.phase = "scoring"
        if not all(self._score(each, stage, feed, score) for each in self.missing):
            return False
        stage.mesh.barrier()
        return True

    def _score(self, missing: Needed, stage: PipelineStage, feed: Feed, score: ScoreOutputs) -> bool:
        mesh = stage.mesh
        stored_at = time.monotonic()
        samples = list[int]()
        counts = list[int]()
        scores = list[Tensor]()
        left = len(missing.samples)
        for work in feed.for_scoring(missing):
            results = list(stage.forward(work.batches, score))
            scores += (each.cpu() for each in results if mesh.speaks_for_its_replica)
            samples += [sample for _, sample, _ in work.samples]
            counts += [count for _, _, count in work.samples]
            step = min(left, missing.phase.global_size)
            self._done = self._done + step
            left = left - step
            votes = self._link.finish is not None, time.monotonic() - stored_at > STORE_SECONDS
            finishing, is_time = mesh.clock.read(mesh.sum_(mesh.send_to_device(votes)))
            if finishing or is_time or not left:
                if samples and mesh.speaks_for_its_replica:
                    self._store.store(missing.packing, samples, counts, torch.cat(scores).numpy())
                samples = []
                counts = []
                scores = []
                stored_at = time.monotonic()
                self.report()
            if finishing:
                return False
        return True

    def report(self) -> None:
        if self._mesh.rank == 0:
            self._link.send(Scored(self._done, self._total, self._scorer))
