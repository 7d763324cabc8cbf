"""Records that grow for weeks, from hundreds of ranks."""

import copy
import json
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from packtrain import Run
from packtrain.metrics import rank_figures
from packtrain.runs.folder import RunFolder
from packtrain.runs.records import growing_file, history, journal
from packtrain.runs.records.growing_file import StoredBytes, open_growing
from packtrain.storage.location import Location
from packtrain.tools.compare.measured import measure_run
from packtrain.tools.report import run_data
from tests.support.made_up import START, record, run_folder
from tests.support.object_store import metered, object_store

STEPS = st.lists(st.tuples(st.sampled_from(["append", "append", "cut", "store", "reopen"]), st.integers(0, 40)))


@given(STEPS)
@settings(max_examples=150)
def test_a_file_in_segments_holds_what_a_plain_one_would(tmp_path_factory, steps):
    location, expected, stored = Location.of(tmp_path_factory.mktemp("segments") / "file"), b"", b""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(growing_file, "SEGMENT_BYTES", 11)
        file = growing_file._Segmented(StoredBytes(location))
        for number, (step, size) in enumerate(steps):
            if step == "append":
                file.append(data := np.random.default_rng(number).bytes(size))
                expected += data
            elif step == "cut":
                file.truncate(len(expected := expected[: max(len(expected) - size, 0)]))
            elif step == "store":
                file.store()
                stored = expected
            else:
                file, expected = growing_file._Segmented(StoredBytes(location)), stored
            assert (file.size, file.read(0, 9999), file.read(size, 13)) == (
                len(expected),
                expected,
                expected[size:][:13],
            )
            assert StoredBytes(location).read(0, 9999) == stored


def test_storing_and_following_cost_no_more_after_a_long_history(monkeypatch):
    monkeypatch.setattr(growing_file, "SEGMENT_BYTES", 1 << 16)
    with object_store() as store, metered(store) as (bucket, meter):
        costs = []
        for count in (300, 3000):
            folder = RunFolder(bucket / str(count))
            folder.write_summary({"state": "stopped", "iteration": count})
            lines = [json.dumps(record(1) | {"iteration": n}).encode() + b"\n" for n in range(1, count + 1)]
            file = open_growing(folder.metrics)
            for some in (lines[:60], lines[60:-1]):
                file.append(b"".join(some))
                file.store()
            before = meter.sent + meter.received
            (file := open_growing(folder.metrics)).append(lines[-1])
            file.store()
            assert [each["iteration"] for each in Run(str(folder.location)).stream(count - 1)] == [count - 1, count]
            costs.append(meter.sent + meter.received - before)
        assert costs[1] < 1.5 * costs[0]
        assert list(Run(str(folder.location)).history()["iteration"]) == list(range(1, 3001))


def test_any_iteration_is_found_from_the_end(tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "_BLOCK", 1 << 12)
    lines = (json.dumps({"iteration": n, "filler": "x" * (n * n % 97)}) + "\n" for n in range(5, 200))
    (path := tmp_path / "metrics.jsonl").write_text("".join(lines))
    for first in range(202):
        found = [each["iteration"] for each in journal.records_from(Location.of(path), first)]
        assert found == list(range(max(first, 5), 200))


def test_many_ranks_are_packed_and_reach_users_as_few_do(tmp_path, monkeypatch):
    packed = record(1, dp=64, matmul_ms=10.123)
    monkeypatch.setattr(rank_figures, "MOST_PLAIN", 64)
    plain = record(1, dp=64, matmul_ms=10.123)
    assert len(json.dumps(packed)) < len(json.dumps(plain)) / 10
    run = Run(run_folder(tmp_path / "run", [packed]))
    for way in (dict, copy.copy, copy.deepcopy, lambda it: json.loads(json.dumps(it)), lambda it: {**it}):
        assert way(run.metrics()[0]) == plain
    assert pickle.loads(pickle.dumps(next(run.stream()))) == plain == run.metrics()[0]
    assert (run.metrics()[0]["ranks"][63], run.metrics()[0].get("ranks")) == (plain["ranks"][63], plain["ranks"])


def test_a_report_and_a_comparison_made_in_pieces_agree_with_whole_ones(tmp_path, monkeypatch):
    one = record(1)
    records = [one | {"iteration": n, "time": START + n, "loss": 99 if n == 777 else 1 / n} for n in range(1, 3001)]
    fault = {"event": "fault", "time": START + 1500, "iteration": 1500, "cause": "x"}
    folder = RunFolder(Location.of(run_folder(tmp_path / "run", records, [fault])))
    whole, measured = run_data.load(folder), measure_run("a", folder)
    monkeypatch.setattr(history, "_BLOCK", 1 << 16)
    monkeypatch.setattr(history, "_MOST_SAMPLED", 500)
    monkeypatch.setattr(run_data, "BUCKETS", 10)
    pieces, drawn = run_data.load(folder), measure_run("a", folder)
    assert (pieces.marks, pieces.summary, pieces.wall) == (whole.marks, whole.summary, pytest.approx(whole.wall))
    assert (len(pieces.curves["loss"].values) < 500, max(pieces.curves["loss"].values)) == (True, 99)
    assert (drawn.seconds, 200 < drawn.used <= 500) == (measured.seconds, True)
