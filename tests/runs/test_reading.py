"""A run through the SDK and `packtrain status`, while it is written."""

import json
import os
import pty
import subprocess
import sys
import time

from packtrain import Run
from packtrain.runs.lock import RunLock
from packtrain.runs.records.journal import Journal
from packtrain.runs.records.writer import Writer
from packtrain.storage.location import Location
from tests.support.made_up import START, record, run_folder


def test_the_stream_gives_each_iteration_once_through_a_rollback(tmp_path):
    folder = Location.of(run_folder(tmp_path / "run", [record(n) for n in range(1, 6)]))
    with RunLock(folder):
        stream, journal = Run(str(folder)).stream(start=2), Journal(folder / "metrics.jsonl", writer := Writer())
        assert [next(stream)["iteration"] for _ in range(4)] == [2, 3, 4, 5]
        journal.cut(lambda each: each["iteration"] > 3)
        for n in range(4, 8):
            journal.append(record(n, dp=1))  # shorter lines
        writer.drain(10)
        assert next(stream)["iteration"] == 6
        journal.append(record(8))
        writer.drain(10)
        journal.close()
    assert [each["iteration"] for each in stream] == [7, 8]


def test_the_data_frame_holds_every_field_and_passes_over_broken_lines(tmp_path):
    records = [record(1), record(2, loss=float("nan")), record(3) | {"validation_loss": 2.5}]
    run = Run(run_folder(tmp_path / "<b>", records))
    whole = run.history()
    assert set(records[2]) - {"ranks"} <= set(whole.columns)
    assert (list(whole["iteration"]), whole["loss"].isna().sum(), whole["validation_loss"].iloc[2]) == (
        [1, 2, 3],
        1,
        2.5,
    )
    with open(f"{run.dir}/metrics.jsonl", "a") as file:
        file.write('broken\n{"iteration": 4, "lo')
    assert run.history().equals(whole)
    assert ("&lt;b&gt;" in run._repr_html_(), "<b>" in run._repr_html_()) == (True, False)


def test_status_follows_a_run_on_a_terminal_until_it_ends(tmp_path):
    fault = {"event": "fault", "time": START, "cause": "[red]rank 1\x1b]0;title\x07"}
    folder = Location.of(run_folder(tmp_path / "run", [record(n) for n in range(1, 10)], [fault]))
    left = {"seconds_left": 3 * 3600, "updated": time.time() - 3601}
    (folder / "run.json").write_json({"version": 1, "state": "running", "iterations": 609} | left)
    (reader, terminal), shown = pty.openpty(), b""
    with RunLock(folder):
        command = [sys.executable, "-m", "packtrain", "status", str(folder)]
        process = subprocess.Popen(command, stdout=terminal, env=os.environ | {"TERM": "xterm", "COLUMNS": "120"})
        os.close(terminal)
        while b"rank 1" not in shown:
            shown += os.read(reader, 1 << 16)
        with open(f"{folder}/metrics.jsonl", "a") as file:
            file.write(json.dumps(record(10)) + "\n")
        (folder / "run.json").write_json({"version": 1, "state": "stopped", "iteration": 10, "iterations": 609})
    while b"stopped at iteration 10 of 609" not in shown:
        shown += os.read(reader, 1 << 16)
    assert process.wait(30) == 0
    for text in (
        "running at iteration 9 of 609",
        "time left   1:59:",
        " at 0.1 s an iteration",
        "3.0000",
        "DP2 = 2 ranks",
        "5,120",
        "[red]rank 1",
    ):
        assert text.encode() in shown
    assert b"\x1b]0;" not in shown
