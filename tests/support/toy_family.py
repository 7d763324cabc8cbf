"""A family and an optimiser from outside the package, each with what none of Packtrain's own has."""

from dataclasses import dataclass, replace

import torch
from torch import nn

from packtrain.plugins.optimizers import Partitioned, UpdateRule, Whole
from packtrain_models.families.llama import llama_decoder
from packtrain_models.families.native import NativeFamily
from packtrain_models.layers.decoder import build_sublayer
from packtrain_models.layers.elementwise import build_elementwise
from packtrain_models.parameters import TensorSpec
from packtrain_models.parts.sublayer import Sublayer
from packtrain_models.placement import Units, cut_along

BANKS = 3


def bank_output(x, weight):
    """`weight` is [banks, columns, hidden]. The result is a sum over the columns, so ranks can share them."""
    return torch.einsum("...bc,bch->...h", torch.einsum("...h,bch->...bc", x, weight).tanh(), weight)


@dataclass(frozen=True)
class Banks(Sublayer):
    """In place of the MLP. Its one tensor has three dimensions, and is cut along the middle one."""

    columns: int

    def own_tensors(self):
        spec = TensorSpec((BANKS, self.columns, self.hidden_size), cut_along(1, Units(self.columns)))
        return {f"{self.name}.weight": spec}

    def linear_layers(self):
        return []

    @property
    def tensor_limits(self):
        return {"intermediate_size": self.columns}

    def elementwise_values(self, on):
        return 5 * BANKS * self.columns / on.tensor.ranks


class _SumOverTheGroup(torch.autograd.Function):
    """In the forward pass or else in the backward pass; in the other it changes nothing."""

    @staticmethod
    def forward(ctx, x, group, in_forward):
        ctx.group, ctx.in_forward = group, in_forward
        return group.sum_(x.clone()) if in_forward else x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad if ctx.in_forward else ctx.group.sum_(grad.clone()), None, None


class BanksLayer(nn.Module):
    def __init__(self, part, config, execution):
        super().__init__()
        self.group = execution.tensor_group
        self.weight = execution.parameter(config, f"{part.name}.weight")
        self.norm = build_elementwise(part.before, self, config, execution)

    def forward(self, x, current):
        x = _SumOverTheGroup.apply(self.norm(x), self.group, False)
        return _SumOverTheGroup.apply(bank_output(x, self.weight), self.group, True)


build_sublayer.register(Banks, BanksLayer)


def _describe(settings):
    sizes = settings.sizes()
    llama = llama_decoder(settings, sizes, [None] * sizes.layers)
    banks = (Banks(block.mlp.name, sizes.hidden, sizes.inner, before=block.mlp.before) for block in llama.layers)
    return replace(
        llama, layers=tuple(block._replace(mlp=each) for block, each in zip(llama.layers, banks, strict=True))
    )


FAMILY = NativeFamily("banks", "BanksForCausalLM", _describe)


class Factored(UpdateRule):
    """As Adafactor, it keeps a matrix's mean squares by rows and by columns. Vectors get plain momentum."""

    def state_of(self, name, spec):
        if len(spec.shape) == 1:
            return Partitioned(("momentum",))
        return Whole({"rows": spec.shape[:-1], "columns": spec.shape[-1:]})

    def update_partitions(self, states, step):
        for weight, gradient, slots in states:
            slots["momentum"].lerp_(gradient / step.divisor, 0.1)
            weight -= step.lr * slots["momentum"] / (1 - 0.9**step.number)

    def update_whole(self, name, state, step):
        weight, gradient, slots = state
        gradient = gradient / step.divisor
        slots["rows"].lerp_(gradient.square().mean(-1), 0.1)
        slots["columns"].lerp_(gradient.square().flatten(0, -2).mean(0), 0.1)
        squares = slots["rows"][..., None] * slots["columns"] / slots["columns"].mean() / (1 - 0.9**step.number)
        weight -= step.lr * (gradient / (squares.sqrt() + step.eps) + step.weight_decay * weight)
