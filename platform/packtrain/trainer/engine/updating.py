"""AdamW on a rank's partitions, and the gathering of the new weights while the next forward pass begins."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from packtrain.recipe.recipe import Recipe
from packtrain.recipe.sections import Optim
from packtrain.trainer.communication.mesh import Mesh
from packtrain.trainer.engine.buckets import Bucket
from packtrain.trainer.engine.pinning import offloaded
from packtrain_models.transfers import Wait, start_all_gather


def place_masters(buckets: Sequence[Bucket], offload: bool, on_gpu: bool) -> None:
    """Call it before the gradients are allocated: the device may have no room for those and DeepSpeed's masters."""
    for bucket in buckets:
        if offload:
            bucket.master = offloaded(len(bucket.master), on_gpu)
        elif bucket.working.dtype == torch.float32:  # the working weights can be the master weights
            bucket.master = bucket.working.detach()
        bucket.master.zero_()  # the padding is never loaded


class Optimizer:
    def __init__(
        self,
        recipe: Recipe,
        mesh: Mesh,
        model: nn.Module,
        buckets: Sequence[Bucket],
        gradients: Mapping[Bucket, Tensor],
    ) -> None:
        self._mesh, self._buckets, self._gradients = mesh, buckets, gradients
        self._offload, self._gathers = recipe.memory.offload, dict[Bucket, Wait]()
        groups = ([each.master for each in gradients if each.holds_vectors == vectors] for vectors in (False, True))
        self._adam = torch.optim.AdamW([{"params": masters} for masters in groups], fused=True)
        for bucket, gradient in gradients.items():
            master = bucket.master
            master.grad = offloaded(len(master), mesh.on_gpu) if self._offload else gradient
            slots = {slot: torch.zeros_like(master) for slot in bucket.sharding.spec.slots}
            self._adam.state[master] = {"step": master.new_zeros(()), **slots}
        bucket_of = {member.parameter: bucket for bucket in buckets for member in bucket.members}
        for module in model.modules():
            if needed := [bucket_of[each] for each in module.parameters(recurse=False)]:
                module.register_forward_pre_hook(functools.partial(self._wait_for, needed))

    def state_of(self, bucket: Bucket) -> dict[str, Tensor]:
        """By kind: the master weights, and each of the optimiser's slots."""
        slots = {slot: self._adam.state[bucket.master][slot] for slot in bucket.sharding.spec.slots}
        return {"weight": bucket.master, **slots}

    def set_step_count(self, steps: int) -> None:
        for state in self._adam.state.values():
            state["step"].fill_(steps)

    def fetch_gradients(self) -> None:
        """With offload, start copying them to the host. They are there once the host has waited for the device."""
        for bucket, gradient in self._gradients.items():
            if self._offload and bucket.master.grad is not None:
                bucket.master.grad.copy_(gradient, non_blocking=True)

    def step(self, optim: Optim, lr: float, divisor: float) -> None:
        """The fused kernel divides the gradients as it reads them."""
        for group, decay in zip(self._adam.param_groups, (optim.weight_decay, 0.0), strict=True):
            group.update(lr=lr, betas=optim.betas, eps=optim.eps, weight_decay=decay)
        if self._gradients:
            vars(self._adam)["grad_scale"] = next(iter(self._gradients)).master.new_full((), divisor)
            self._adam.step()

    def publish_weights(self) -> None:
        """Round the master weights into the working ones, and start sending them to the other replicas."""
        for bucket in self._gradients:
            if self._offload or bucket.working.dtype != torch.float32:
                bucket.working.copy_(bucket.master, non_blocking=True)
            if bucket.whole is not None and self._mesh.zero_group.size() > 1:
                self._gathers[bucket] = start_all_gather(bucket.whole, bucket.working, self._mesh.zero_group)

    def wait_for_weights(self) -> None:
        self._wait_for(self._buckets)

    def _wait_for(self, buckets: Sequence[Bucket], *_: Any) -> None:
        for bucket in buckets if self._gathers else ():
            if wait := self._gathers.pop(bucket, None):
                with self._mesh.clock.waiting():
                    wait()
