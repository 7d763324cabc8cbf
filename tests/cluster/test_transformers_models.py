"""Models with Transformers' own layers, through faults on a cluster."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from packtrain import Recipe, Run
from packtrain.metrics.log import Log
from packtrain.tools.verify import verify
from tests.support.cluster import kill
from tests.support.other_models import SMALL, THIS_YEARS

pytestmark = [pytest.mark.cluster, pytest.mark.slow]


@pytest.mark.parametrize(
    "name", [name if name == "nemotron_h" else pytest.param(name, marks=pytest.mark.soak) for name in THIS_YEARS]
)
def test_it_keeps_its_curve_through_a_lost_node_and_on_fewer_replicas(
    cluster, start, endless, assert_undisturbed, name
):
    recipe = endless(model__config=SMALL[name], parallel={"data": [1, 3], "zero": 3}, checkpoint__snapshot_budget=1)
    run = start(recipe, cluster)
    run.advance(3, dp=3)
    nodes = [rank["node"] for rank in run.ranks()]
    cluster.kill(min(nodes, key=nodes.count))
    run.advance(3, dp=2)
    assert run.events("layout")[-1]["source"] == "snapshot"
    assert_undisturbed(recipe, run.stop())


@pytest.mark.hub
@pytest.mark.soak
def test_distilgpt2_learns_on_two_replicas_through_a_kill_and_its_export_generates(cluster, start, tmp_path):
    model = {
        "source": "distilbert/distilgpt2",
        "config": dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0),
    }
    settings = {"model": model, "parallel": {"data": 2}, "batch": {"global_size": 4}, "run.dir": tmp_path / "run"}
    settings |= {"data.seq_len": 64, "data.validation": 0.02, "optim.lr": 1e-4, "checkpoint.every": 0}
    settings |= {"train": {"iterations": 16, "validate_every": 4, "validate_samples": 8}}
    driver = start(Recipe.load("quickstart", settings | {"checkpoint.snapshot_budget": 1}), cluster)
    driver.until(lambda: len(driver.metrics()) >= 6, "six iterations")
    kill(driver.ranks()[1]["pid"])
    assert (driver.wait(), len(driver.events("fault"))) == (0, 1)
    losses = [record["validation_loss"] for record in driver.metrics() if "validation_loss" in record]
    assert losses == sorted(losses, reverse=True) and len(losses) == 4

    out = Run(tmp_path / "run").export(tmp_path / "out")
    tokenizer, exported = AutoTokenizer.from_pretrained(out), AutoModelForCausalLM.from_pretrained(out)
    with torch.no_grad():
        ids = exported.generate(**tokenizer("Once upon a", return_tensors="pt"), max_new_tokens=12, do_sample=False)
    print(losses, text := tokenizer.decode(ids[0]))
    assert text.startswith("Once upon a time")


@pytest.mark.soak
def test_verify_shrinks_a_model_of_ones_own_and_passes_it(connected, tmp_path):
    model = {"preset": "smollm2-135m", "code": "squared_relu", "config": {"model_type": "squared_relu_llama"}}
    model["config"]["num_hidden_layers"] = 2
    settings = {"model": model, "parallel": {"data": 2, "zero": 3}, "run.dir": tmp_path}
    result = verify(Recipe.load("quickstart", settings), Log(quiet=True), iterations=2, shrink=True)
    assert (result["ok"], result["layout"]) == (True, "TP1 x PP1 x DP2")
