"""One rank's model, gradients and optimiser: the same to their caller at every ZeRO stage and precision."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from packtrain.node.launch import RunSpec
from packtrain.recipe.learning import Optim
from packtrain.trainer.communication.mesh import Mesh
from packtrain.trainer.deepspeed.zero import Zero
from packtrain.trainer.engine.gradients import Gradients
from packtrain.trainer.engine.updating import Updater, place_masters
from packtrain.trainer.exact.gradients import ExactGradients
from packtrain_models.layers.model import ModelShard


class Engine:
    """Combines a rank's ZeRO-partitioned model, its gradient buffers and its optimiser."""

    def __init__(self, run: RunSpec, mesh: Mesh, build_model: Callable[[], ModelShard]) -> None:
        self.mesh = mesh
        self.zero = Zero(run, mesh, build_model)
        self.model = self.zero.model
        self.buckets = self.zero.buckets
        trained = [bucket for bucket in self.buckets if bucket.trains]
        place_masters(trained, run.recipe.memory.offload, mesh.on_gpu)
        gradients_class = ExactGradients if run.recipe.train.exact else Gradients
        self.gradients: Gradients = gradients_class(trained, mesh, self.zero.stage)
        self.updater = Updater(run, mesh, self.model, self.buckets, self.gradients.partition_gradients)

    def backward(self, output: Tensor, grad: Tensor, last: bool, defers: bool = False) -> None:
        """Run one micro-batch's backward pass.

        `last` marks this replica's last micro-batch of the iteration. With `defers`, the products that give the
        weights' gradients are run later.
        """
        self.gradients.backward(output, grad, last, defers)
        self.zero.after_backward()

    def finish_gradients(self) -> Tensor:
        """Finish reducing the gradients, and return this rank's contribution to their squared norm."""
        squared_norm = self.gradients.finish()
        self.updater.fetch_gradients()
        return squared_norm

    def step(self, optim: Optim, lr: float, divisor: float) -> None:
        """Update the weights with the gradients divided by `divisor`."""
        self.zero.drop_gathered_weights()
        self.updater.step(optim, lr, divisor)
        self.updater.publish_weights()
