"""A mixture of experts in the place of a block's MLP.

The experts are divided among the replicas of an expert-parallel group, and each one's inner columns among the ranks of
a tensor-parallel group.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field

from packtrain_models.architecture import Setting
from packtrain_models.devices.fast_paths import FastPath
from packtrain_models.parameters import ParameterTable, TensorSpec, lora_names, trains
from packtrain_models.parts.elementwise import Gate
from packtrain_models.parts.linear import LinearUse
from packtrain_models.parts.mlp import Mlp
from packtrain_models.parts.sublayer import Moment, Sublayer, SublayerActivations
from packtrain_models.placement import WHOLE_WITHIN_LAYERS, Units, by_expert, cut_along
from packtrain_models.routing import Router


@dataclass(frozen=True)
class SparseMlp(Sublayer):
    router: Router
    inner_size: int  # of each expert
    _: KW_ONLY
    normalises: bool  # whether the chosen experts' probabilities are scaled to a sum of one
    shared: Mlp | None = None  # every token goes through it too, behind a gate of its own
    activation: Gate = field(default_factory=Gate)
    takes_tiles = True

    @property
    def columns(self) -> Units:
        return Units(self.inner_size, aligned=True)

    @property
    def router_weight(self) -> str:
        return f"{self.name}.gate.weight"

    @property
    def shared_gate(self) -> str:
        return f"{self.name}.shared_expert_gate.weight"

    @property
    def stacks(self) -> tuple[str, str]:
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

    def elementwise_values(self, on: Setting) -> float:
        """Each assignment's row is gathered and summed twice, and goes through one kernel in each pass."""
        for_an_assignment = 6 * self.hidden_size + 9 * len(self.columns.held_at(on.tensor))
        shared = self.shared.elementwise_values(on) + 9 * self.hidden_size if self.shared else 0
        return self.router.chosen * for_an_assignment + 20 * self.router.experts + shared

    def activations(self, table: ParameterTable, input_has_gradient: bool, on: Setting) -> SublayerActivations:
        router = self.router
        traffic = router.assumed_traffic(on.expert)
        travels = on.expert.ranks > 1
        whole = on.width * self.hidden_size
        residual = on.between_layers(self.hidden_size)
        chunks = on.device.expert_chunks if travels else 1
        # The assignments of one chunk whose temporaries exist at once, as rows of the hidden and of the inner size.
        at_once = traffic.assignments / chunks if on.device.groups_experts else 0
        rows = at_once * whole
        inner_row = on.width * len(self.columns.held_at(on.tensor))
        inner = at_once * inner_row
        received = traffic.received * whole * travels
        sent = traffic.sent * whole * travels
        lora_on_gate_up, lora_on_down = (lora_names(stack)[0] in table for stack in self.stacks)
        router_trains = trains(table, self.router_weight)
        gate_up_trains, down_trains = (
            any(trains(table, name) for name in (stack, *lora_names(stack))) for stack in self.stacks
        )
        reaches_the_router = input_has_gradient or router_trains
        has_backward = reaches_the_router or gate_up_trains or down_trains

        shared_uses = [LinearUse.of(table, modules, on.recompute) for modules in self.linear_layers()]
        shared_inner = on.width * len(self.shared.columns.held_at(on.tensor)) if self.shared else 0
        shared_trains = any(use.trains for use in shared_uses) or trains(table, self.shared_gate)
        in_shared = 0.0
        if shared_uses and (input_has_gradient or shared_trains):
            in_shared = whole + shared_inner * (2 + shared_uses[1].keeps_input)
        keeps_input = router_trains or shared_trains or (gate_up_trains and not travels)
        early = residual * input_has_gradient + whole * keeps_input
        early += (4 * router.experts + 20 * router.chosen) * reaches_the_router
        in_experts = (traffic.assignments * (2 * inner_row + 24) + received * gate_up_trains) * has_backward
        saved = early + in_shared + in_experts

        # Each moment is in the chunk that has the most before it: the last one of the forward pass.
        in_flight = (sent + received) * (chunks - 1) / chunks
        arrived = received * (not gate_up_trains) / chunks
        in_forward = max(rows + inner + rows * lora_on_down, rows + max(received / chunks, whole * (not travels)))
        # The shared expert runs while the tokens travel. Where they do not, it runs last, and so is freed first.
        beside = in_shared if travels else 0
        forward = whole * (not keeps_input) + beside + in_experts + in_flight + arrived + in_forward
        forward += whole * bool(self.shared) * travels  # its result
        if not has_backward:
            forward += 2 * inner
        elif on.recompute == "full":  # the output's gradient has been gathered when the layer is computed again
            forward += whole * on.sequence
        # The chunk in hand has been sent its gradient, and the others' are on their way.
        incoming = whole * on.sequence * (not travels or bool(self.shared)) + sent * (chunks - 1) / chunks + received
        # The rows' gradient is copied, unless Packtrain's grouped product gathers it as it reads. The activation's
        # backward pass has its output, that output's gradient, and the gradient of its input, which is twice as wide.
        gathers = FastPath.TRITON_GROUPED in on.fast_paths and FastPath.TORCH_GROUPED not in on.fast_paths
        in_down = rows * (not gathers) + 4 * inner
        in_gate_up = 2 * inner + rows + max(rows * lora_on_gate_up, received / chunks, whole * (not travels))
        around = early + beside + in_experts + incoming + whole * bool(self.shared)
        backward = [Moment(around + max(in_down, in_gate_up))]
        return SublayerActivations(
            output_has_gradient=has_backward or shared_trains,
            saved=saved,
            saved_early=early,
            forward=forward,
            backward=backward * has_backward + [Moment(saved + whole * (1 + on.sequence) + 3 * shared_inner)],
            deferred=sum(
                use.weight_trains * (whole + shared_inner * n) for use, n in zip(shared_uses, (2, 1), strict=False)
            ),
            last_weight_trains=False,
            in_products=dict(zip(self.stacks, (around + rows + 2 * inner, around + rows + inner), strict=True)),
        )
