"""Exact runs through real faults, a node that computes wrongly, and `verify`."""

import json
import os
import subprocess
import sys

import pytest

from packtrain import Recipe, Run
from packtrain.cli.tools_text import comparison
from packtrain.layout.ranks import Layout
from packtrain.metrics.log import Log
from packtrain.tools.compare.command import compare
from packtrain.tools.verify import verify
from tests.support.cluster import kill
from tests.support.tiny_models import ODD_QWEN_MOE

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

    def replayed(target):
        done = run_command(cluster, "verify", f"{recipe.run.dir}@{target}", "--json")
        assert done.stdout, done.stderr
        return done.returncode, json.loads(done.stdout)

    before = run.folder.location.sizes(recursive=True)
    status, result = replayed(12)
    assert (status, result["first"], result["tolerance"], result["largest_error"]) == (0, 9, 0, 0)
    assert result["replayed_digest"] == run.folder.checkpoints.open(12).state_digest
    assert run.folder.location.sizes(recursive=True) == before

    records = run.metrics()
    records[2]["loss"] *= 1 + 1e-12
    (copy := tmp_path / "copy").mkdir()
    for name in ("run.json", "recipe.yaml", "events.jsonl", "metrics.jsonl"):
        (copy / name).write_bytes((run.folder.location / name).read())
    run.folder.metrics.write("".join(json.dumps(record) + "\n" for record in records).encode())
    status, result = replayed(4)
    assert (status, result["first"], result["parts_at"], result["replayed_digest"]) == (1, 1, 3, result["digest"])
    assert "part at iteration 3, in `loss`" in comparison(compare([recipe.run.dir, str(copy)], None, None, (), ()))


def run_command(cluster, *arguments):
    command = [sys.executable, "-m", "packtrain", *arguments]
    return subprocess.run(command, env=os.environ | cluster.environment, capture_output=True, text=True)


@pytest.mark.soak
def test_150_iterations_through_every_axis_and_a_lost_node_have_the_digests_of_one_rank(
    cluster, start, make_recipe, bare, tmp_path
):
    """The sizes are prime: 7 heads, 5 experts of 23 columns, 263 tokens, and 13 samples of 37 tokens."""
    cluster.add(2)
    model = ODD_QWEN_MOE | {"hidden_size": 53, "num_attention_heads": 7, "num_key_value_heads": 1, "head_dim": 6}
    settings = EXACT | {"train__iterations": 150, "train__digest_every": 1, "train__exact_tensor": 4}
    settings |= {
        "model__config": model | {"tie_word_embeddings": True},
        "moe__balance": "global",
        "batch__micro_size": 7,
        "checkpoint__every": 90,
    }
    plain = {"tensor": 1, "pipeline": 1, "data": 1, "expert": 1, "zero": 1, "sequence": False, "schedule": "auto"}
    layouts = {
        21: ({"pipeline": 2, "zero": 0}, "selective"),
        41: ({"pipeline": 2, "schedule": "1f1b", "tensor": 2}, "none"),
        61: ({"data": 2, "expert": 2, "zero": 3}, "full"),
        81: ({"data": [1, 3], "tensor": 2, "zero": 2}, "none"),
        131: ({"data": 2, "zero": 3}, "selective"),
    }
    phases = [
        {"start": start, "set": {"parallel": plain | layout, "memory.recompute": recompute}}
        for start, (layout, recompute) in layouts.items()
    ]
    recipe = make_recipe(**settings, parallel={"tensor": 2, "sequence": True}, phases=phases)
    run = start(recipe, cluster)
    # The kill would undo the three replicas' iterations unless they are saved.
    run.until(lambda: any(event["iteration"] == 90 for event in run.events("checkpoint")), "checkpoint 90", 900)
    cluster.kill(run.ranks()[-1]["node"])
    assert run.wait(900) == 0
    assert run.events("fault") and not run.events("bits_changed")
    records = run.metrics()
    assert len({str(Layout.of_record(record)) for record in records}) == 7

    expected = bare.train(recipe.override({"parallel": {}, "phases": [], "run.dir": tmp_path / "alone"}))
    for key in ("digest", "loss", "grad_norm"):
        assert [record[key] for record in records] == expected[key]
    assert len(set(expected["digest"])) == 150

    # The iterations that ZeRO-3 has trained are replayed on one rank, and then at another layout.
    for overrides, layout in (
        ((), "TP1 x PP1 x DP1"),
        (("parallel.data=2", "parallel.expert=2"), "TP1 x PP1 x DP2 (EP2)"),
    ):
        done = run_command(cluster, "verify", f"{recipe.run.dir}@133", *overrides, "--json")
        assert done.returncode == 0, done.stderr
        result = json.loads(done.stdout)
        assert (result["layout"], result["tolerance"], result["replayed_digest"]) == (layout, 0, records[132]["digest"])


@pytest.mark.soak
def test_the_two_llama_2_recipes_are_identical_when_shrunk_and_exact(start, corpus, tmp_path):
    small = {"hidden_size": 64, "intermediate_size": 172, "num_hidden_layers": 2, "vocab_size": 263, "head_dim": 2}
    settings = {"model.config": small, "data": {"sources": [corpus], "seq_len": 37}, "train.device": "cpu"}
    settings |= {"batch": {"global_size": 11, "micro_size": 1}, "train.iterations": 5, "train.precision": "bf16"}
    settings |= {"train.exact": True, "train.exact_tensor": 4, "train.digest_every": 1}
    folders = []
    for name in ("llama2-7b-tp4-dp2", "llama2-7b-tp1-dp8"):
        folders.append(str(tmp_path / name))
        assert start(Recipe.load(name).override(settings | {"run.dir": folders[-1]})).wait(900) == 0
    assert "have the same bits through iteration 5" in comparison(compare(folders, None, None, (), ()))


@pytest.mark.soak
def test_verify_holds_an_exact_recipe_to_the_bits_of_one_rank(connected, make_recipe):
    recipe = make_recipe(train__exact=True, parallel={"tensor": 2, "sequence": True, "data": 2, "zero": 3})
    result = verify(recipe, Log(quiet=True), iterations=2)
    assert (result["ok"], result["to_the_bit"], set(result["largest"].values())) == (True, True, {0.0})
