"""Exact runs through real faults, a node that computes wrongly, and `verify`."""

import json
import os
import subprocess
import sys

import pytest

from packtrain import Run
from packtrain.cli.tools_text import comparison
from packtrain.tools.compare.command import compare
from tests.support.cluster import kill

pytestmark = [pytest.mark.cluster, pytest.mark.slow]
EXACT = {"train__exact": True, "train__precision": "bf16", "train__digest_every": 10, "batch__global_size": 13}
MARKED = {"MARKED_NODE": "1"}
WRONG = "multiplies_wrongly_on_a_marked_node"


@pytest.fixture
def assert_the_same_bits(bare, tmp_path):
    def check(recipe, run):
        records, last = run.metrics(), run.folder.checkpoints.iterations()[-1]
        alone = {"train.iterations": last, "parallel": {}, "run.dir": tmp_path / "alone", "checkpoint.every": 0}
        expected = bare.train(recipe.override(alone))
        for key in ("loss", "grad_norm"):
            assert [record[key] for record in records] == expected[key]
        assert run.folder.checkpoints.open(last).state_digest == expected.checkpoints[last].state_digest

    return check


@pytest.mark.soak
def test_200_iterations_in_bf16_through_resizes_and_kills_have_the_bits_of_one_replica(
    cluster, start, endless, assert_the_same_bits
):
    cluster.add(1)
    recipe = endless(**EXACT, parallel__data=[1, 2], checkpoint={"every": 50, "snapshot_budget": 1})
    run = start(recipe, cluster)
    run.advance(5, dp=2)
    Run(recipe.run.dir).resize(5)
    run.advance(5, dp=5)
    kill(run.ranks()[1]["pid"])
    run.event("resumed", run.event("fault")["time"])
    run.advance(5, dp=5)
    nodes = [rank["node"] for rank in run.ranks()]
    cluster.kill(max(nodes, key=nodes.count))
    run.advance(5, dp=3)
    run.until(lambda: len(run.metrics()) >= 200, "200 iterations")
    run.stop()
    assert not run.events("bits_changed")
    assert_the_same_bits(recipe, run)


def test_a_node_that_computes_wrongly_is_named_and_leaves_no_trace_and_verify_replays_the_run(
    cluster, start, make_recipe, assert_the_same_bits, tmp_path
):
    (bad,) = cluster.add(1, environment=MARKED)
    settings = {"optim__schedule": "constant", "train__iterations": 14, "train__cross_check_budget": 0.2}
    recipe = make_recipe(**EXACT, **settings, parallel__data=[3, 5], checkpoint={"every": 4, "keep": 9})
    run = start(recipe, cluster, WRONG)
    assert run.wait() == 0
    (fault,) = run.events("fault")
    assert (fault["kind"], fault["node"], run.event("node_set_aside")["node"]) == ("miscomputed", bad, bad)
    assert run.events("layout")[-1]["iteration"] <= 7
    assert_the_same_bits(recipe, run)

    def verify(target):
        command = [sys.executable, "-m", "packtrain", "verify", f"{recipe.run.dir}@{target}", "--json"]
        done = subprocess.run(command, env=os.environ | cluster.environment, capture_output=True, text=True)
        assert done.stdout, done.stderr
        return done.returncode, json.loads(done.stdout)

    before = run.folder.location.sizes(recursive=True)
    status, result = verify(12)
    assert (status, result["first"], result["tolerance"], result["largest_error"]) == (0, 9, 0, 0)
    assert result["replayed_digest"] == run.folder.checkpoints.open(12).state_digest
    assert run.folder.location.sizes(recursive=True) == before

    records = run.metrics()
    records[2]["loss"] *= 1 + 1e-12
    (copy := tmp_path / "copy").mkdir()
    for name in ("run.json", "recipe.yaml", "events.jsonl", "metrics.jsonl"):
        (copy / name).write_bytes((run.folder.location / name).read())
    run.folder.metrics.write("".join(json.dumps(record) + "\n" for record in records).encode())
    status, result = verify(4)
    assert (status, result["first"], result["parts_at"], result["replayed_digest"]) == (1, 1, 3, result["digest"])
    assert "part at iteration 3, in `loss`" in comparison(compare([recipe.run.dir, str(copy)], None, None, (), ()))
