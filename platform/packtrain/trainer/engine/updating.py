"""The optimiser's state on a rank, its step, and gathering the new weights while the next forward pass begins."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from packtrain.node.messages import Launch
from packtrain.plugins.optimizers import State, Step
from packtrain.recipe.sections import Optim
from packtrain.trainer.communication.mesh import Mesh
from packtrain.trainer.engine.buckets import Bucket
from packtrain.trainer.engine.pinning import offloaded
from packtrain.trainer.engine.whole_updates import WholeUpdates
from packtrain_models.layers.model import ModelShard
from packtrain_models.layers.transfers import Wait, start_all_gather


def place_masters(buckets: Sequence[Bucket], offload: bool, on_gpu: bool) -> None:
    """Call it before the gradients are allocated: the device may have no room for those and DeepSpeed's masters."""
    for bucket in buckets:
        if offload:
            bucket.master = offloaded(len(bucket.master), on_gpu)
        elif bucket.working.dtype == torch.float32:  # the working weights can be the master weights
            bucket.master = bucket.working.detach()
        bucket.master.zero_()  # the padding is never loaded


class Updater:
    def __init__(
        self,
        launch: Launch,
        mesh: Mesh,
        model: ModelShard,
        buckets: Sequence[Bucket],
        gradients: Mapping[Bucket, Tensor],
    ) -> None:
        self._optimizer = launch.optimizer
        self._mesh = mesh
        self._buckets = buckets
        self._gradients = gradients
        self._offload = launch.recipe.memory.offload
        self._gathers: dict[Bucket, Wait] = {}
        self.steps = 0  # the updates so far
        self._states: dict[Bucket, State] = {}
        for bucket, gradient in gradients.items():
            slots = {slot: torch.zeros_like(bucket.master) for slot in bucket.sharding.spec.slots}
            beside_the_master = offloaded(len(bucket.master), mesh.on_gpu) if self._offload else gradient
            self._states[bucket] = State(bucket.master, beside_the_master, slots)
        self.whole_updates = WholeUpdates(launch, mesh, gradients)
        bucket_of = {member.parameter: bucket for bucket in buckets for member in bucket.members}
        used_whole = set(model.blocks_used_whole())
        for module in model.modules():
            if needed := [bucket_of[each] for each in module.parameters(recurse=module in used_whole)]:
                module.register_forward_pre_hook(functools.partial(self._wait_for, needed))

    def state_of(self, bucket: Bucket) -> dict[str, Tensor]:
        """By kind: the master weights, and each of the optimiser's slots."""
        return {"weight": bucket.master, **(self._states[bucket].slots if bucket.trains else {})}

    def fetch_gradients(self) -> None:
        """With offload, start copying them to the host. They are there once the host has waited for the device."""
        for bucket, gradient in self._gradients.items() if self._offload else ():
            self._states[bucket].gradient.copy_(gradient, non_blocking=True)

    @torch.no_grad()
    def step(self, optim: Optim, lr: float, divisor: float) -> None:
        self.steps += 1
        for_matrices = Step(self.steps, lr, optim.weight_decay, optim.betas, optim.eps, divisor)
        for_vectors = for_matrices._replace(weight_decay=0.0)
        partitioned = [bucket for bucket in self._states if bucket.sharding.spec.whole_slots is None]
        for step, are_vectors in ((for_matrices, False), (for_vectors, True)):
            if states := [self._states[bucket] for bucket in partitioned if bucket.holds_vectors == are_vectors]:
                self._optimizer.update_partitions(states, step)

        def update_whole(name: str, state: State) -> None:
            self._optimizer.update_whole(name, state, for_vectors if state.weight.ndim <= 1 else for_matrices)

        self.whole_updates.run(update_whole)

    def publish_weights(self) -> None:
        """Round the master weights into the working ones, and start sending them to the other replicas."""
        for bucket in self._gradients:
            if self._offload or bucket.working.dtype != torch.float32:
                bucket.working.copy_(bucket.master, non_blocking=True)
            group = self._mesh.zero_group_of(bucket.sharding)
            if bucket.whole is not None and group.size() > 1:
                self._gathers[bucket] = start_all_gather(bucket.whole, bucket.working, group)

    def wait_for_weights(self) -> None:
        self._wait_for(self._buckets)

    def _wait_for(self, buckets: Sequence[Bucket], *_: Any) -> None:
        for bucket in buckets if self._gathers else ():
            if wait := self._gathers.pop(bucket, None):
                with self._mesh.clock.waiting():
                    wait()
