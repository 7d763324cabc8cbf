"""What a step is given beside its rows."""

from __future__ import annotations

import math
import numbers
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from packtrain.errors import InputError

MOST_METRICS = 200


@dataclass(frozen=True)
class StepSettings:
    """These are stored with the step's rows, so a replay has the same rate and the same record."""

    lr: float | None = None  # in place of the schedule's rate
    fields: dict[str, Any] = field(default_factory=dict)  # further fields of the step's metrics record


def checked_settings(lr: Any, metrics: Any) -> StepSettings:
    """Check the arguments of `Trainer.step`. A metric that is not finite is recorded as null, as the loss would be."""
    if lr is not None and not 0 <= _number(lr, "lr") < math.inf:
        raise InputError(f"lr is {lr}; make it 0 or a positive number")
    metrics = {} if metrics is None else metrics
    if not isinstance(metrics, Mapping) or len(metrics) > MOST_METRICS:
        raise InputError(f"metrics must be a mapping of up to {MOST_METRICS} names to numbers")
    values = {}
    for name, value in metrics.items():
        if not isinstance(name, str) or not re.fullmatch(r"[\w ./-]{1,100}", name):
            raise InputError(f"the metric {name!r} needs another name: up to 100 letters, digits, spaces and _ . / -")
        number = _number(value, f"the metric {name}")
        values[name] = number if math.isfinite(number) else None
    return StepSettings(None if lr is None else _number(lr, "lr"), {"metrics": values} if values else {})


def _number(value: Any, name: str) -> float:
    value = value.item() if getattr(value, "ndim", None) == 0 else value
    if not isinstance(value, numbers.Real):
        raise InputError(f"{name} is a {type(value).__name__}; make it a single number")
    return float(value)
