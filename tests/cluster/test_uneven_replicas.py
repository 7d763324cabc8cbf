"""The driver deals a Trainer's steps by the speeds that the ranks have measured."""

import functools

import pytest

from packtrain import Trainer
from packtrain.driver.training import run_training
from tests.support import reference
from tests.support.rollouts import PlainLoop, assert_agrees, assert_scores, plain_scores, rollouts

pytestmark = [pytest.mark.cluster, pytest.mark.slow]


def test_a_slow_replica_gets_less_of_each_step(connected, recipe, monkeypatch):
    entry = "tests.support.entries:last_replica_at_a_third_of_the_speed"
    monkeypatch.setattr("packtrain.sdk.trainer.run_training", functools.partial(run_training, entry=entry))
    recipe = recipe.override({"parallel.data": 2})
    plain, shares = PlainLoop(reference.load(recipe.model.source), recipe), []
    with Trainer(recipe) as trainer:
        for rows in (rollouts(seed, 13) for seed in range(9)):
            record = trainer.step(rows)
            assert_agrees(record, plain.step(rows, record["lr"]))
            fast, slow = (each["tokens_per_s"] * each["iteration_ms"] for each in record["ranks"])
            shares.append(slow / (fast + slow))
        assert_scores(trainer.score(rows), plain_scores(plain.model, rows))
    assert shares[-1] < 0.4 < shares[0]
