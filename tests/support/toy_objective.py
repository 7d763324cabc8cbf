"""An objective from outside the package, with a parameter of its own and some of the model's frozen."""

import torch

from packtrain import Loss
from packtrain_models.parameters import TensorSpec


def toy_loss(token_losses, hidden_states, targets, value_head):
    """Even tokens count double, and a value head guesses from each trained position whether its target is even."""
    even = (targets % 2 == 0).float()
    squared_error = ((hidden_states @ value_head[0]).float() - even).square().sum()
    return (token_losses * (1 + even)).sum() + squared_error, (1 + even).sum().item(), squared_error


def is_frozen(name):
    return name == "model.embed_tokens.weight" or name.startswith("model.layers.0.")


class Toy:
    metrics = ("value_error",)

    def parameters(self, config):
        frozen = {name: spec.frozen() for name, spec in config.parameters.items() if is_frozen(name)}
        return frozen | {"value_head.weight": TensorSpec((1, config.hidden_size))}

    def __call__(self, outputs):
        batch, value_head = outputs.batch, outputs.parameters["value_head.weight"]
        hidden_states = torch.index_select(outputs.hidden_states(), 0, batch.trained)
        total, weight, error = toy_loss(outputs.token_losses(), hidden_states, batch.targets, value_head)
        return Loss(total, weight, {"value_error": error})
