"""DeepSpeed's ZeRO over one rank's shard. This folder holds every use of DeepSpeed in training.

DeepSpeed partitions the weights and their fp32 masters and, at stage 3, gathers and frees each layer's weights around
its use. Its own gradient path is switched off: that rounds each gradient to 16 bits before adding it, all-reduces
whole buckets, and makes the host wait for the device. `engine/` works on its partitions instead.
"""

from __future__ import annotations

import contextlib
import importlib
import itertools
import logging
import warnings
from collections.abc import Callable
from typing import Any, Protocol, cast
from unittest import mock

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.config import DeepSpeedConfig
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer
from deepspeed.utils import set_z3_leaf_module
from torch import Tensor, nn

from packtrain.layout.ranks import Layout
from packtrain.node.launch import RunSpec
from packtrain.trainer.communication.mesh import Mesh
from packtrain.trainer.deepspeed.overrides import check_overrides, replace_attribute
from packtrain.trainer.engine.buckets import Bucket, Member, group_parameters
from packtrain_models.devices.sizes import DEVICES
from packtrain_models.layers.execution import sharding_of
from packtrain_models.layers.model import ModelShard
from packtrain_models.placement import DENSE_HOLDERS


def _skip(self: object) -> None:
    pass


class _Engine(deepspeed.DeepSpeedEngine):
    def _broadcast_model(self) -> None:
        """Send nothing, since the weights are still empty and each rank will read its own."""


class _Init(deepspeed.zero.Init):
    def __init__(self, mesh: Mesh, **options: Any) -> None:
        self._mesh = mesh
        super().__init__(data_parallel_group=mesh.zero_groups[DENSE_HOLDERS], **options)

    def _zero_init_param(self, param: Tensor) -> None:
        """Partition a parameter without the broadcast, which would send the empty model to every replica at start."""
        cast(_Partitioned, param).ds_zero_partition_process_group = self._mesh.zero_groups[
            sharding_of(param).kind.holder_axes
        ]
        with mock.patch("deepspeed.comm.broadcast", lambda *_: None):
            super()._zero_init_param(param)


class _Partitioner(DeepSpeedZeroOptimizer):
    """Runs ZeRO-1 and 2 without the bookkeeping of their gradient path, which grows with parameters times replicas."""

    # Elements. NCCL and the fused optimiser are slower on a partition that does not start on a multiple of 16 bytes.
    nccl_start_alignment_factor = property(lambda self: 32, lambda self, value: None)

    create_gradient_handling_hooks = initialize_optimizer_states = _skip
    initialize_gradient_partitioning_data_structures = reset_partition_gradient_structures = _skip
    _link_all_hp_params = _enable_universal_checkpoint = _create_param_mapping = _skip


class _Partitioned(Protocol):
    """Lists the attributes that ZeRO-3 adds to a parameter."""

    ds_tensor: Tensor  # this rank's part
    ds_shape: torch.Size
    ds_zero_partition_process_group: dist.ProcessGroup  # which it reads, if a parameter has one
    ds_process_group: dist.ProcessGroup


