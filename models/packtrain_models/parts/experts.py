"""A mixture of experts in the place of a block's MLP.

The experts are divided among the replicas of an expert-parallel group, and each one's inner columns among the ranks of
a tensor-parallel group.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field

from packtrain_models.architecture import MemorySetting
from packtrain_models.parameters import TensorSpec
from packtrain_models.parts.elementwise import Gate
from packtrain_models.parts.mlp import Mlp
from packtrain_models.parts.sublayer import Sublayer
from packtrain_models.placement import WHOLE_WITHIN_LAYERS, Units, by_expert, cut_along
from packtrain_models.routing import Router


@dataclass(frozen=True)
class SparseMlp(Sublayer):
    """Describes a mixture-of-experts sublayer: a router, its experts, and optionally a shared expert."""

    router: Router
    inner_size: int  # of each expert
    _: KW_ONLY
    normalises: bool  # whether the chosen experts' probabilities are scaled to a sum of one
    shared: Mlp | None = None  # every token goes through it too, behind a gate of its own
    activation: Gate = field(default_factory=Gate)
    takes_tiles = True
    takes_leaves = True

    @property
    def columns(self) -> Units:
        """Tensor parallelism divides these inner columns of each expert."""
        return Units(self.inner_size, aligned=True)

    @property
    def router_weight(self) -> str:
        return f"{self.name}.gate.weight"

    @property
    def shared_gate(self) -> str:
        return f"{self.name}.shared_expert_gate.weight"

    @property
    def stacks(self) -> tuple[str, str]:
        """These two tensors stack all experts' matrices: the fused gate and up projection, and the down projection."""
        return f"{self.router.name}.gate_up_proj", f"{self.router.name}.down_proj"

    @property
    def routers(self) -> Sequence[Router]:
        return [self.router]

    def linear_layers(self) -> Sequence[Sequence[str]]:
        return self.shared.linear_layers() if self.shared else ()

    def matrices(self) -> Sequence[Sequence[str]]:
        return [[self.router_weight], *([name] for name in self.stacks), *super().matrices()]

    def projections(self) -> Sequence[str]:
        return [*self.stacks, *super().projections()]

    def own_tensors(self) -> dict[str, TensorSpec]:
        experts = self.router.experts
        hidden = self.hidden_size
        share = self.router.chosen / experts
        gate_up, down = self.stacks
        # A rank sees only its own columns' part of each expert's output, and so has a term of the router's gradient.
        tensors = {
            self.router_weight: TensorSpec((experts, hidden), WHOLE_WITHIN_LAYERS),
            gate_up: TensorSpec(
                (experts, 2 * self.inner_size, hidden),
                by_expert(cut_along(0, self.columns, self.columns)),
                used_share=share,
            ),
            down: TensorSpec(
                (experts, hidden, self.inner_size), by_expert(cut_along(1, self.columns)), used_share=share
            ),
        }
        if self.shared:
            tensors |= {self.shared_gate: TensorSpec((1, hidden), WHOLE_WITHIN_LAYERS), **self.shared.own_tensors()}
        return tensors

    @property
    def tensor_limits(self) -> Mapping[str, int]:
        shared = {"shared_expert_intermediate_size": self.shared.inner_size} if self.shared else {}
        return {"inner size of an expert": self.inner_size, **shared}

    def elementwise_values(self, setting: MemorySetting) -> float:
        """Count the values that element-wise kernels read and write for each token.

        For each expert that a token chooses, its row is gathered and summed twice, and goes through one kernel in each
        pass.
        """
        per_assignment = 6 * self.hidden_size + 9 * len(self.columns.held_at(setting.tensor))
        shared = self.shared.elementwise_values(setting) + 9 * self.hidden_size if self.shared else 0
        return self.router.chosen * per_assignment + 20 * self.router.experts + shared
