"""What a model does to the output layer's products before the softmax."""

from __future__ import annotations

from typing import NamedTuple


class LogitRule(NamedTuple):
    """The logit of a product z is `scale * z`, or with a cap `cap * tanh(scale * z / cap)`."""

    scale: float = 1.0
    cap: float | None = None


UNCHANGED = LogitRule()
