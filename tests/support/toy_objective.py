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


class Statistical:
    """Every one of a token's statistics has a weight of its own, and one id is asked for twice."""

    metrics = ("entropy",)

    def __call__(self, outputs):
        targets = outputs.batch.targets
        found = outputs.token_statistics(self.ids(targets), temperature=1.3)
        return Loss(self.loss(*found), len(targets), {"entropy": found.entropy})

    def ids(self, targets):
        return torch.stack((targets * 0 + 260, (targets + 100) % 263, targets * 0 + 260), 1)

    def loss(self, log_probs, logsumexp, entropy, chosen):
        return -log_probs + 0.01 * logsumexp.square() - 0.3 * entropy + (chosen.exp() * torch.arange(1, 4)).sum(1)
