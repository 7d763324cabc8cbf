"""Phases, skips, spikes and the loss by source, on real ranks."""

import pytest
import torch

from packtrain.data.order.samples import Samples
from tests.support import reference
from tests.support.poison import poisoned


def test_phases_and_each_sources_loss_match_plain_torch(bare, make_recipe, odd_llama, corpus, tmp_path):
    (late := tmp_path / "late.txt").write_text("".join(f"{n} squared is {n * n}\n" for n in range(200)))
    optim = {"optim.lr": 1e-2, "optim.betas": [0.5, 0.8], "optim.weight_decay": 0.5, "optim.clip": 2}
    recipe = make_recipe(
        model={"source": odd_llama, "tokenizer": "bytes"},
        data={"sources": [{"path": corpus, "name": "<words>"}], "seq_len": 37, "validation": 0.05, "skip": [[6, 6]]},
        parallel={"tensor": 2, "pipeline": 2, "data": 2, "sequence": True},
        phases=[
            {"start": 3, "set": {"batch.global_size": 1, "data.seq_len": 53}},
            {"start": 5, "set": {"batch.global_size": 5, "data.sources.1": {"path": late, "name": "late"}, **optim}},
        ],
    )
    result, model = bare.train(recipe), reference.load(odd_llama)
    plan = result.prepared.data.plan
    samples, adam = Samples(plan, result.prepared.data.root), reference.adamw(list(model.parameters()), recipe.optim)

    def by_source(rows):
        chosen = {name: [n for n, each in enumerate(rows.names) if each == name] for name in set(rows.names)}
        arrays = rows.input_ids, rows.labels, rows.position_ids
        return {name: reference.summed_loss(model, *(each[at] for each in arrays)) for name, at in chosen.items()}

    for iteration, record in enumerate(result.records, 1):
        if iteration == 6:
            assert (record["skip_cause"], record["loss"], record["tokens"]) == ("data.skip", None, 0)
            continue
        now, sums = recipe.at(iteration).optim, by_source(samples.train(plan.phase(iteration).samples(iteration)))
        (loss := sum(total for total, _ in sums.values()) / sum(count for _, count in sums.values())).backward()
        for group, decay in zip(adam.param_groups, (now.weight_decay, 0), strict=True):
            group.update(betas=now.betas, weight_decay=decay)
        expected = loss.item(), reference.step(adam, now, record["lr"])
        assert (record["loss"], record["grad_norm"]) == pytest.approx(expected, rel=1e-4)
        losses = {name: each["loss"] for name, each in record["sources"].items() if each["tokens"]}
        assert losses == pytest.approx({name: total.item() / count for name, (total, count) in sums.items()}, rel=1e-4)
        assert sum(each["tokens"] for each in record["sources"].values()) == record["tokens"]
    held_out = by_source(samples.validation(range(plan.phase(8).validation_samples), plan.phase(8)))
    losses = {name: each["validation_loss"] for name, each in record["sources"].items()}
    assert losses == pytest.approx({name: total.item() / count for name, (total, count) in held_out.items()}, rel=1e-4)
    assert result["consumed_samples"] == [7, 14, 15, 16, 21, 26, 31, 36]
    torch.testing.assert_close(result.weights, dict(model.named_parameters()), rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_a_poisoned_batch_is_skipped_alike_at_two_layouts_and_after_a_resume(bare, make_recipe, tmp_path):
    recipe = poisoned(make_recipe(train__iterations=50, train__skip_spikes=True, checkpoint__every=38), 41, tmp_path)
    alone = bare.train(recipe)
    resumed = bare.train(
        recipe.override({"parallel": {"tensor": 2, "data": 2, "zero": 3}, "run.dir": tmp_path / "resumed"}),
        alone.checkpoints[38],
    )
    for result in (alone, resumed):
        assert {each["iteration"]: each["skip_cause"] for each in result.records if each["skipped"]} == {41: "spike"}
    assert resumed["loss"] == pytest.approx(alone["loss"][38:], rel=1e-4)
    by_hand = recipe.override({"train.skip_spikes": False, "data.skip": [[41, 41]], "run.dir": tmp_path / "skipped"})
    torch.testing.assert_close(bare.train(by_hand, alone.checkpoints[38]).weights, alone.weights, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.soak
def test_a_healthy_run_of_a_thousand_iterations_skips_nothing(bare, make_recipe):
    recipe = make_recipe(data__sources="builtin:python-docs", train__iterations=1000, train__skip_spikes=True)
    result = bare.train(recipe.override({"batch": {"global_size": 4}, "optim.warmup": 20}))
    assert (result["skipped_iterations"][-1], result["loss"][-1] < 0.5 * result["loss"][0]) == (0, True)
