"""The optimiser's state on a rank, its step, and gathering the new weights while the next forward pass begins."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from packtrain.model.groups import group_of
from packtrain.node.launch import RunSpec
from packtrain.plugins.optimizers import TensorState, UpdateSettings
from packtrain.recipe.learning import Group, Optim
from packtrain.trainer.communication.mesh import Mesh
from packtrain.trainer.engine.buckets import Bucket
from packtrain.trainer.engine.pinning import offloaded
from packtrain.trainer.engine.stretches import in_whole_vectors, part_of, stretches_of
from packtrain.trainer.engine.whole_updates import WholeUpdates
from packtrain_models.layers.model import ModelShard
from packtrain_models.layers.transfers import Wait, start_all_gather


def place_masters(buckets: Sequence[Bucket], offload: bool, on_gpu: bool) -> None:
    """Move the master weights to the host for offload, or merge them with fp32 working weights, and zero them.

    Call this before the gradients are allocated: the device may have no room for those and DeepSpeed's masters.
    """
    for bucket in buckets:
        if offload:
            bucket.master = offloaded(len(bucket.master), on_gpu)
        elif bucket.working.dtype == torch.float32:  # the working weights can be the master weights
            bucket.master = bucket.working.detach()
        bucket.master.zero_()  # the padding is never loaded


class Updater:
    """Holds a rank's optimiser state, updates its master weights, and all-gathers the new working weights."""

    def __init__(
        self,
        run: RunSpec,
        mesh: Mesh,
        model: ModelShard,
        buckets: Sequence[Bucket],
        gradients: Mapping[Bucket, Tensor],
    ) -> None:
        self._optimizer = run.optimizer
        self._table = run.config.parameters
        self._mesh = mesh
        self._buckets = buckets
        self._gradients = gradients
        self._offload = run.recipe.memory.offload
        self._is_exact = run.recipe.train.exact
        self._gathers: dict[Bucket, Wait] = {}
        self.steps = 0  # the updates so far
        self._states: dict[Bucket, TensorState] = {}
        for bucket, gradient in gradients.items():
            slots = {slot: torch.zeros_like(bucket.master) for slot in bucket.kind.slots}
            gradient_for_update = offloaded(len(bucket.master), mesh.on_gpu) if self._offload else gradient
            self._states[bucket] = TensorState(bucket.master, gradient_for_update, slots)
        self.whole_updates = WholeUpdates(run, mesh, self._states, model.execution.tensor_group.leaves_per_rank)
        self._stretches = functools.lru_cache(maxsize=1)(self._cut_into_stretches)
        bucket_of = {member.parameter: bucket for bucket in buckets for member in bucket.members}
        used_whole = set(model.modules_used_whole())
        for module in model.modules():
            if needed := [bucket_of[p] for p in module.parameters(recurse=module in used_whole)]:
                module.register_forward_pre_hook(functools.partial(self._wait_for, needed))

    def state_of(self, bucket: Bucket) -> dict[str, Tensor]:
        """Return the bucket's master weights under the key "weight", and each optimiser slot under its name."""
        return {"weight": bucket.master, **(self._states[bucket].slots if bucket.trains else {})}

    def fetch_gradients(self) -> None:
        """With offload, start copying the gradients to the host.

        They arrive once the host has waited for the device.
        """
        for bucket, gradient in self._gradients.items() if self._offload else ():
            self._states[bucket].gradient.copy_(gradient, non_blocking=True)

    @torch.no_grad()
    def step(self, optim: Optim, lr: float, divisor: float) -> None:
        """Update the master weights and the slots, from the gradients divided by `divisor`."""
        self.steps += 1
        default = UpdateSettings(self.steps, lr, optim.weight_decay, optim.betas, optim.eps, divisor)

        def step_of(group: Group | None, is_a_vector: bool) -> UpdateSettings:
            step = default._replace(weight_decay=0.0) if is_a_vector else default
            if group is None:
                return step
            decay = step.weight_decay if group.weight_decay is None else group.weight_decay
            return step._replace(lr=lr * group.lr_scale, weight_decay=decay)

        partitions: dict[UpdateSettings, list[TensorState]] = {}
        matrix_stretches = []
        for bucket, state, group in self._stretches(optim.groups):
            step = step_of(group, bucket.holds_vectors)
            if bucket.kind.by_matrix:
                matrix_stretches.append((state, step))
            else:
                partitions.setdefault(step, []).append(state)
        for step, states in partitions.items():
            with in_whole_vectors(states) if self._is_exact else contextlib.nullcontext(states) as to_update:
                self._optimizer.update_partitions(to_update, step)
        self._optimizer.update_matrices(matrix_stretches, self.whole_updates.by_matrix)

        def update_whole(name: str, state: TensorState) -> None:
            is_a_vector = len(self._table[name].shape) <= 1
            self._optimizer.update_whole(name, state, step_of(group_of(name, optim.groups), is_a_vector))

        self.whole_updates.run(update_whole)

    def _cut_into_stretches(self, groups: tuple[Group, ...]) -> list[tuple[Bucket, TensorState, Group | None]]:
        return [
            (bucket, part_of(state, part), group)
            for bucket, state in self._states.items()
            if not bucket.kind.is_updated_whole
            for part, group in stretches_of(bucket, groups)
        ]

    def has_separate_master(self, bucket: Bucket) -> bool:
        """Return False if the bucket's working weights serve as its master weights."""
        return self._offload or bucket.working.dtype != torch.float32

    def publish_weights(self, instead: Mapping[Bucket, Tensor] = {}) -> None:
        """Round the master weights into the working ones, and start sending them to the other replicas.

        A bucket that is in `instead` gets those values, and not its master weights.
        """
        for bucket in self._gradients:
            if bucket in instead:
                bucket.working.detach().copy_(instead[bucket])
            elif self.has_separate_master(bucket):
                bucket.working.copy_(bucket.master, non_blocking=True)
            group = self._mesh.zero_groups[bucket.kind.holder_axes]
            if bucket.flat_weights is not None and group.size() > 1:
                self._gathers[bucket] = start_all_gather(bucket.flat_weights, bucket.working, group)

    def wait_for_weights(self) -> None:
        """Wait for all the all-gathers that `publish_weights` has started."""
        self._wait_for(self._buckets)

    def _wait_for(self, buckets: Sequence[Bucket], *_: Any) -> None:
        for bucket in buckets if self._gathers else ():
            if wait := self._gathers.pop(bucket, None):
                with self._mesh.clock.waiting():
                    wait()
