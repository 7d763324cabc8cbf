"""The scores of preference pairs under the run's initial model, which are stored in the run's folder."""

from __future__ import annotations

import io
import uuid
import zipfile
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from packtrain.data.order.plan import Packing
from packtrain.node.messages import Launch
from packtrain.storage.location import Location, is_temporary
from packtrain.trainer.objectives.scoring import Scoring
from packtrain.trainer.step.feed import Feed
from packtrain.trainer.step.pipeline import PipelineStage
from packtrain_models.layers.output import Outputs

FORMAT_VERSION = 1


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

    def lacks(self, packing: Packing, samples: np.ndarray, rank: int, ranks: int) -> np.ndarray:
        return ~np.isin(samples, list(self._scores.get(packing.key, ())))

    def of(self, packing: str, sample: int) -> np.ndarray | None:
        return self._scores.get(packing, {}).get(sample)

    def store(self, packing: Packing, samples: Sequence[int], counts: Sequence[int], scores: np.ndarray) -> None:
        content = io.BytesIO()
        np.savez(content, samples=samples, counts=counts, scores=scores)
        (self._folder / f"{packing.key}-{uuid.uuid4().hex}.npz").write(content.getvalue())


def score_the_reference(
    launch: Launch, stage: PipelineStage, feed: Feed, load_initial_weights: Callable[[], None]
) -> bool:
    """False if the ranks were asked to finish first."""
    stored = StoredScores(launch)
    stored.refresh()
    feed.reference = stored.of
    scoring = Scoring(launch, stage.mesh, stage.link, stored, "reference")
    if scoring.missing:
        load_initial_weights()
        scoring.report()
        if not scoring.score(stage, feed, _scores_of_answers):
            return False
        stored.refresh()
    return True


def _scores_of_answers(outputs: Outputs) -> Tensor:
    return torch.stack([each.score for each in outputs.answers()], 1)
