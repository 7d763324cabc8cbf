"""A Ray dataset as a source: its tasks write it to Parquet files once, and the run reads those as any others.

The files let the run continue and replay without the dataset, whose pipeline need not give the same rows twice.
"""

from __future__ import annotations

import json
import re
import uuid
from typing import Any

import pyarrow as pa
import xxhash
from pyarrow import parquet

from packtrain.cluster.connection import Connection
from packtrain.errors import InputError
from packtrain.metrics.log import Log
from packtrain.recipe.recipe import Recipe
from packtrain.storage.landmark import Landmark
from packtrain.storage.location import Location

FORMAT_VERSION = 1
FOLDER = f"datasets-v{FORMAT_VERSION}"
_ROW_GROUP_BYTES = 1 << 23


def with_datasets_stored(recipe: Recipe, connection: Connection, log: Log) -> Recipe:
    """Return the recipe with each Ray dataset written out, and replaced by the path of its files."""
    overrides: dict[str, Any] = {}
    for key, source in recipe.sources_by_key().items():
        if source.is_ray_dataset:
            if source.split:
                raise InputError(f"{key}.split does not apply to a Ray dataset; remove it")
            connection.open()
            log.line(f"data: reading the Ray dataset of {key}")
            home = Location.of(recipe.data.store or recipe.run.dir or "") / FOLDER
            overrides |= {f"{key}.path": str(_store(key, source.dataset, home)), f"{key}.dataset": None}
    return recipe.override(overrides) if overrides else recipe


def _store(key: str, dataset: Any, home: Location) -> Location:
    """Write a Ray dataset to Parquet files below `home`, and return their folder.

    Rows that `home` has already, in whatever order and blocks, keep their files, and so their tokens.
    """
    folder = home / uuid.uuid4().hex[:16]
    landmark = Landmark.placed(home)
    try:
        files = _write(key, dataset, folder, landmark)
        for name in set(folder.names()) - files.keys():  # of a task that Ray ran again
            (folder / name).remove()
        index = home / f"{sum(files.values()) % (1 << 128):032x}.json"
        if (known := index.read_json()) and (home / known["folder"]).sizes() == known["sizes"]:
            folder.remove()
            return home / known["folder"]
        index.write_json({"folder": folder.name, "sizes": folder.sizes()})
    except BaseException:
        folder.remove()
        raise
    return folder


def _write(key: str, dataset: Any, folder: Location, landmark: Landmark) -> dict[str, int]:
    """Have Ray's tasks write the dataset, and return each file's name with the sum of its rows' hashes.

    Nothing else comes back to this process.
    """
    options = {"batch_size": None, "batch_format": "pyarrow", "fn_args": (folder, landmark)}
    try:
        written = dataset.map_batches(_write_block, **options).take_all()
    except Exception as error:  # the user's own functions run here, and may raise anything
        raised = re.findall(r"(?m)^\w[\w.]*(?:Error|Exception)\b.*", str(error))  # Ray wraps it in errors of its own
        cause = (raised[0] if raised else str(error).strip())[-600:]
        raise InputError(f"{key}: the Ray dataset could not be read: {cause}") from error
    if not written:
        raise InputError(f"{key}: the Ray dataset has no rows; check its filters")
    return {each["file"]: int(each["hashes"]) for each in written}


def _write_block(block: pa.Table, folder: Location, landmark: Landmark) -> dict[str, list[str]]:
    if not len(block):
        return {"file": [], "hashes": []}
    if not landmark.is_in_sight():
        raise OSError(f"a node does not see {folder.parent}; give a run.dir or data.store that every node can reach")
    table = pa.table({name: _plain(block[name]) for name in block.column_names})
    name = f"{uuid.uuid4().hex[:16]}.parquet"
    with (folder / name).create() as file:
        rows_in_a_group = max(len(table) * _ROW_GROUP_BYTES // max(table.nbytes, 1), 1)
        parquet.write_table(table, file, rows_in_a_group, compression="zstd")
    rows = (row for batch in table.to_batches(256) for row in batch.to_pylist())
    hashes = sum(xxhash.xxh3_128_intdigest(json.dumps(row, default=repr).encode()) for row in rows)
    return {"file": [name], "hashes": [str(hashes)]}


def _plain(column: pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """Convert Ray's own column types: arrays become lists, and pickled objects JSON text as in a CSV cell."""
    if not isinstance(column.type, pa.BaseExtensionType):
        return column
    values = [value.tolist() if hasattr(value, "tolist") else value for value in column.to_pylist()]
    if "pickled" in column.type.extension_name:
        return pa.array([each if isinstance(each, str | None) else json.dumps(each, default=str) for each in values])
    return pa.array(values)
