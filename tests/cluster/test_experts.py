"""Expert parallelism through faults and resizes on a cluster."""

import pytest

from packtrain import InputError, Recipe, Run
from packtrain.metrics.log import Log
from packtrain.tools.verify import verify
from tests.support.tiny_models import MODELS

pytestmark = [pytest.mark.cluster, pytest.mark.slow]


@pytest.mark.parametrize("exact", [True, pytest.param(False, marks=pytest.mark.soak)])
def test_a_run_keeps_its_curve_when_a_node_is_killed_and_another_is_added(
    cluster, start, endless, bare, tmp_path, exact
):
    settings = {"moe": {"balance": "global", "balance_weight": 0.03}, "checkpoint__snapshot_budget": 1}
    settings |= {"train__exact": exact, "train__precision": "bf16" if exact else "fp32"}
    recipe = endless(model__config=MODELS["qwen3_moe"], parallel={"data": [2, 5], "expert": 2}, **settings)
    run = start(recipe, cluster)
    run.advance(3, dp=4)
    nodes = [rank["node"] for rank in run.ranks()]
    assert nodes[0] == nodes[1] != nodes[2] == nodes[3]
    with pytest.raises(InputError, match="multiples of that; use 4"):
        Run(recipe.run.dir).resize(3)
    cluster.kill(nodes[0])
    run.advance(3, dp=2)
    assert run.events("layout")[-1]["source"] == "snapshot"
    cluster.add(2)
    run.advance(3, dp=4)
    records = run.stop()

    undisturbed = {"parallel": {"data": 2, "expert": 2} if exact else {}, "run.dir": tmp_path / "undisturbed"}
    expected = bare.train(recipe.override(undisturbed | {"train.iterations": len(records), "checkpoint.every": 0}))
    for key in ("loss", "grad_norm", "balance_loss"):
        assert [record[key] for record in records] == (
            expected[key] if exact else pytest.approx(expected[key], rel=1e-4)
        )
    if exact:
        assert run.folder.checkpoints.open(len(records)).state_digest == expected.records[-1]["digest"]
    assert not run.events("bits_changed")


@pytest.mark.soak
def test_verify_shrinks_qwen3_30b_and_passes_it(connected, tmp_path):
    settings = {"parallel": {"data": 2, "expert": 2}, "train.device": "cpu", "run.dir": tmp_path, "data.seq_len": 64}
    result = verify(Recipe.load("qwen3-30b-a3b", settings), Log(quiet=True), iterations=2)
    assert (result["ok"], result["shrunken"], result["layout"]) == (True, True, "TP1 x PP1 x DP2 (EP2)")
