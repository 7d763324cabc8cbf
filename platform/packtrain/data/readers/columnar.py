"""Parquet, Arrow and `datasets` objects. Only the columns that are used are read."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import pyarrow as pa

from packtrain.data.records import Broken, Records, choose_fields, missing_field
from packtrain.recipe.sections import Source

_ROWS = 256


def parquet_records(file: pa.NativeFile, source: Source) -> Records:
    from pyarrow import parquet

    table = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
    names = table.schema_arrow.names
    columns = list((choose_fields(names, source) or {}).values())
    return _rows(names, table.iter_batches(_ROWS, columns=columns), source)


def arrow_records(file: pa.NativeFile, source: Source, stream: bool) -> Records:
    reader = pa.ipc.open_stream(file) if stream else pa.ipc.open_file(file)
    batches = reader if stream else map(reader.get_batch, range(reader.num_record_batches))
    return _rows(reader.schema.names, batches, source)


def dataset_records(dataset: Any, source: Source) -> Records:
    return _rows(dataset.column_names, dataset.with_format("arrow").iter(_ROWS), source)


def _rows(names: list[str], batches: Iterable[Any], source: Source) -> Records:
    fields = choose_fields(names, source)
    if fields is None:
        yield 1, Broken(missing_field(names, source).problem, final=True)
        return
    slices = (
        batch.select(list(fields.values())).slice(start, _ROWS)
        for batch in batches
        for start in range(0, len(batch), _ROWS)
    )
    yield from enumerate((record for part in slices for record in part.to_pylist()), 1)
