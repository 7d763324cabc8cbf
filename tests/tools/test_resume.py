import json
from types import SimpleNamespace

from packtrain.runs.lock import RunLock
from packtrain.storage.location import Location
from packtrain.tools import resume
from tests.support.made_up import record, run_folder


def test_only_the_runs_that_were_cut_off_are_submitted(tmp_path, monkeypatch, packtrain):
    summaries = {
        "killed": {"state": "running"},
        "drained": {"state": "failed", "lost_its_head": True},
        "own-loop": {"state": "running"},
        "live": {"state": "running"},
        **{state: {"state": state} for state in ("finished", "stopped", "failed")},
    }
    for name, summary in summaries.items():
        run_folder(tmp_path / name, [record(1)], overrides={"data": {"seq_len": 8}} if name == "own-loop" else {})
        (tmp_path / name / "run.json").write_text(json.dumps(summary))
    monkeypatch.setattr(resume, "submit", lambda recipe, *_, restarts: SimpleNamespace(job_id=recipe.run.dir))
    with RunLock(Location.of(tmp_path / "live")):
        status, output, error = packtrain("resume", tmp_path, "--json")
    jobs = {run["job_id"] for run in json.loads(output) if "job_id" in run}
    assert jobs == {str(tmp_path / "killed"), str(tmp_path / "drained")}
    assert (status, "own-loop was not resumed: its steps come from a Trainer" in error) == (1, True)
