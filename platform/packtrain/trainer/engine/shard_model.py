"""A rank's shard of the model."""

from __future__ import annotations

import torch

from packtrain.node.link import Link
from packtrain.node.messages import Launch, Notice, RankSpec
from packtrain.trainer.communication.mesh import Mesh
from packtrain_models.collectives import TensorGroup
from packtrain_models.kernels import Kernels
from packtrain_models.layers import Execution
from packtrain_models.llama import Llama
from packtrain_models.sharding import stage_layers
from packtrain_models.weights import WeightSource, initial_weights

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def build_model(launch: Launch, mesh: Mesh, link: Link) -> Llama:
    """On the rank's device, with empty parameters."""
    recipe, layout = launch.recipe, launch.layout

    def warn(cause: str) -> None:
        link.send(Notice("compile_failed", f"a kernel could not be compiled, and runs slower as written ({cause})"))

    sequence = recipe.parallel.sequence and layout.tp > 1
    execution = Execution(
        TensorGroup(mesh.tensor.index, layout.tp, mesh.tensor.group, sequence, mesh.clock.waiting),
        Kernels.compiled(warn) if recipe.train.compiles_on(launch.device) else Kernels(),
        DTYPES[launch.precision],
        recipe.memory.recompute,
    )
    layers = stage_layers(launch.config, layout.pp, launch.longest_sample)[mesh.pipeline.index]
    with mesh.device:
        return Llama(launch.config, execution, layers, mesh.is_first_stage, mesh.is_last_stage)


def initial_source(launch: Launch, spec: RankSpec) -> WeightSource:
    if launch.recipe.model.source and not spec.weights_folder:
        raise OSError("the initial weights have not reached this node")
    return initial_weights(launch.config, launch.recipe.seed, spec.weights_folder, spec.adapter_folder)
