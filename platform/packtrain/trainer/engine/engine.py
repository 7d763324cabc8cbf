"""One rank's model, gradients and optimiser: the same to their caller at every ZeRO stage and precision."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from packtrain.node.messages import Launch
from packtrain.recipe.sections import Optim
from packtrain.trainer.communication.mesh import Mesh
from packtrain.trainer.deepspeed.zero import Zero
from packtrain.trainer.engine.gradients import Gradients
from packtrain.trainer.engine.updating import Optimizer, place_masters
from packtrain.trainer.exact.gradients import ExactGradients
from packtrain_models.llama import Llama


class Engine:
    def __init__(self, launch: Launch, mesh: Mesh, build_model: Callable[[], Llama]) -> None:
        self.mesh, self.zero = mesh, Zero(launch, mesh, build_model)
        self.model, self.buckets = self.zero.model, self.zero.buckets
        place_masters([bucket for bucket in self.buckets if bucket.trains], launch.recipe.memory.offload, mesh.on_gpu)
        summing = ExactGradients if launch.recipe.train.exact else Gradients
        self.gradients: Gradients = summing([bucket for bucket in self.buckets if bucket.trains], mesh, self.zero.stage)
        self.optimizer = Optimizer(launch.recipe, mesh, self.model, self.buckets, self.gradients.own)

    def backward(self, output: Tensor, grad: Tensor, last: bool, defers: bool = False) -> None:
        """`last`: of this replica's micro-batches in the iteration. `defers`: its weight products are run later."""
        self.gradients.backward(output, grad, last, defers)
        self.zero.after_backward()

    def finish_gradients(self) -> Tensor:
        """Returns this rank's term of the gradient's squared norm."""
        square = self.gradients.finish()
        self.optimizer.fetch_gradients()
        return square

    def step(self, optim: Optim, lr: float, divisor: float) -> None:
        """Update the weights with the gradients divided by `divisor`."""
        self.zero.drop_gathered_weights()
        self.optimizer.step(optim, lr, divisor)
        self.optimizer.publish_weights()
