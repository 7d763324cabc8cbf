"""Scoring the samples with the teacher, before the student is made."""

from __future__ import annotations

import functools
import gc
from collections.abc import Callable
from dataclasses import replace

import torch
import torch.distributed as dist

from packtrain.node.link import Link
from packtrain.node.messages import Distilling, Launch, RankSpec
from packtrain.trainer.communication.mesh import Mesh
from packtrain.trainer.engine.shard_model import initial_source, model_builder
from packtrain.trainer.objectives.scoring import Scoring
from packtrain.trainer.step.feed import Feed
from packtrain.trainer.step.pipeline import PipelineStage
from packtrain_models.files.weights import load_weights
from packtrain_models.layers.distillation import likeliest_classes


def score_with_the_teacher(
    distilling: Distilling, spec: RankSpec, mesh: Mesh, mesh_of: Callable[[Launch], Mesh], link: Link
) -> bool:
    """False if the ranks were asked to finish first. `mesh` is the student's."""
    launch = distilling.launch
    scoring = Scoring(launch, mesh, link, distilling.scores, "teacher")
    scoring.report()
    if not scoring.missing:
        return True
    if spec.teacher_folder is None:
        raise OSError("the teacher's weights have not reached this node")
    own = mesh if launch.layout == mesh.layout else mesh_of(launch)
    link.is_waiting = lambda: own.clock.is_waiting
    is_complete = _score(
        distilling, replace(spec, weights_folder=spec.teacher_folder, adapter_folder=None), own, link, scoring
    )
    gc.collect()
    if mesh.on_gpu:
        for group in dict.fromkeys(axis.group for axis in own.axes.values() if axis.group and own is not mesh):
            dist.destroy_process_group(group)  # each holds some of the device's memory
        torch.cuda.empty_cache()
    return is_complete


def _score(distilling: Distilling, spec: RankSpec, mesh: Mesh, link: Link, scoring: Scoring) -> bool:
    scores, launch, _ = distilling
    model = model_builder(launch, mesh, link)()
    load_weights(model, initial_source(launch, spec, mesh.device))
    classes = functools.partial(
        likeliest_classes, top_k=scores.top_k, temperature=scores.temperature, limit=scores.vocab_size
    )
    stage = PipelineStage(model, mesh, link, launch)
    return scoring.score(stage, Feed(launch, spec, mesh), lambda outputs: outputs._by_token(classes))
