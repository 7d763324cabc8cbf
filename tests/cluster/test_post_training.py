import json

import pytest

from packtrain import Run
from tests.support.cluster import kill

pytestmark = pytest.mark.cluster


@pytest.mark.soak
def test_dpo_in_four_bits_keeps_its_curve_through_a_node_lost_while_scoring_and_one_while_training(
    cluster, start, endless, odd_llama, preferences, assert_undisturbed
):
    cluster.add(2)
    recipe = endless(
        model={"source": odd_llama, "tokenizer": "bytes", "quantize": "nf4"},
        lora={"rank": 3},
        objective="dpo",
        data={"sources": preferences, "seq_len": 90},
        parallel={"tensor": 2, "data": [1, 3]},
        checkpoint__snapshot_budget=1,
    )
    run = start(recipe, cluster, "scores_slowly")
    stored = run.until(lambda: [each for each in run.events("reference") if each["done"]], "stored scores")[0]
    cluster.kill(run.ranks()[-1]["node"])
    run.advance(3, dp=2)
    again = run.events("reference", run.event("fault")["time"])
    assert stored["done"] <= again[0]["done"] < again[-1]["done"] == stored["total"]
    cluster.kill(run.ranks()[0]["node"])
    run.advance(3, dp=1)
    kill(run.ranks()[0]["pid"])
    run.until(lambda: len(run.events("fault")) == 3, "the third fault")
    run.advance(3)
    assert (run.events("reference")[-1], run.events("layout")[-1]["source"]) == (again[-1], "snapshot")
    assert_undisturbed(recipe, run.stop())


@pytest.mark.slow
def test_patience_finishes_a_reward_model_that_keeps_its_best_checkpoint(
    cluster, start, make_recipe, odd_llama, preferences, tmp_path
):
    """The validation pairs are the training pairs swapped, so the first validation stays the best."""
    pairs = [json.loads(line) for line in preferences.read_text().splitlines()]
    swapped = [each | {"chosen": each["rejected"], "rejected": each["chosen"]} for each in pairs]
    (tmp_path / "swapped.json").write_text(json.dumps(swapped))
    recipe = make_recipe(
        model={"source": odd_llama, "tokenizer": "bytes"},
        objective="reward",
        data={"sources": preferences, "validation": [tmp_path / "swapped.json"], "seq_len": 211},
        optim__lr=3e-4,
        train={"iterations": 90, "validate_every": "epoch", "patience": 2, "device": "cpu"},
        checkpoint={"every": 1, "keep": 1},
    )
    cluster.add(1)
    driver = start(recipe, cluster)
    assert driver.wait() == 0
    run = Run(recipe.run.dir)
    validated = [record["iteration"] for record in run.metrics() if "validation_loss" in record]
    assert (run.status()["state"], len(validated), len(run.metrics())) == ("finished", 3, validated[-1])
    assert (run.checkpoints(), len(driver.events("early_stop"))) == (validated[::2], 1)
    assert (start(recipe, cluster).wait(), len(run.metrics())) == (0, validated[-1])
    card = (run.export(tmp_path / "export") / "README.md").read_text()
    assert ("validation_reward_accuracy" in card, str(tmp_path.parent) in card) == (True, False)
