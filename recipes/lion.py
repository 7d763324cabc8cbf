"""Lion (Chen et al., 2023), as an optimiser of your own. It keeps one slot where AdamW keeps two.

    packtrain train quickstart optim.kind=lion:Lion optim.lr=3e-4 optim.betas=[0.9,0.99]

Its steps all have the size of the rate, so it wants a rate 3 to 10 times below AdamW's, and as much more weight decay.
"""


class Lion:
    def slots(self, name, shape):
        """Names without shapes say that the update works element by element."""
        return ("momentum",)

    def update(self, weight, gradient, slots, step):
        momentum = slots["momentum"]
        for_the_direction, for_the_momentum = step.betas
        direction = (for_the_direction * momentum + (1 - for_the_direction) * gradient).sign_()
        weight.mul_(1 - step.lr * step.weight_decay).sub_(direction.mul_(step.lr))
        momentum.mul_(for_the_momentum).add_((1 - for_the_momentum) * gradient)
