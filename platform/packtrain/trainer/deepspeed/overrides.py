"""Overriding DeepSpeed's internals so that a rename there is an error, and does not switch an override off."""

from __future__ import annotations

import inspect
from typing import Any

import deepspeed


def check_overrides(*subclasses: type) -> None:
    """Check that everything these classes define exists in their base class, or is set by its constructor."""
    for subclass in subclasses:
        base = subclass.__mro__[1]
        set_by_the_constructor = inspect.unwrap(inspect.getattr_static(base, "__init__")).__code__.co_names
        for name in vars(subclass):
            if not (name.startswith("__") or hasattr(base, name) or name in set_by_the_constructor):
                raise _renamed(base.__name__, name)


def replace_attribute(owner: Any, name: str, value: Any) -> None:
    """Set an attribute of DeepSpeed's, and raise an error if it does not exist already."""
    if not hasattr(owner, name):
        raise _renamed(getattr(owner, "__name__", type(owner).__name__), name)
    setattr(owner, name, value)


def _renamed(owner: str, name: str) -> RuntimeError:
    return RuntimeError(
        f"DeepSpeed {deepspeed.__version__} has no {owner}.{name}, which Packtrain overrides; "
        "install the version of DeepSpeed that Packtrain's constraints.txt names"
    )
