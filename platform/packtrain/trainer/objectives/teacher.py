"""Scoring the samples with the teacher, before the student is made."""

from __future__ import annotations

import gc
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
import torch.distributed as dist
from torch import Tensor

from packtrain.node.link import Link
from packtrain.node.messages import Distilling, Launch, RankSpec
from packtrain.trainer.communication.mesh import Mesh
from packtrain.trainer.engine.shard_model import initial_source, model_builder
from packtrain.trainer.objectives.scoring import Scoring
from packtrain.trainer.step.feed import Feed, own_share
from packtrain.trainer.step.pipeline import PipelineStage
from packtrain_models.batch import TokenBatch
from packtrain_models.files.weights import load_weights
from packtrain_models.layers.distillation import REFERENCE_TOP_IDS, REFERENCE_TOP_LOGPROBS
from packtrain_models.layers.output import Outputs


def score_with_the_teacher(
    distilling: Distilling, spec: RankSpec, mesh: Mesh, mesh_of: Callable[[Launch], Mesh], link: Link
) -> bool:
    """False if the ranks were asked to finish first. `mesh` is the student's."""
    launch = distilling.launch
    scoring = Scoring(launch, mesh, link, distilling.scores, "teacher")
    scoring.report()
    if not scoring.missing:
        return True
    own = mesh if launch.layout == mesh.layout else mesh_of(launch)
    link.is_waiting = lambda: own.clock.is_waiting
    is_complete = _score(distilling, spec, own, link, scoring)
    gc.collect()
    if mesh.on_gpu:
        for group in dict.fromkeys(
            axis.group for axis in (*own.axes.values(), *own.holders.values()) if axis.group and own is not mesh
        ):
            dist.destroy_process_group(group)  # each holds some of the device's memory
        torch.cuda.empty_cache()
    return is_complete


def _score(distilling: Distilling, spec: RankSpec, mesh: Mesh, link: Link, scoring: Scoring) -> bool:
    teacher = ResidentTeacher(distilling, spec, mesh, link)
    return scoring.score(teacher.stage, Feed(distilling.launch, spec, mesh), teacher.score)


class ResidentTeacher:
    """This rank's shard of the teacher. In the user's own loop it stays, since the rows are not known ahead."""

    def __init__(self, distilling: Distilling, spec: RankSpec, mesh: Mesh, link: Link) -> None:
        if spec.teacher_folder is None:
            raise OSError("the teacher's weights have not reached this node")
        self._scores, self._launch, _ = distilling
        model = model_builder(self._launch, mesh, link)()
        own = replace(spec, weights_folder=spec.teacher_folder, adapter_folder=None)
        load_weights(model, initial_source(self._launch, own, mesh.device))
        self.stage = PipelineStage(model, mesh, link, self._launch)

    def score(self, outputs: Outputs) -> Tensor:
        scores = self._scores
        ids, log_probs = outputs.likeliest_tokens(scores.top_k, scores.temperature, scores.vocab_size)
        return torch.cat((ids.float(), log_probs), 1)

    def fields(self, batches: Sequence[TokenBatch], iteration: int, micro_size: int) -> list[dict[str, Tensor]]:
        """For each of these whole micro-batches, on the host. Only the last stage gets any."""
        mesh = self.stage.mesh
        tiles = self._launch.tiles(iteration, micro_size)
        own = (own_share(batch, self._launch, mesh, tiles, keeps_the_whole=True).to(mesh.device) for batch in batches)
        top_k = self._scores.top_k
        scores = [each.cpu() for each in self.stage.forward(own, self.score)]
        fields = [
            {REFERENCE_TOP_IDS: each[:, :top_k].int(), REFERENCE_TOP_LOGPROBS: each[:, top_k:].clone()}
            for each in scores
        ]
        return fields or [{} for _ in batches]
