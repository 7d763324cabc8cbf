"""The scores of preference pairs under the run's initial model.

They are worked out once, by the same ranks before they train, and only for the samples that the run will draw. Each
replica stores its share in the run's folder as it goes, so after a fault or a resize only what is missing is scored.
"""

from __future__ import annotations

import io
import time
import uuid
import zipfile
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from packtrain.data.order.plan import Needed, Packing
from packtrain.node.link import Link
from packtrain.node.messages import Launch, Scored
from packtrain.storage.location import Location, is_temporary
from packtrain.trainer.communication.mesh import Mesh
from packtrain.trainer.step.feed import Feed
from packtrain.trainer.step.pipeline import PipelineStage
from packtrain_models.layers.output import Outputs

FORMAT_VERSION = 1
STORE_SECONDS = 10.0


class StoredScores:
    """Each file holds some samples of one packing: their numbers, their counts of pairs, and [pairs, 2] scores."""

    def __init__(self, launch: Launch) -> None:
        self._folder = Location.of(launch.recipe.run.dir or "") / f"reference-v{FORMAT_VERSION}" / launch.reference_key
        self._scores: dict[str, dict[int, np.ndarray]] = {}
        self._read: set[str] = set()

    def refresh(self) -> None:
        """A damaged file is passed over, so that its samples are scored again."""
        for name in sorted(set(self._folder.names()) - self._read):
            if not is_temporary(name):
                self._read.add(name)
                try:
                    with np.load(io.BytesIO((self._folder / name).read())) as file:
                        parts = np.split(file["scores"], file["counts"].cumsum()[:-1])
                        found = dict(zip(file["samples"].tolist(), parts, strict=True))
                except (ValueError, EOFError, KeyError, zipfile.BadZipFile):
                    continue
                packing = name.partition("-")[0]
                self._scores[packing] = found | self._scores.get(packing, {})

    def lacks(self, packing: Packing, samples: np.ndarray) -> np.ndarray:
        return ~np.isin(samples, list(self._scores.get(packing.key, ())))

    def of(self, packing: str, sample: int) -> np.ndarray | None:
        return self._scores.get(packing, {}).get(sample)

    def store(self, packing: Packing, samples: Sequence[int], counts: Sequence[int], scores: np.ndarray) -> None:
        content = io.BytesIO()
        np.savez(content, samples=samples, counts=counts, scores=scores)
        (self._folder / f"{packing.key}-{uuid.uuid4().hex}.npz").write(content.getvalue())


class ReferenceScorer:
    def __init__(self, launch: Launch, mesh: Mesh, link: Link, stage: PipelineStage, feed: Feed) -> None:
        self._launch = launch
        self._mesh = mesh
        self._link = link
        self._stage = stage
        self._feed = feed
        self._stored = StoredScores(launch)
        self._done = self._total = 0

    def score_what_is_missing(self, load_initial_weights: Callable[[], None]) -> bool:
        """False if the ranks were asked to finish first."""
        launch = self._launch
        self._feed.reference = self._stored.of
        self._stored.refresh()
        needed = launch.data.needed(launch.first_iteration, launch.last_iteration)
        missing = [each for each in map(self._missing, needed) if len(each.samples)]
        self._total = sum(len(each.samples) for each in needed)
        self._done = self._total - sum(len(each.samples) for each in missing)
        if missing:
            load_initial_weights()
            self._link.phase = "scoring"
            self._report()
            if not all(map(self._score, missing)):
                return False
            self._mesh.barrier()
            self._stored.refresh()
        return True

    def _missing(self, needed: Needed) -> Needed:
        """The samples that any rank lacks. A rank that was given up for lost may store more while they look."""
        lacking = self._mesh.send_to_device(self._stored.lacks(needed.packing, needed.samples).tolist())
        return needed._replace(samples=needed.samples[self._mesh.sum_(lacking).cpu().numpy() > 0])

    def _score(self, missing: Needed) -> bool:
        mesh = self._mesh
        stored_at = time.monotonic()
        samples = list[int]()
        counts = list[int]()
        scores = list[Tensor]()
        left = len(missing.samples)
        for work in self._feed.for_scoring(missing):
            scores += self._stage.forward(work.batches, _scores_of_answers)
            samples += [sample for _, sample, _ in work.samples]
            counts += [count for _, _, count in work.samples]
            step = min(left, missing.phase.global_size)
            self._done = self._done + step
            left = left - step
            votes = self._link.finish is not None, time.monotonic() - stored_at > STORE_SECONDS
            finishing, is_time = mesh.clock.read(mesh.sum_(mesh.send_to_device(votes)))
            if finishing or is_time or not left:
                if samples and mesh.speaks_for_its_replica:
                    self._stored.store(missing.packing, samples, counts, torch.cat(scores).cpu().numpy())
                samples = []
                counts = []
                scores = []
                stored_at = time.monotonic()
                self._report()
            if finishing:
                return False
        return True

    def _report(self) -> None:
        if self._mesh.rank == 0:
            self._link.send(Scored(self._done, self._total))


def _scores_of_answers(outputs: Outputs) -> Tensor:
    return torch.stack([each.score for each in outputs.answers()], 1)
