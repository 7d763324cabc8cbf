"""The DeepSpeed engine over one rank's shard, the same to its caller at every ZeRO stage and precision."""

from __future__ import annotations

import contextlib
import importlib
import logging
import math
import warnings
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.config import DeepSpeedConfig
from deepspeed.runtime.zero.config import ZERO_OPTIMIZATION
from torch import Tensor

from packtrain.engine.mesh import Mesh
from packtrain.engine.messages import Launch
from packtrain.engine.shard_model import build_model
from packtrain_models.batch import TokenBatch
from packtrain_models.layers import sharding_of
from packtrain_models.llama import Llama

# Elements. DeepSpeed's default of 5e8 would be 2 GB of buffers whatever the model's size.
_BUCKET = {"cpu": 1 << 22, "cuda": 1 << 26}

# Where gradients are reduced while the last backward pass runs. Not in a pipeline, which must first sum the tied
# ones, and not at ZeRO-1 in fp32, where the matmul adds to them without autograd's hooks.
OVERLAPPING = {"cuda"}


class _Engine(deepspeed.DeepSpeedEngine):
    def _broadcast_model(self) -> None:
        """Nothing to send: the weights are still empty, and each rank will read its own."""

    def _do_optimizer_sanity_check(self, basic_optimizer: Any) -> Any:
        """Keep the ZeRO optimiser for bf16 with fp32 gradients at stage 1. The default there skips no NaN step."""
        choice = super()._do_optimizer_sanity_check(basic_optimizer)
        return ZERO_OPTIMIZATION if self.zero_optimization() else choice


class _Mpu:
    """The mesh, under the names that DeepSpeed asks Megatron for."""

    def __init__(self, mesh: Mesh) -> None:
        for name, group in (("data", mesh.data), ("model", mesh.model), ("tensor_model", mesh.tensor)):
            setattr(self, f"get_{name}_parallel_group", lambda group=group: group)
            setattr(self, f"get_{name}_parallel_rank", group.rank)
            setattr(self, f"get_{name}_parallel_world_size", group.size)


class Engine:
    def __init__(self, launch: Launch, mesh: Mesh) -> None:
        recipe = launch.recipe
        self.mesh, self.zero, self.clip = mesh, recipe.parallel.zero, recipe.optim.clip
        self.mixed, self.offload = launch.precision != "fp32", recipe.memory.offload
        overlap = launch.device in OVERLAPPING and mesh.layout.pp == 1 and (self.mixed or self.zero > 1)
        self._reduces_in_backward = self.zero > 1 or (self.zero == 1 and overlap)
        settings, mpu = _settings(launch, overlap), _Mpu(mesh)
        _start_deepspeed(mesh)
        partitioning: Any = contextlib.nullcontext()
        if self.zero == 3:  # each layer is cut up as it is made, so the whole shard never exists
            partitioning = deepspeed.zero.Init(
                data_parallel_group=mesh.data, config_dict_or_path=settings, mpu=mpu, mem_efficient_linear=False
            )
        with partitioning:
            self.model = build_model(launch, mesh)
        for parameter in self.model.parameters():  # by these two marks DeepSpeed counts each value once in the norm
            sharding = sharding_of(parameter)
            vars(parameter).update(tensor_model_parallel=sharding.split, ds_pipe_replicated=sharding.mirror)
        self.adam = _adamw(self.model, launch)
        self.inner = _Engine(
            None, self.model, self.adam, mpu=mpu, config=settings, config_class=DeepSpeedConfig(settings, mpu),
            dist_init_required=False,
        )  # fmt: skip

    def forward(self, batch: TokenBatch, x: Tensor | None) -> Tensor:
        return self.inner(batch, x)

    def backward(self, value: Tensor, last: bool) -> None:
        self.inner.set_gradient_accumulation_boundary(last and self._reduces_in_backward)
        self.inner.backward(value, scale_wrt_gas=False)

    def reduce_gradients(self) -> None:
        """Finish averaging the gradients over the replicas."""
        if self._reduces_in_backward:
            return
        if self.mesh.ends is not None and (owner := self.model.embedding or self.model.loss) is not None:
            accumulated = getattr(owner.weight, "grad_accum", None)
            dist.all_reduce(owner.weight.grad if accumulated is None else accumulated, group=self.mesh.ends)
        self.inner.set_gradient_accumulation_boundary(True)
        self.inner.allreduce_gradients(_BUCKET[self.mesh.device.type])

    def step(self, lr: float, loss_scale: float) -> float:
        """Clip and update. Returns the norm before clipping; if that is not finite, no rank has changed anything."""
        for group in self.adam.param_groups:
            group["lr"] = lr
        if self.zero == 0 and not self.mixed:
            return self._plain_step()
        # The caller scales the loss and decides the scale, so that it moves alike at every stage: ZeRO-3's own
        # scaler unscales with the new value in the iteration that doubles it. DeepSpeed only unscales.
        optimizer = self.inner.optimizer
        scaler = optimizer.loss_scaler if self.zero else optimizer.loss_scale_config
        scaler.cur_scale = loss_scale
        self.inner.step()
        scaler.cur_scale = 1.0
        if optimizer.overflow:
            return math.nan
        return float(self.inner.get_global_grad_norm()) / (1.0 if self.zero else loss_scale)

    def _plain_step(self) -> float:
        """In fp32 without ZeRO, DeepSpeed neither reports the norm nor skips a step."""
        parameters = list(self.model.parameters())
        square = torch.zeros((), dtype=torch.float64, device=self.mesh.device)
        for parameter in parameters:
            sharding = sharding_of(parameter)
            if (sharding.split or self.mesh.tensor_rank == 0) and not sharding.mirror:
                # Row by row, since one fp32 sum over millions of squares loses digits on a CPU.
                square += torch.linalg.vector_norm(parameter.grad, dim=-1).double().square().sum()
        dist.all_reduce(square, group=self.mesh.model)
        norm = square.sqrt().float()
        if not norm.isfinite():
            self.inner.zero_grad()
            return math.nan
        if self.clip:
            torch.nn.utils.clip_grads_with_norm_(parameters, self.clip, norm)
        self.inner.step()
        return norm.item()


