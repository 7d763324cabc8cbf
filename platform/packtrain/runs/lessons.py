"""Keeps what a run has learned about its hardware in its folder, as `lessons.json`."""

from __future__ import annotations

import warnings

from packtrain.layout.lessons import FORMAT_VERSION, Lessons
from packtrain.storage.location import Location

_FILE = "lessons.json"


def read_lessons(run: Location) -> Lessons:
    """Return the lessons for a new start of this run. They only guide choices, so an unreadable file is passed over."""
    file = run / _FILE
    try:
        if (stored := file.read_json()) is None:
            return Lessons()
        if stored["version"] <= FORMAT_VERSION:
            return Lessons.from_json(stored).for_a_new_start()
        problem = f"has format {stored['version']}, and this Packtrain reads {FORMAT_VERSION}"
    except (ValueError, TypeError, KeyError):
        problem = "is damaged"
    warnings.warn(f"{file} {problem}, so layouts are chosen without the run's earlier measurements", stacklevel=1)
    return Lessons()


def write_lessons(run: Location, lessons: Lessons) -> None:
    (run / _FILE).write_json(lessons.to_json())
