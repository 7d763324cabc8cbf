"""The same records in each container that holds records."""

import csv
import json

import pyarrow as pa
import pyarrow.parquet

CONTAINERS = ("jsonl", "json", "csv", "parquet", "arrow", "dataset")


def save(records, container, folder):
    """Returns what a recipe takes as a source's path."""
    path, names = folder / f"records.{container}", list(dict.fromkeys(name for record in records for name in record))
    if container == "jsonl":
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
    elif container == "json":
        path.write_text(json.dumps(records, indent=2))
    elif container == "csv":
        with path.open("w", newline="") as file:
            (writer := csv.DictWriter(file, names)).writeheader()
            for record in records:
                writer.writerow({k: json.dumps(v) if isinstance(v, list | dict) else v for k, v in record.items()})
    else:
        table = pa.table({name: [record.get(name) for record in records] for name in names})
        if container == "dataset":
            import datasets

            return datasets.Dataset(table)
        if container == "parquet":
            pa.parquet.write_table(table, path)
        else:
            with pa.ipc.new_file(path, table.schema) as writer:
                writer.write_table(table)
    return path
