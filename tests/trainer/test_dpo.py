"""DPO against plain torch and against TRL, and objectives of the user's own."""

import copy
import json
from pathlib import Path

import pytest

from packtrain import InputError, RunError
from packtrain.data.order.samples import Samples
from packtrain.metrics.log import Log, iteration_line
from packtrain.node.messages import Scored
from packtrain.preparation.prepared_run import PreparedRun
from packtrain.recipe.paths import shipped_folder
from tests.support import reference
from tests.support.plain_dpo import dpo, scores, slic
from tests.support.prepared_data import batches

KEYS = "loss", "grad_norm", "reward_margin", "chosen_reward", "rejected_reward"


@pytest.fixture(scope="module")
def recipe(make_recipe, odd_llama, preferences):
    base = {
        "model": {"source": odd_llama, "tokenizer": "bytes"},
        "objective": {"kind": "dpo", "beta": 0.3},
        "data": {"sources": [{"path": preferences, "name": "sums"}], "seq_len": 211, "validation": 0.15},
        "batch": {"global_size": 3, "micro_size": 2},
        "optim__lr": 1e-4,
        "checkpoint__every": 4,
    }
    return lambda **more: make_recipe(**base | more)


@pytest.fixture(scope="module")
def whole(bare, recipe):
    return bare.train(recipe(parallel={"tensor": 2, "pipeline": 2, "data": 2, "sequence": True}))


def test_it_trains_and_validates_as_plain_torch_does(whole, odd_llama):
    model, optim, data = reference.load(odd_llama), whole.prepared.recipe.optim, whole.prepared.data
    initial, adam = copy.deepcopy(model), reference.adamw(list(model.parameters()), optim)
    for record, rows in zip(whole.records, batches(whole), strict=True):
        loss, *rewards = dpo(model, initial, rows)
        loss.backward()
        expected = [loss.item(), reference.step(adam, optim, record["lr"]), *(each.mean().item() for each in rewards)]
        assert [record[key] for key in KEYS] == pytest.approx(expected, rel=1e-4, abs=1e-5)
        assert (record["pairs"], record["sources"]["sums"]["loss"]) == (len(rewards[0]), pytest.approx(record["loss"]))
    assert len(set(whole["pairs"])) > 1
    held_out = Samples(data.plan, data.root).validation(range(data.plan.phases[0].validation_samples))
    loss, margin, *_ = dpo(model, initial, held_out)
    found = [record[f"validation_{key}"] for key in ("loss", "reward_margin", "reward_accuracy", "pairs")]
    assert found == pytest.approx(
        [loss.item(), margin.mean().item(), (margin > 0).float().mean().item(), len(margin)], rel=1e-4
    )
    assert iteration_line(record, 8).count("reward accuracy: ") == 2


@pytest.mark.parametrize(
    "parallel",
    [
        pytest.param({"tensor": 4, "zero": 0}, marks=pytest.mark.slow),
        {"data": 2, "zero": 2},
        pytest.param({"data": 3, "zero": 3}, marks=pytest.mark.slow),
    ],
)
def test_it_goes_on_at_another_layout_and_scores_the_initial_model_for_what_it_lacks(bare, recipe, whole, parallel):
    continued = bare.train(recipe(parallel=parallel, memory__recompute="full"), whole.checkpoints[4])
    for key in KEYS:
        assert continued[key] == pytest.approx(whole[key][4:], rel=1e-4, abs=1e-5)


def test_the_reference_is_scored_once_and_again_only_where_its_file_is_damaged(bare, whole):
    recipe = whole.prepared.recipe.override({"parallel": {}})
    assert not [each for each in bare.train(recipe, whole.checkpoints[4]).others if isinstance(each, Scored)]
    damaged = max(Path(recipe.run.dir).glob("reference-v1/*/*"), key=lambda path: path.stat().st_size)
    damaged.write_bytes(damaged.read_bytes()[:200] + bytes(80) + damaged.read_bytes()[280:])
    again = bare.train(recipe)
    first = next(each for each in again.others if isinstance(each, Scored))
    assert (0 < first.done < first.total, again["loss"]) == (True, pytest.approx(whole["loss"], rel=1e-4))


