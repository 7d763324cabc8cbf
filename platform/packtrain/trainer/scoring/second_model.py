"""Loading a frozen model other than the run's own onto the ranks."""

from __future__ import annotations

import gc
from collections.abc import Callable
from dataclasses import replace

import torch
import torch.distributed as dist

from packtrain.node.launch import LayoutPlan, RankSpec, SecondModel
from packtrain.node.link import Link
from packtrain.recipe.inputs import INITIAL_WEIGHTS
from packtrain.trainer.communication.mesh import Mesh
from packtrain.trainer.engine.shard_model import initial_source, model_builder
from packtrain.trainer.step.pipeline import PipelineStage
from packtrain_models.files.weights import load_weights


def load_second_model(link: Link, model: SecondModel, spec: RankSpec, mesh: Mesh) -> PipelineStage:
    """Build this rank's shard of the model, and read its weights. The mesh must have the model's layout."""
    if model.input_key not in spec.inputs:
        raise OSError(f"the weights of {model.input_key} have not reached this node")
    shard = model_builder(model.plan, mesh, link)()
    spec_with_weights = replace(spec, inputs={INITIAL_WEIGHTS: spec.inputs[model.input_key]})
    load_weights(shard, initial_source(model.plan.run, spec_with_weights, mesh.device))
    return PipelineStage(shard, mesh, link, model.plan)


def with_second_model(
    use: Callable[[PipelineStage], bool],
    link: Link,
    model: SecondModel,
    spec: RankSpec,
    training_mesh: Mesh,
    mesh_of: Callable[[LayoutPlan], Mesh],
) -> bool:
    """Load the model at its own layout and return what `use` makes of it. Then free all of its device memory."""
    mesh = training_mesh if model.plan.layout == training_mesh.layout else mesh_of(model.plan)
    link.is_waiting = lambda: mesh.clock.is_waiting
    result = use(load_second_model(link, model, spec, mesh))
    gc.collect()
    if mesh.on_gpu:
        if mesh is not training_mesh:
            axes = *mesh.axes.values(), *mesh.holders.values()
            for group in dict.fromkeys(axis.group for axis in axes if axis.group):
                dist.destroy_process_group(group)  # each holds some of the device's memory
        torch.cuda.empty_cache()
    return result
