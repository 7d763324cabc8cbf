"""The first iteration at which two runs differ in any bit that they recorded."""

from __future__ import annotations

from typing import Any

from packtrain.runs.folder import RunFolder


def parting(one: RunFolder, other: RunFolder) -> dict[str, Any] | None:
    """Find the first iteration at which two runs differ. Return None if they have no iteration in common.

    In the result, `field` is None if they agree through `iteration`.
    """
    theirs = other.records()
    found = None
    their = next(theirs, None)
    for our in one.records(their["iteration"] if their else 1):
        while their and their["iteration"] < our["iteration"]:
            their = next(theirs, None)
        if their is None:
            break
        if their["iteration"] == our["iteration"]:
            shared = (key for key in ("loss", "grad_norm", "digest") if key in our and key in their)
            found = {"iteration": our["iteration"], "field": next((k for k in shared if our[k] != their[k]), None)}
            if found["field"]:
                break
    return found
