"""A Transformer block: attention and then an MLP, each added to the residual stream.

Its activations follow `layers/` tensor by tensor. `benchmarks.combinations` sets them beside traces of the real code.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

from packtrain_models.family import AttentionWork, LayerActivations, Setting
from packtrain_models.parameters import ParameterTable, TensorSpec
from packtrain_models.parts.sublayer import Moment, Sublayer, any_trains
from packtrain_models.placement import Position

# The values that are read and written for each column, forward and backward.
_VALUES_FOR_A_NORM = 7
_VALUES_FOR_A_RESIDUAL = 4


class Block(NamedTuple):
    mixer: Sublayer
    mlp: Sublayer

    def tensors(self) -> dict[str, TensorSpec]:
        return {name: spec for sublayer in self for name, spec in sublayer.tensors().items()}

    @property
    def attention(self) -> Sequence[AttentionWork]:
        return [work for sublayer in self for work in sublayer.attention]

    def matrices(self) -> Sequence[Sequence[str]]:
        return [fused for sublayer in self for fused in sublayer.matrices()]

    def share_at(self, tensor: Position) -> Hashable:
        return tuple(sublayer.share_at(tensor) for sublayer in self)

    def elementwise_values(self, on: Setting) -> float:
        norms = sum(bool(sublayer.before) + bool(sublayer.after) for sublayer in self)
        columns = on.between_layers(self.mlp.hidden_size) / on.width
        between = columns * (norms * _VALUES_FOR_A_NORM + len(self) * _VALUES_FOR_A_RESIDUAL)
        return between + sum(sublayer.elementwise_values(on) for sublayer in self)

    def activations(self, table: ParameterTable, input_has_gradient: bool, on: Setting) -> LayerActivations:
        return (self._in_tiles if on.tiles > 1 else self._at_once)(table, input_has_gradient, on)

    def _in_tiles(self, table: ParameterTable, input_has_gradient: bool, on: Setting) -> LayerActivations:
        """Its input, its output or that one's gradient, all keys with their gradients, and one tile's activations."""
        residual = on.between_layers(self.mlp.hidden_size)
        tile = self._at_once(table, True, replace(on, recompute="none"))
        keys = self.mixer.activations(table, True, on).keys
        forward = 2 * residual + keys + self._at_once(table, True, on).forward / on.tiles
        if not input_has_gradient and not any(
            spec.trains for name, spec in table.items() if name.startswith(self._prefixes)
        ):
            return LayerActivations(0, forward, 0, 0, 0, 0, 0)
        backward = 2 * residual + keys * (1 + 4 / on.width) + (max(tile.forward, tile.backward) - residual) / on.tiles
        return LayerActivations(residual, forward, backward, backward, 0, backward, 0)

    @property
    def _prefixes(self) -> tuple[str, ...]:
        return *self.tensors(), *(f"{sublayer.name}." for sublayer in self)

    def _at_once(self, table: ParameterTable, input_has_gradient: bool, on: Setting) -> LayerActivations:
        residual = on.between_layers(self.mlp.hidden_size)
        in_norm = 2 * residual + on.in_norm_backward(residual)
        recomputes = on.recompute == "full"
        has_gradient = input_has_gradient
        saved = forward = deferred = mask = 0.0
        moments: list[Moment] = []  # of the backward pass, with what the earlier sublayers have saved
        in_products: dict[str, float] = {}

        for sublayer in self:
            has_gradient = has_gradient or any_trains(table, sublayer.before)
            own = sublayer.activations(table, has_gradient, on)
            # In the backward pass, this sublayer's weight gradients wait through all of the earlier sublayers.
            moments = [Moment(each.activations, each.deferred + own.deferred) for each in moments]
            if has_gradient and sublayer.before and saved:
                moments.append(Moment(saved + in_norm, own.deferred))
            has_gradient = own.output_has_gradient or any_trains(table, sublayer.after)
            # A norm after the sublayer keeps its input, and hands back a gradient beside the residual stream's.
            after = residual * (has_gradient and sublayer.after is not None)
            moments += [Moment(saved + each.activations + after, each.deferred) for each in own.backward]
            in_forward = saved + own.saved_early + own.forward
            fullest = max((own.saved_early + own.forward, *(each.activations for each in own.backward)))
            for name, *_ in sublayer.matrices():
                in_products[name] = residual + saved + after + own.in_products.get(name, fullest)
            first = saved + own.backward[0].activations + after if own.backward else 0
            if after:
                first = max(first, saved + own.saved + in_norm)
            if recomputes:
                first = max(first, in_forward)
                in_forward = 0
            forward = max(forward, in_forward, 2 * residual + own.forward)
            saved += own.saved + after
            deferred += own.deferred
            mask = max(mask, own.mask)

        if not has_gradient:
            return LayerActivations(0, forward, 0, 0, deferred, 0, mask, in_products)
        backward = residual + max(first, *(each.activations for each in moments))
        gathered = on.width * self.mlp.hidden_size * on.sequence
        deferring = residual + max(first, *map(sum, moments), deferred + gathered + 2 * residual)
        return LayerActivations(
            kept=residual if recomputes else saved,
            forward=forward,
            backward=backward,
            until_first_gradient=residual + first if own.last_weight_trains else backward,
            deferred=deferred,
            backward_deferring=deferring,
            mask=mask,
            in_products=in_products,
        )
