import json
import time
from types import SimpleNamespace

import pytest

from packtrain import InputError
from packtrain.cli.tools_text import run_list
from packtrain.runs.lock import RunLock
from packtrain.runs.records.headline import Headline
from packtrain.storage.location import Location
from packtrain.tools.listing import list_runs
from tests.support.made_up import record


def test_each_run_is_listed_and_one_whose_driver_died_is_not_running(tmp_path):
    plan = SimpleNamespace(positions_through=lambda n: 1000 * n)
    data = SimpleNamespace(plan=plan, iterations=6002, corpora=[None], all_corpora=[None])
    headline = Headline({"best_loss": 2.5, "started": time.time() - 60}, data, "base@3")
    for each in (record(1) | {"validation_loss": 2.25}, record(2, loss=2.75) | {"validation_loss": 2.4}):
        headline.add(each)
    running = {"state": "running", "iteration": 2, "iterations": 6002, "updated": time.time(), **headline.fields}
    summaries = {"live": running, "sweep/dead\x1b[2J": running, "old": {"state": "finished", "iteration": 9}, "odd": []}
    for name, summary in summaries.items():
        Location.of(tmp_path / name / "run.json").write(json.dumps(summary).encode())
    (tmp_path / "notes.txt").write_text("no run")
    with RunLock(Location.of(tmp_path / "live")):
        runs = {run["name"]: run for run in list_runs(str(tmp_path))}
    assert [runs[name]["state"] for name in summaries] == ["running", "interrupted", "finished", "unreadable"]
    assert [runs["live"][key] for key in ("loss", "best_loss", "parent")] == [2.75, 2.25, "base@3"]
    assert [runs[name]["seconds_left"] for name in summaries] == [pytest.approx(600, abs=30), None, None, None]
    assert "\x1b" not in (text := run_list(list(runs.values())))
    assert "2/6002" in text
    with pytest.raises(InputError, match="is not a folder"):
        list_runs(str(tmp_path / "none"))
