"""Building a rank's shard of the model, and finding its initial weights."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import torch

from packtrain.layout.activations import setting_of
from packtrain.layout.host_memory import SPARE_ROOM
from packtrain.layout.memory import BYTES_PER_VALUE
from packtrain.layout.stages import stage_layers
from packtrain.model.quantized_cache import QuantizedCache
from packtrain.node.launch import LayoutPlan, RankSpec, RunSpec
from packtrain.node.link import Link
from packtrain.node.messages import Notice
from packtrain.trainer.communication.clock import ALL_TO_ALL
from packtrain.trainer.communication.mesh import Mesh
from packtrain.trainer.engine.pinning import offloaded
from packtrain.trainer.kernel_trials import DTYPES
from packtrain_models.files.sources import WeightSource
from packtrain_models.files.weights import initial_weights
from packtrain_models.layers.collectives import TensorGroup
from packtrain_models.layers.dispatch import ExpertGroup
from packtrain_models.layers.exchange import ExchangeGroup
from packtrain_models.layers.execution import Execution
from packtrain_models.layers.fixed_order import FixedOrderGroup
from packtrain_models.layers.kernels import Kernels
from packtrain_models.layers.model import ModelShard, StagePart
from packtrain_models.layers.offload import Offloader
from packtrain_models.registry import builder_with_tower


def model_builder(plan: LayoutPlan, mesh: Mesh, link: Link) -> Callable[[], ModelShard]:
    """Return a function that makes this rank's shard of the model, on its device and with empty parameters."""
    recipe = plan.run.recipe
    layout = plan.layout

    def warn(cause: str) -> None:
        link.send(Notice("compile_failed", f"a compiled kernel is not used, and runs slower as written ({cause})"))

    sequence = recipe.parallel.sequence and layout.tensor > 1
    expert = mesh.axes["expert"]

    def report_progress() -> None:
        link.steps += 1

    make_group = functools.partial(FixedOrderGroup, leaves=plan.leaves) if plan.leaves else TensorGroup
    execution = Execution(
        make_group(mesh.tensor.index, layout.tensor, mesh.tensor.group, sequence, mesh.clock.waiting),
        Kernels.compiled(warn) if recipe.train.compiles_on(plan.run.device) else Kernels(),
        DTYPES[plan.run.precision],
        recipe.memory.recomputation,
        expert_group=ExpertGroup(
            expert.index, expert.size, expert.group, functools.partial(mesh.clock.waiting, ALL_TO_ALL)
        ),
        context_group=ExchangeGroup(mesh.context.index, layout.context, mesh.context.group, mesh.clock.waiting),
        has_tiles=any(plan.tiles(start) > 1 for start in plan.micro_sizes),
        offloader=_offloader(plan, mesh) if recipe.memory.offload_activations else None,
        report_progress=report_progress,
        fast_paths=mesh.fast_paths,
    )
    layers = stage_layers(plan.run.config, layout.pipeline, plan.run.longest_sample)[mesh.pipeline.index]
    if plan.run.config.quantization:
        plan.run.config.quantization.prepare()
    builder = builder_with_tower(plan.run.config)

    def build() -> ModelShard:
        with mesh.device:
            return builder(execution, StagePart(layers, mesh.is_first_stage, mesh.is_last_stage))

    return build


def _offloader(plan: LayoutPlan, mesh: Mesh) -> Offloader:
    """Create the offloader for activations.

    A rank's share of the tokens varies a little with the documents, so the buffers have some room to spare.
    """
    sizes = []
    for start, rows in plan.micro_sizes.items():
        setting = setting_of(
            plan.run.recipe.at(start),
            plan.layout,
            plan.run.device,
            BYTES_PER_VALUE[plan.run.precision],
            plan.capability,
        )
        tokens = (
            rows * setting.local_length * SPARE_ROOM ** (setting.context > 1) + plan.tiles(start) * plan.token_multiple
        )
        sizes.append(math.ceil(tokens * setting.between_layers(plan.run.config.hidden_size)))

    def allocate(size: int) -> torch.Tensor:
        return offloaded(-(-size // 4), mesh.on_gpu, "memory.offload_activations").view(torch.uint8)

    return Offloader(mesh.device, allocate, max(sizes))


def initial_source(run: RunSpec, spec: RankSpec, device: torch.device) -> WeightSource:
    """Return the source of the initial model's weights. Those that it quantises are cached on the node."""
    if run.recipe.model.source and not spec.weights_folder:
        raise OSError("the initial weights have not reached this node")
    origin = run.config, run.recipe.seed, spec.weights_folder, spec.adapter_folder
    if not run.config.quantization:
        return initial_weights(*origin)
    cache = QuantizedCache(spec.tokens_root.parent, run.config.quantization.name, run.weights_key)
    return initial_weights(*origin, device=device, remember=cache.remember)
