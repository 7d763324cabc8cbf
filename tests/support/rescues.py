"""Stands in for a rescue, in tests of the process that starts one."""

from pathlib import Path


def describe(path, held):
    slots = {key: file.read(4) for key, (file, _) in held.slots.items()}
    Path(path).write_text(f"{slots} { {origin: sorted(each) for origin, each in held.records.items()} }")
