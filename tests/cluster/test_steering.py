"""Steered runs on a real cluster."""

import json
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from packtrain import Recipe, Run
from packtrain.runs.folder import RunFolder
from packtrain.storage.location import Location
from packtrain.tools.report.run_data import load
from tests.support.cluster import kill
from tests.support.poison import poisoned

pytestmark = pytest.mark.cluster


def packtrain(*arguments):
    command = [sys.executable, "-m", "packtrain", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def files_of(folder):
    return {path: path.stat().st_mtime_ns for path in Path(folder).rglob("*")}


@pytest.mark.slow
def test_a_change_gives_the_same_losses_planned_by_hand_as_a_branch_and_replayed(
    cluster, start, bare, make_recipe, corpus, tmp_path
):
    (other := tmp_path / "other.txt").write_text("".join(f"{n} squared is {n * n}\n" for n in range(400)))
    sources = [{"path": corpus, "weight": 3, "name": "words"}, {"path": other, "weight": 1, "name": "squares"}]
    change = {"data.sources.0.weight": 1, "data.sources.1.weight": 2, "batch.global_size": 11}
    base = make_recipe(data__sources=sources, train__iterations=12, checkpoint={"every": 0, "keep": 1, "keep_every": 5})

    planned = base.override({"phases": [{"start": 6, "set": change}], "run.dir": tmp_path / "planned"})
    run = start(planned.override({"parallel": {"tensor": 2, "data": 2}}), cluster, "dies_in_6")
    assert (run.wait(), [each["iteration"] for each in run.events("fault")]) == (0, [6])
    assert (run.folder.checkpoints.iterations(), [each["iteration"] for each in run.events("phase")]) == (
        [5, 10, 12],
        [6],
    )
    expected = [record["loss"] for record in run.metrics()]

    run = start(base, cluster, "waits_for_a_stop_in_5")
    run.until(lambda: len(run.metrics()) == 4, "four iterations")
    assert len(run.stop()) == 5
    changed, before = base.override(change), files_of(base.run.dir)

    branch = changed.override(
        {"run": {"dir": tmp_path / "branch", "from": f"{base.run.dir}@5"}, "parallel.pipeline": 2}
    )
    run = start(branch, cluster)
    kill(run.event("layout") and run.process.pid)  # before it has a checkpoint of its own
    run.wait()
    run = start(branch, cluster)
    assert (run.wait(), files_of(base.run.dir), run.events("records_missing")) == (0, before, [])
    assert [record["loss"] for record in run.metrics()] == pytest.approx(expected[5:], rel=1e-4)

    assert start(changed, cluster).wait() == 2
    run = start(changed.override({"parallel": {"data": 3, "zero": 3}}), cluster, arguments=["--accept-changes"])
    assert (run.wait(), start(changed, cluster).wait()) == (0, 0)
    assert [record["loss"] for record in run.metrics()] == pytest.approx(expected, rel=1e-4)
    replay = Recipe.load(base.run.dir, {"parallel": {"tensor": 3}, "run.dir": tmp_path / "replay"})
    assert bare.train(replay)["loss"] == pytest.approx(expected, rel=1e-4)

    tokens = sum(record["tokens"] for record in run.metrics()[:5])
    shutil.rmtree(base.run.dir)
    assert (start(branch, cluster).wait(), Run(branch.run.dir).checkpoints()) == (0, [5, 10, 12])
    page = load(RunFolder(Location.of(branch.run.dir)))
    assert (page.marks[0].kind, page.marks[0].iteration, page.marks[0].tokens) == ("branch", 5, tokens)
    assert (list(page.parts["sources"]), "iterations without a record" in page.summary) == (["words", "squares"], False)


@pytest.mark.slow
def test_a_live_run_goes_back_past_a_spike_and_equals_one_that_skipped_it(cluster, start, bare, make_recipe, tmp_path):
    options = {"optim__schedule": "constant", "train__skip_spikes": True, "checkpoint": {"every": 0, "keep_every": 38}}
    recipe = poisoned(make_recipe(train__iterations=50, **options), 41, tmp_path).override(
        {"train.iterations": 100_000}
    )
    run = start(recipe, cluster)
    command = shlex.split(run.event("spike", iteration=41)["command"])
    assert min(map(min, json.loads(packtrain(*command[1:], "--json"))["input_ids"])) >= 100
    packtrain("rollback", recipe.run.dir, 38, "--skip", "40-41")
    run.until(lambda: len(run.metrics()) >= 50, "the iterations after the rollback")
    records = run.stop()[:50]
    from_the_start = {"data.skip": [[40, 41]], "train.iterations": 50, "run.dir": tmp_path / "calm", "parallel.data": 2}
    expected = bare.train(recipe.override(from_the_start))["loss"]
    assert [each["loss"] for each in records] == [each and pytest.approx(each, rel=1e-4) for each in expected]
    assert (Run(recipe.run.dir).recipe.data.skip, run.events("fault")) == (((40, 41),), [])
    assert '"spike"' in (Path(recipe.run.dir) / "rolled-back/1/metrics.jsonl").read_text()


@pytest.mark.slow
def test_two_rollbacks_at_once_both_have_their_skips(cluster, start, endless):
    recipe = endless(checkpoint={"every": 0, "keep_every": 5})
    driver = start(recipe, cluster)
    driver.event("checkpoint")
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda skip: Run(recipe.run.dir).rollback(5, skip=[skip]), [[6, 6], [8, 9]]))
    assert sorted(event["skip"] for event in driver.events("rollback")) == [[[6, 6]], [[8, 9]]]
    driver.until(lambda: len(driver.metrics()) >= 10, "the iterations after the rollbacks")
    assert [record["iteration"] for record in driver.stop() if record["skipped"]] == [6, 8, 9]
