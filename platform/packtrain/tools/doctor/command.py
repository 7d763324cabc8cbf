"""From the arguments of `doctor` to its result."""

from __future__ import annotations

from typing import Any

from packtrain.storage.location import Location
from packtrain.tools.doctor.diagnosis import diagnose
from packtrain.tools.doctor.examination import examine


def doctor(storage: str | None) -> dict[str, Any]:
    nodes = examine(deep=True, shared=Location.of(storage) if storage else None)
    return {"nodes": nodes, "findings": [vars(finding) for finding in diagnose(nodes)]}
