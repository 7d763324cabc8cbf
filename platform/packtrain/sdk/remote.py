"""What can be asked of a run's folder from a machine that cannot read it. Run as a module, it answers one request.

Ray's job service is all that such a machine reaches, so each request is a short job on the head, and its answer is a
line of that job's log.
"""

from __future__ import annotations

import json
import sys
from typing import Any

from packtrain.errors import InputError, RunError
from packtrain.runs.folder import RunFolder
from packtrain.sdk.run import Run
from packtrain.storage.location import Location

_MARK = "packtrain answers: "
_PAGE_BYTES = 1 << 23


class RunFolderQueries(Run):
    """Answers requests about a run's folder, which need not exist yet. Its methods take and return JSON's types."""

    def __init__(self, dir: str) -> None:
        self._folder = RunFolder(Location.of(dir))

    def status_if_any(self) -> dict[str, Any]:
        return self.status() if self._folder.read_summary() else {}

    def recipe_keys(self) -> dict[str, Any]:
        return self.recipe.model_dump(mode="json", exclude_none=True)

    def page(self, first: int) -> tuple[list[dict[str, Any]], bool]:
        """Return some records from this iteration on, as they are stored, and whether more follow."""
        records = list[dict[str, Any]]()
        room = _PAGE_BYTES
        for record in self._folder.records(first):
            if room <= 0:
                return records, True
            records.append(record)
            room -= len(json.dumps(record))
        return records, False


def command(dir: str, method: str, arguments: tuple[Any, ...]) -> list[str]:
    """Return the arguments of `python -m` that call this method on the run's folder."""
    return [__name__, json.dumps([dir, method, arguments])]


def answer_in(log: str) -> Any:
    answer = json.loads(next(line for line in log.split("\n") if line.startswith(_MARK)).removeprefix(_MARK))
    if "error" in answer:
        raise (InputError if answer["is_bad_input"] else RunError)(answer["error"])
    return answer["result"]


def _answer(dir: str, method: str, arguments: list[Any]) -> dict[str, Any]:
    try:
        return {"result": getattr(RunFolderQueries(dir), method)(*arguments)}
    except (InputError, RunError) as error:
        return {"error": str(error), "is_bad_input": isinstance(error, InputError)}
    except OSError as error:
        return {"error": f"the head cannot use {dir} ({error}); check the path and its access", "is_bad_input": True}


if __name__ == "__main__":
    print(f"\n{_MARK}{json.dumps(_answer(*json.loads(sys.argv[1])))}")
