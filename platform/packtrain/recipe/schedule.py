"""The learning rate of an iteration."""

import math

from packtrain.recipe.learning import Optim
from packtrain.recipe.running import ENDLESS


def learning_rate(optim: Optim, iteration: int, iterations: int) -> float:
    """Return the learning rate of an iteration, in a run of `iterations`.

    It rises linearly to `lr` at the last warm-up iteration, and a decay ends at the floor on the run's last.
    """
    warmup = min(100, iterations // 10) * (iterations < ENDLESS) if optim.warmup == "auto" else optim.warmup
    warmup = math.ceil(warmup * iterations) if warmup < 1 else warmup
    iteration += optim.first_step - 1
    if warmup and iteration <= warmup:
        return optim.lr * iteration / warmup
    if optim.schedule == "constant" or iterations == ENDLESS:
        return optim.lr
    start = max(warmup, iterations * (1 - optim.decay_share)) if optim.schedule == "wsd" else warmup
    if optim.decay_start:
        start = max(warmup, optim.decay_start - 1)
    progress = min((iteration - start) / (iterations - start), 1) if iteration > start and iterations > start else 0
    remaining = (1 + math.cos(math.pi * progress)) / 2 if optim.schedule == "cosine" else 1 - progress
    return optim.lr * (optim.min_lr_ratio + (1 - optim.min_lr_ratio) * remaining)