@pytest.mark.slow
def test_the_first_losses_are_trls(bare, recipe, odd_llama, preferences, tmp_path):
    import datasets
    from transformers import AutoTokenizer
    from trl import DPOConfig, DPOTrainer

    pairs = [json.loads(line) for line in preferences.read_text().splitlines()[:7]]
    (path := tmp_path / "seven.json").write_text(json.dumps(pairs))
    optim = {"lr": 1e-4, "schedule": "constant", "warmup": 0, "weight_decay": 0, "betas": [0.9, 0.999], "eps": 1e-6}
    ours = recipe(data={"sources": path, "seq_len": 499}, batch={}, optim=optim, train__iterations=4)
    result, run = bare.run(ours.override({"batch.global_size": 1, "parallel.tensor": 2}))
    tokenizer = AutoTokenizer.from_pretrained(Path(run.dir, "tokenizer"), pad_token="<|endoftext|>")
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    turns = [{key: [{"role": roles[key], "content": text}] for key, text in pair.items()} for pair in pairs]
    settings = DPOConfig(
        tmp_path / "trl", beta=0.3, learning_rate=1e-4, lr_scheduler_type="constant", adam_epsilon=1e-6, max_steps=4,
        per_device_train_batch_size=7, logging_steps=1, bf16=False, use_cpu=True, save_strategy="no", report_to=[],
    )  # fmt: skip
    models = reference.load(odd_llama), reference.load(odd_llama)
    trainer = DPOTrainer(*models, settings, train_dataset=datasets.Dataset.from_list(turns), processing_class=tokenizer)
    trainer.train()
    theirs = [each for each in trainer.state.log_history if "loss" in each]
    assert (result["pairs"], result["loss"][-1] < 0.9 * result["loss"][0]) == ([7] * 4, True)
    for key in ("loss", "grad_norm"):
        assert result[key] == pytest.approx([each[key] for each in theirs], rel=1e-4)


def test_the_shipped_example_trains_as_plain_torch_does_with_lora(bare, recipe, odd_llama):
    objective = {"kind": "slic:SLiC", "beta": 1.5, "options": {"margin": 0.2}, "path": shipped_folder()}
    result = bare.train(recipe(objective=objective, lora={}, parallel={"tensor": 2, "data": 2}, train__iterations=2))
    loss = slic(*scores(reference.load(odd_llama), batches(result)[0]), beta=1.5, margin=0.2).mean()
    assert (result["loss"][0], result["grad_norm"][0] > 0) == (pytest.approx(loss.item(), rel=1e-4), True)


@pytest.fixture
def own(make_recipe, tmp_path, monkeypatch, request):
    """A recipe whose objective has this body, in a module that only the current folder has."""

    def own(body):
        name = f"own_{abs(hash(request.node.name))}"
        (tmp_path / f"{name}.py").write_text(f"from packtrain import Loss\n\n\nclass Own:\n    {body}\n")
        monkeypatch.chdir(tmp_path)
        return make_recipe(objective=f"{name}:Own").anchored()

    return own


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            "def __call__(self, outputs): open('/no/such')",
            r"(?s)objective failed.*/own_\d+.py\", line 5.*no/such'\)\n.*FileNotFoundError",
        ),
        ("def __call__(self, outputs): return outputs.token_losses()", "returns packtrain.Loss"),
        ("def __call__(self, outputs): outputs.answers()", 'data = "pairs"'),
    ],
)
def test_an_error_in_the_objective_ends_the_run_with_the_users_traceback(bare, own, body, message):
    with pytest.raises(RunError, match=message) as raised:
        bare.train(own(body))
    assert "trainer/step/" not in str(raised.value)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("import nowhere", r"(?s)own_\d+.py\", line 5.*No module named 'nowhere'"),
        ("pass", "has no __call__"),
        ("metrics = ['lr']; __call__ = print", "the metric 'lr'"),
    ],
)
def test_an_objective_that_cannot_work_is_refused_before_any_rank_starts(own, body, message):
    with pytest.raises(InputError, match=message):
        PreparedRun.prepare(own(body), Log(quiet=True))
