"""An optimiser of a user's own that needs whole tensors, and some that are wrong."""


class RowScaled:
    """Each row's step has one length. Its momentum and its rows' mean squares have different shapes."""

    def __init__(self, decay=0.9):
        self.decay = decay

    def slots(self, name, shape):
        return {"momentum": shape, "rows": shape[:1]} if len(shape) == 2 else None

    def update(self, weight, gradient, slots, step):
        slots["momentum"].lerp_(gradient, 1 - self.decay)
        slots["rows"].lerp_(gradient.square().mean(1), 1 - self.decay)
        weight -= step.lr * (
            slots["momentum"] / (slots["rows"].sqrt()[:, None] + step.eps) + step.weight_decay * weight
        )


class Failing(RowScaled):
    def update(self, weight, gradient, slots, step):
        slots["absent"].zero_()


class BadSlots(RowScaled):
    def slots(self, name, shape):
        return "momentum"
