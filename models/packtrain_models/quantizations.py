"""Finding a `Quantization` by the name that a recipe or a checkpoint gives it."""

from typing import Any

from packtrain_models import nf4  # noqa: F401
from packtrain_models.errors import ModelError
from packtrain_models.quantization import Quantization


def quantization_named(name: str) -> Quantization:
    known = {subclass.name: subclass for subclass in _descendants(Quantization)}
    if name not in known:
        raise ModelError(f"no format for quantised weights is named {name}; use {' or '.join(known)}")
    return known[name]()


def _descendants(kind: Any) -> list[type[Quantization]]:
    return [descendant for child in kind.__subclasses__() for descendant in (*_descendants(child), child)]
