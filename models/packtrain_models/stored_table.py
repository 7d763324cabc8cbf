"""The parameter table as a checkpoint's manifest stores it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from packtrain_models.parameters import ParameterTable, TensorSpec
from packtrain_models.placement import Cut, Placement, Units
from packtrain_models.quantizations import quantization_named


def table_to_json(table: ParameterTable) -> dict[str, Any]:
    return {
        name: asdict(spec) | {"quantization": spec.quantization and spec.quantization.name}
        for name, spec in table.items()
    }


def table_from_json(stored: Mapping[str, Any]) -> ParameterTable:
    return {name: _spec(entry, _placement(entry["placement"])) for name, entry in stored.items()}


def _placement(stored: Mapping[str, Any]) -> Placement:
    cuts = (Cut(cut["dim"], tuple(Units(**units) for units in cut["sections"]), cut["axis"]) for cut in stored["cuts"])
    return Placement(tuple(cuts), tuple(stored["summed_over"]))


def _spec(stored: Mapping[str, Any], where: Placement) -> TensorSpec:
    whole_slots = stored.get("whole_slots")
    quantization = stored["quantization"]
    return TensorSpec(
        shape=tuple(stored["shape"]),
        placement=where,
        layer=stored["layer"],
        initial=stored["initial"],
        trains=stored["trains"],
        slots=tuple(stored["slots"]),
        whole_slots=None if whole_slots is None else tuple((slot, tuple(shape)) for slot, shape in whole_slots),
        quantization=quantization and quantization_named(quantization),
        **{
            key: stored[key]
            for key in ("spread", "used_share", "buffer", "by_matrix", "stacked_experts")
            if key in stored
        },
    )
