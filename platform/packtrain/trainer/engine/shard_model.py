"""A rank's shard of the model."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch

from packtrain.layout.stages import stage_layers
from packtrain.node.link import Link
from packtrain.node.messages import Launch, Notice, RankSpec
from packtrain.trainer.communication.clock import ALL_TO_ALL
from packtrain.trainer.communication.mesh import Mesh
from packtrain_models.files.weights import WeightSource, initial_weights
from packtrain_models.layers.collectives import TensorGroup
from packtrain_models.layers.dispatch import ExpertGroup
from packtrain_models.layers.execution import Execution
from packtrain_models.layers.kernels import Kernels
from packtrain_models.layers.model import ModelShard

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def model_builder(launch: Launch, mesh: Mesh, link: Link) -> Callable[[], ModelShard]:
    """What makes this rank's shard of the model, on its device and with empty parameters."""
    recipe = launch.recipe
    layout = launch.layout

    def warn(cause: str) -> None:
        link.send(Notice("compile_failed", f"a kernel could not be compiled, and runs slower as written ({cause})"))

    sequence = recipe.parallel.sequence and layout.tensor > 1
    expert = mesh.axes["expert"]
    execution = Execution(
        TensorGroup(mesh.tensor.index, layout.tensor, mesh.tensor.group, sequence, mesh.clock.waiting),
        Kernels.compiled(warn) if recipe.train.compiles_on(launch.device) else Kernels(),
        DTYPES[launch.precision],
        recipe.memory.recompute,
        experts=ExpertGroup(expert.index, expert.size, expert.group, functools.partial(mesh.clock.waiting, ALL_TO_ALL)),
    )
    layers = stage_layers(launch.config, layout.pipeline, launch.longest_sample)[mesh.pipeline.index]
    builder = launch.config.architecture.builder(launch.config)

    def build() -> ModelShard:
        with mesh.device:
            return builder(execution, layers, mesh.is_first_stage, mesh.is_last_stage)

    return build


def initial_source(launch: Launch, spec: RankSpec) -> WeightSource:
    if launch.recipe.model.source and not spec.weights_folder:
        raise OSError("the initial weights have not reached this node")
    return initial_weights(launch.config, launch.recipe.seed, spec.weights_folder, spec.adapter_folder)
