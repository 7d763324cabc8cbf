"""`RUN@best` is the best of all validations that were taken on the same data."""

import json

import pytest

from packtrain import InputError
from packtrain.checkpoint.references import Reference
from packtrain.checkpoint.retention import CheckpointScore, best_of, to_keep
from packtrain.recipe.running import Checkpoint


@pytest.fixture
def overfitting(make_recipe, tmp_path):
    """The validation loss falls at first, and rises once the model knows the training text by heart."""
    for name, text in (("train", "abcd" * 9), ("held", "dcba" * 9)):
        (tmp_path / f"{name}.jsonl").write_text(json.dumps({"text": text}))
    data = {"sources": [tmp_path / "train.jsonl"], "validation": [tmp_path / "held.jsonl"], "seq_len": 37}
    train = {"iterations": 14, "validate_every": 1, "device": "cpu"}
    return make_recipe(data=data, train=train, optim={"lr": 0.01, "schedule": "constant"}, batch={"global_size": 1})


def lowest(result):
    return min(result.records, key=lambda record: record["validation_loss"])["iteration"]


def test_by_default_the_best_validation_has_a_checkpoint_that_is_kept(bare, overfitting):
    result, run = bare.run(overfitting)
    assert Reference.of(f"{run.dir}@best").open().iteration == lowest(result) < 14
    scores = {n: CheckpointScore.of(each.state.progress, None) for n, each in result.checkpoints.items()}
    assert to_keep(sorted(scores), scores, Checkpoint(keep=1)) == {lowest(result), 14}


def test_a_best_without_a_checkpoint_is_refused_and_not_replaced_by_the_last(bare, overfitting):
    result, run = bare.run(overfitting.override({"checkpoint.keep_best": 0}))
    with pytest.raises(InputError, match=f"the best validation was at iteration {lowest(result)}, whose checkpoint"):
        Reference.of(f"{run.dir}@best").open()


def test_scores_from_before_a_task_file_changed_are_not_compared_with_later_ones(bare, make_recipe, tmp_path):
    def task(right):
        (path := tmp_path / "quiz.jsonl").write_text(
            json.dumps({"prompt": "1", "choices": ["a", "Q" * 9], "answer": right})
        )
        return [path]

    recipe = make_recipe(evaluation__tasks=task(0), checkpoint__best_by="quiz", train__validate_every=1)
    first = bare.train(recipe.override({"train.iterations": 2}))
    task(1)
    later, run = bare.run(recipe.override({"train.iterations": 4}), first.checkpoints[2])
    assert [record["tasks"]["quiz"]["accuracy"] for record in (*first.records, *later.records)] == [1, 1, 0, 0]
    assert Reference.of(f"{run.dir}@best").open().iteration == 3


def test_the_best_of_each_version_of_the_data_is_kept():
    scores = {
        1: CheckpointScore(2.0),
        2: CheckpointScore(1.0, "old"),
        3: CheckpointScore(3.0, "old"),
        4: CheckpointScore(5.0, "new"),
        5: CheckpointScore(6.0, "new"),
    }
    assert (to_keep([*scores, 6], scores, Checkpoint(keep=1)), best_of(scores)) == ({2, 4, 6}, 4)
