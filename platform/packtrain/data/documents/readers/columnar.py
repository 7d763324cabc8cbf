"""Parquet, Arrow and `datasets` objects. Only the columns that are used are read."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from fractions import Fraction
from typing import Any

import pyarrow as pa

from packtrain.data.documents.records import Broken, Records
from packtrain.data.documents.shapes.fields import choose_fields, fields_to_read, missing_field
from packtrain.recipe.data import Source

_ROWS = 256


def parquet_records(file: pa.NativeFile, source: Source, share: tuple[Fraction, Fraction]) -> Records:
    """Return the records of the row groups that begin within this share of the file's rows."""
    from pyarrow import parquet

    table = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
    names = table.schema_arrow.names
    columns = fields_to_read(names, fields) if (fields := choose_fields(names, source)) else []
    sizes = (table.metadata.row_group(group).num_rows for group in range(table.num_row_groups))
    *starts, total = itertools.accumulate(sizes, initial=0)
    groups = [group for group, start in enumerate(starts) if share[0] * total <= start < share[1] * total]
    batches = table.iter_batches(_ROWS, groups, columns) if groups else ()
    return _rows(names, batches, source, starts[groups[0]] if groups else 0)


def arrow_records(file: pa.NativeFile, source: Source, stream: bool) -> Records:
    reader = pa.ipc.open_stream(file) if stream else pa.ipc.open_file(file)
    batches = reader if stream else map(reader.get_batch, range(reader.num_record_batches))
    return _rows(reader.schema.names, batches, source)


def dataset_records(dataset: Any, source: Source) -> Records:
    return _rows(dataset.column_names, dataset.with_format("arrow").iter(_ROWS), source)


def _rows(names: list[str], batches: Iterable[Any], source: Source, row: int = 0) -> Records:
    fields = choose_fields(names, source)
    if fields is None:
        yield 1, Broken(missing_field(names, source).problem, final=True)
        return
    columns = fields_to_read(names, fields)
    unread = dict.fromkeys(name for name in names if name not in columns)  # named once, for the report
    for batch in batches:
        table = batch.select(columns)
        nested = [each.name for each in table.schema if _holds_structs(each.type)]
        for start in range(0, len(batch), _ROWS):
            for record in table.slice(start, _ROWS).to_pylist(maps_as_pydicts="lossy"):
                for name in nested:
                    record[name] = _without_nulls(record[name], is_message=name != fields.parts.get("tools"))
                row = row + 1
                yield row, record | unread if row == 1 else record


def _holds_structs(kind: pa.DataType) -> bool:
    return pa.types.is_struct(kind) or any(_holds_structs(kind.field(n).type) for n in range(kind.num_fields))


def _without_nulls(value: Any, is_message: bool = False) -> Any:
    """Remove the null keys that Arrow adds, since it gives every struct of a column the keys of all.

    A message keeps its `content`, to show that it has none.
    """
    if isinstance(value, dict):
        kept = ("content", "value") if is_message else ()
        return {key: _without_nulls(each) for key, each in value.items() if each is not None or key in kept}
    return [_without_nulls(each, is_message) for each in value] if isinstance(value, list) else value