class _Mpu:
    """Presents the ranks that ZeRO partitions over, under the names that DeepSpeed asks Megatron for."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.get_data_parallel_group = lambda: group
        self.get_data_parallel_rank = group.rank
        self.get_data_parallel_world_size = group.size
        self.get_model_parallel_group = lambda: None
        self.get_model_parallel_rank = lambda: 0
        self.get_model_parallel_world_size = lambda: 1


class Zero:
    """Builds the model with `build`, lets DeepSpeed partition it, and describes the partitions as `buckets`."""

    def __init__(self, run: RunSpec, mesh: Mesh, build: Callable[[], ModelShard]) -> None:
        self.stage = run.recipe.parallel.zero
        settings = _settings(run, mesh.layout)
        mpu = _Mpu(mesh.zero_groups[DENSE_HOLDERS])
        _start_deepspeed(mesh)
        partitioning: Any = contextlib.nullcontext()
        if self.stage == 3:  # each layer is partitioned as it is made, so the whole shard never exists
            partitioning = _Init(mesh, config_dict_or_path=settings, mpu=mpu, mem_efficient_linear=False)
        with partitioning:
            self.model = build()
        if self.stage == 3:
            for block in self.model.modules_used_whole():
                set_z3_leaf_module(block, True)
            self.engine = _initialize(self.model, None, mpu, settings)
            self.buckets = _parameter_buckets(self.model)
            return
        self.buckets = [_frozen_bucket(p) for p in self.model.parameters() if not p.requires_grad]
        # DeepSpeed gives each of an optimiser's parameter groups a flat buffer of its own. An optimiser has one process
        # group, so experts that are spread get a second.
        groups = group_parameters(self.model, DEVICES[run.device].bucket_elements)
        by_first_member: dict[Tensor, Bucket] = {}
        # The engines are kept alive, since collecting one waits for the device, in whichever iteration that happens.
        self._engines = []
        for ranks in dict.fromkeys(mesh.zero_groups.values()):
            matching = [group for group in groups if mesh.zero_groups[sharding_of(group[0]).kind.holder_axes] is ranks]
            if matching:
                grouping = torch.optim.AdamW([{"params": parameters} for parameters in matching])
                module = self.model if len(matching) == len(groups) else nn.ParameterList(itertools.chain(*matching))
                self.engine = _initialize(module, grouping, _Mpu(ranks), settings)
                self._engines.append(self.engine)
                by_first_member |= {
                    bucket.members[0].parameter: bucket for bucket in _flat_buckets(self.engine.optimizer, ranks)
                }
        self.buckets += [by_first_member[parameters[0]] for parameters in groups]

    def after_backward(self) -> None:
        """At stage 3, free the embedding. Its input has no gradient, so DeepSpeed's hook for that never runs."""
        if self.stage == 3:
            self.engine.optimizer.release_backward_leftovers()

    def drop_gathered_weights(self) -> None:
        """Free the weights that ZeRO-3 has gathered. Call this before the partitions change."""
        if self.stage == 3:
            self.engine.optimizer.partition_all_parameters()


def _partition_of(group: dist.ProcessGroup, size: int) -> slice:
    return slice(group.rank() * size, (group.rank() + 1) * size)


def _flat_buckets(zero: Any, group: dist.ProcessGroup) -> list[Bucket]:
    """Return a bucket for each of the flat buffers that ZeRO-1 or ZeRO-2 has made."""
    buckets = []
    for number, flat in enumerate(zero.bit16_groups_flat):
        master = zero.single_partition_of_fp32_groups[number].requires_grad_(False)
        pairs = zip(zero.round_robin_bit16_groups[number], zero.round_robin_bit16_offsets[number], strict=True)
        members = [Member(parameter, tuple(parameter.shape), offset) for parameter, offset in pairs]
        partition = _partition_of(group, len(master))
        buckets.append(Bucket(members, len(flat), partition, master, flat[partition], flat))
    # Only its own step reads these. Without them, a master that the optimiser replaces is freed.
    for unused in (zero.round_robin_bit16_meta, zero.single_partition_of_fp32_groups, zero.optimizer.param_groups):
        unused.clear()
    return buckets


def _parameter_buckets(model: ModelShard) -> list[Bucket]:
    """Return a bucket for each parameter, since ZeRO-3 cuts each into equal parts by itself."""
    buckets = []
    for parameter in model.parameters():
        partitioned = cast(_Partitioned, parameter)
        group = partitioned.ds_process_group
        assert group is partitioned.ds_zero_partition_process_group, "DeepSpeed has passed over a parameter's group"
        part = partitioned.ds_tensor
        members = [Member(parameter, tuple(partitioned.ds_shape), 0)]
        master = part.detach().float() if parameter.requires_grad else part.detach()
        buckets.append(Bucket(members, len(part) * group.size(), _partition_of(group, len(part)), master, part, None))
    return buckets