def _start_deepspeed(mesh: Mesh) -> None:
    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)  # DeepSpeed's calls
    # Its shared-memory op takes half a minute and a C++ compiler to build, and serves only inference.
    vars(importlib.import_module("deepspeed.comm.torch"))["build_shm_op"] = lambda: None
    if mesh.device.type == "cpu":  # the model widens 16-bit products where the CPU has no instructions for them
        get_accelerator().is_fp16_supported = lambda: True
    deepspeed.init_distributed(dist.get_backend(), dist_init_required=False, verbose=False)


def _settings(launch: Launch, overlap: bool) -> dict[str, Any]:
    recipe, config = launch.recipe, launch.config
    stage, bucket = recipe.parallel.zero, min(_BUCKET[launch.device], config.parameter_count // 2 * 2)
    zero: dict[str, Any] = {"stage": stage, "overlap_comm": overlap}
    zero |= {"reduce_bucket_size": bucket, "allgather_bucket_size": bucket}
    if stage == 3:
        layer = config.layer_weights // launch.layout.tp
        zero |= {
            "stage3_prefetch_bucket_size": layer,
            "stage3_max_live_parameters": 2 * layer,
            "stage3_max_reuse_distance": layer,
            "stage3_param_persistence_threshold": 2 * config.hidden_size,
            "sub_group_size": 4 * bucket,
        }
    if recipe.memory.offload:
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": launch.device == "cuda"}
    return {
        # DeepSpeed's own batch arithmetic is unused: the caller says which micro-batch is the last.
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 2,
        "gradient_clipping": recipe.optim.clip if stage or launch.precision != "fp32" else 0.0,
        "zero_optimization": zero,
        "zero_force_ds_cpu_optimizer": False,
        "bf16": {"enabled": launch.precision == "bf16", "check_grad_overflow": True},
        "fp16": {"enabled": launch.precision == "fp16", "loss_scale": 1.0},
        "data_types": {"grad_accum_dtype": "fp32" if stage else None},
    }


def _adamw(model: Llama, launch: Launch) -> torch.optim.AdamW:
    optim = launch.recipe.optim
    matrices: list[Tensor] = []
    vectors: list[Tensor] = []
    for parameter in model.parameters():
        (matrices if len(getattr(parameter, "ds_shape", parameter.shape)) > 1 else vectors).append(parameter)
    groups = [{"params": matrices, "weight_decay": optim.weight_decay}, {"params": vectors, "weight_decay": 0.0}]
    return torch.optim.AdamW(groups, lr=optim.lr, betas=optim.betas, eps=optim.eps, fused=True)
