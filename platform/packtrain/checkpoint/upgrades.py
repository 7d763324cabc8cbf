"""Bringing the manifest of an earlier release into today's format as it is opened. The stored file never changes.

Version 1 had no parameter table. Version 2 had no history of its run, and held every checksum itself. Version 3 had no
shards in parts. Up to version 4, the table named one of ten splits for each tensor in place of its placement. Up to
version 5, a flag marked the quantised tensors, nothing said what a validation had scored, and all of an adapter's
modules had one scale.

A missing history can be worked out only from the whole run, so `runs/upgrades/` does that.
"""

from __future__ import annotations

import contextlib
import io
import json
from collections.abc import Collection, Mapping
from dataclasses import asdict
from typing import Any

from packtrain.storage.location import Location
from packtrain_models import placement
from packtrain_models.placement import Placement, Units, cut_along
from packtrain_models.registry import read_config
from packtrain_models.stored_table import table_to_json

# The conditions of an exact run's bits that a checkpoint may lack, with the values that they then had.
_FIRST_EXACT_CONDITIONS = {
    "the version of Packtrain's numerics": 1,
    "parallel.context": 1,
    "long_samples": {},
    "the packages of GPU kernels": "",
}


def upgraded_manifest(content: Mapping[str, Any], version: int) -> dict[str, Any]:
    """Return a manifest's content as today's release would have written it."""
    shards = content["shards"] if version > 2 else [_with_layer_counts(shard) for shard in content["shards"]]
    table = _upgraded_table(content, version)
    return {**content, "about": _upgraded_about(content["about"]), "parameters": table, "shards": shards}


def _upgraded_about(about: Mapping[str, Any]) -> dict[str, Any]:
    upgraded = {"reading_version": 1, **about}
    if about.get("exact"):
        leaves = {"train.exact_tensor": about["exact"].get("parallel.tensor")}  # each rank had one leaf
        upgraded["exact"] = _FIRST_EXACT_CONDITIONS | leaves | about["exact"]
    return upgraded


def _with_layer_counts(shard: Mapping[str, Any]) -> dict[str, Any]:
    """Upgrade a shard of a manifest before version 3 by giving each piece a count of layers.

    Each piece of such a shard is a slice of one layer, and has its checksums where the count of layers now is.
    """
    pieces = [(name, box, offset, 1, tuple(checksums)) for name, box, offset, checksums in shard["pieces"]]
    return {**shard, "pieces": pieces}


def _upgraded_table(content: Mapping[str, Any], version: int) -> dict[str, Any]:
    if version == 1:
        return table_to_json(read_config(content["about"]["config"]).parameters)
    table = content["parameters"]
    if version <= 4:
        placements = _placements_of_splits(content["about"]["config"])
        table = {name: spec | {"placement": asdict(placements[spec["split"]])} for name, spec in table.items()}
    return {name: {"quantization": "nf4" if spec.get("quantized") else None} | spec for name, spec in table.items()}


def _placements_of_splits(config: Mapping[str, Any]) -> dict[str, Placement]:
    """Return the placement that each named split stood for, in a model with this config.json."""
    heads = config["num_attention_heads"]
    kv_heads = config["num_key_value_heads"]
    queries = Units(heads, config["head_dim"])
    keys = Units(kv_heads, config["head_dim"], users=heads // kv_heads)
    mlp = Units(config["intermediate_size"], aligned=True)
    return {
        "whole": placement.WHOLE,
        "whole_between_layers": placement.WHOLE_BETWEEN_LAYERS,
        "whole_for_heads": placement.WHOLE_WITHIN_LAYERS,
        "whole_for_vocabulary": placement.WHOLE_FOR_VOCABULARY,
        "vocabulary_rows": placement.VOCABULARY_ROWS,
        "query_rows": cut_along(0, queries),
        "kv_rows": cut_along(0, keys),
        "mlp_rows": cut_along(0, mlp),
        "query_columns": cut_along(1, queries),
        "mlp_columns": cut_along(1, mlp),
    }


def recorded_validation_losses(run: Location, iterations: Collection[int]) -> dict[int, float]:
    """Return the validation losses of checkpoints that have no history, and so no such loss of their own.

    Only the run's metrics records had those losses, and the records were then a single file.
    """
    if iterations:
        with contextlib.suppress(FileNotFoundError), (run / "metrics.jsonl").open() as file:
            lines = (line for line in io.BufferedReader(file) if b'"validation_loss"' in line and line.endswith(b"\n"))
            records = (record for record in map(json.loads, lines) if record["iteration"] in iterations)
            return {record["iteration"]: record["validation_loss"] for record in records if record["validation_loss"]}
    return {}
