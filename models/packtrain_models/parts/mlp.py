"""The gated MLP, whose inner columns are divided among the ranks of a tensor-parallel group."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field

from packtrain_models.architecture import Setting
from packtrain_models.parameters import ParameterTable, TensorSpec
from packtrain_models.parts.elementwise import Elementwise, Gate
from packtrain_models.parts.linear import LinearUse, column_tensors, row_tensors
from packtrain_models.parts.sublayer import Moment, Sublayer, SublayerActivations, any_trains
from packtrain_models.placement import Units


@dataclass(frozen=True)
class Mlp(Sublayer):
    inner_size: int
    _: KW_ONLY
    activation: Elementwise = field(default_factory=Gate)  # from the gate's and the up projection's columns to half
    bias: bool = False
    fused: bool = False  # the gate and the up projection are stored as one tensor
    takes_tiles = True

    @property
    def columns(self) -> Units:
        return Units(self.inner_size, aligned=True)

    def linear_layers(self) -> Sequence[Sequence[str]]:
        inputs = ["gate_up"] if self.fused else ["gate", "up"]
        return [f"{self.name}.{each}_proj" for each in inputs], [f"{self.name}.down_proj"]

    def own_tensors(self) -> dict[str, TensorSpec]:
        inputs, (output,) = self.linear_layers()
        tensors: dict[str, TensorSpec] = {}
        for module in inputs:
            tensors |= column_tensors(module, self.hidden_size, [self.columns] * (2 // len(inputs)), self.bias)
        return tensors | row_tensors(output, self.columns, self.hidden_size, self.bias) | self.activation.tensors()

    @property
    def tensor_limits(self) -> Mapping[str, int]:
        return {"intermediate_size": self.inner_size}

    def elementwise_values(self, on: Setting) -> float:
        return 8 * len(self.columns.held_at(on.tensor))

    def activations(self, table: ParameterTable, input_has_gradient: bool, on: Setting) -> SublayerActivations:
        gate_up, down = (LinearUse.of(table, modules, on.recompute) for modules in self.linear_layers())
        whole = on.width * self.hidden_size
        residual = on.between_layers(self.hidden_size)
        gathered = whole if on.sequence else 0
        inner = on.width * len(self.columns.held_at(on.tensor))

        # Only the operations that the gradient reaches keep anything.
        reaches_activation = input_has_gradient or gate_up.trains or any_trains(table, self.activation)
        early = self.saved_inputs(gate_up, input_has_gradient, on)
        early += on.width * gate_up.lora_columns * reaches_activation
        gate_and_up = 2 * inner * (reaches_activation or down.recomputes_input)
        saved = early + gate_and_up + inner * down.keeps_input + on.width * down.lora_columns

        deferred_down = (whole + inner) * down.weight_trains
        backward = [Moment(saved + gathered + inner + inner * down.recomputes_input)]
        norm_again = residual * (gate_up.recomputes_input and self.before is not None)
        if reaches_activation:
            backward.append(Moment(early + gate_and_up + 3 * inner, deferred_down))
            backward.append(Moment(early + 2 * inner + norm_again + 2 * gathered + residual, deferred_down))
        # A down projection that keeps nothing has its input's gradient before the layer is computed again.
        is_ahead = on.recompute == "full" and reaches_activation and not down.reads_input
        in_gate_up = early + (2 + is_ahead) * inner + norm_again + whole + gathered * gate_up.reads_input
        (first, *_), (second,) = self.matrices()
        return SublayerActivations(
            output_has_gradient=reaches_activation or down.trains,
            saved=saved,
            saved_early=early,
            forward=3 * inner + whole + (residual if on.sequence else 0),
            backward=backward,
            deferred=deferred_down + (whole + 2 * inner) * gate_up.weight_trains,
            last_weight_trains=down.weight_trains,
            in_products={first: in_gate_up, second: max(early + 3 * inner + whole, saved + gathered + inner)},
        )