def _frozen_bucket(parameter: Tensor) -> Bucket:
    """Return a bucket for a frozen weight. Below ZeRO-3 every replica holds it whole, and DeepSpeed leaves it alone."""
    values = parameter.detach().view(-1)
    return Bucket(
        [Member(parameter, tuple(parameter.shape), 0)], len(values), slice(0, len(values)), values, values, None
    )


def _initialize(
    model: nn.Module, grouping: torch.optim.Optimizer | None, mpu: _Mpu, settings: dict[str, Any]
) -> _Engine:
    with mock.patch("deepspeed.runtime.engine.DeepSpeedZeroOptimizer", _Partitioner):
        return _Engine(
            args=None,
            model=model,
            optimizer=grouping,
            mpu=mpu,
            config=settings,
            config_class=DeepSpeedConfig(settings, mpu),
            dist_init_required=False,
            dont_change_device=True,
        )


def _start_deepspeed(mesh: Mesh) -> None:
    check_overrides(_Engine, _Init, _Partitioner)
    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)  # DeepSpeed's calls
    # Its shared-memory op takes half a minute and a C++ compiler to build, and serves only inference.
    replace_attribute(importlib.import_module("deepspeed.comm.torch"), "build_shm_op", lambda: None)
    if not mesh.on_gpu:  # the model widens 16-bit products where the CPU has no instructions for them
        replace_attribute(get_accelerator(), "is_fp16_supported", lambda: True)
    # With a stream of their own for ZeRO-3's gathers, the host must wait at each layer or it would allocate far ahead.
    # Started from the compute stream they still overlap, on NCCL's stream, and their memory is reused in order.
    replace_attribute(get_accelerator(), "handles_memory_backpressure", lambda: True)
    # With everything on that one stream, DeepSpeed has no cause to wait for the device, as it would on one replica.
    replace_attribute(get_accelerator(), "resolves_data_dependency", lambda: True)
    if mesh.tensor.size > 1:  # ZeRO-3 expects the same parameters on all ranks, but one may have no KV head
        coordinator = importlib.import_module("deepspeed.runtime.zero.partitioned_param_coordinator")
        replace_attribute(coordinator, "assert_ints_same_as_other_ranks", lambda _: None)
    deepspeed.init_distributed(dist.get_backend(), dist_init_required=False, verbose=False)


def _settings(run: RunSpec, layout: Layout) -> dict[str, Any]:
    """Return DeepSpeed's config. ZeRO stage 0 is run as ZeRO stage 1 over a group of one rank."""
    config = run.config
    stage = max(run.recipe.parallel.zero, 1)
    zero: dict[str, Any] = {"stage": stage, "parameter_alignment": True}
    if stage == 3:
        layer = config.largest_layer(layout.expert) // layout.tensor
        zero |= {
            "memory_efficient_linear": False,  # it would replace torch's own, which Transformers' routers call
            "overlap_comm": False,  # see `_start_deepspeed`
            # Gathering several weights in one call costs two more copies of each, and holds a layer or more twice.
            "stage3_allgather_sequential": True,
            "stage3_prefetch_bucket_size": layer,
            "stage3_max_live_parameters": 2 * layer,
            "stage3_max_reuse_distance": layer,
            "stage3_param_persistence_threshold": 2 * config.hidden_size,
        }
    return {
        "train_micro_batch_size_per_gpu": 1,  # DeepSpeed requires it, and its own batch arithmetic is unused
        "zero_optimization": zero,
        "timers": {"throughput": {"enabled": False}},  # it would wait for the device in every forward pass
        # By default ZeRO-3, and no other stage, would keep in fp32 the parameters that a Transformers model lists.
        "data_types": {"keep_in_fp32_modules": []},
        "bf16": {"enabled": run.precision == "bf16"},
        "fp16": {"enabled": run.precision == "fp16", "loss_scale": 1.0},
    }
