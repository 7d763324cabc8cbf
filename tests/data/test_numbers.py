"""The numbers that an objective reads from a file's records."""

import numpy as np
import pytest

from packtrain import InputError
from packtrain.data.prepare import prepare_data
from packtrain.data.report import describe_batch
from tests.support.containers import CONTAINERS, save
from tests.support.prepared_data import epoch

ROLLOUTS = [
    {"input_ids": [5, 6, 7, 8], "loss_mask": [0, 0, 1, 1], "Reward": 0.5, "logprobs": [None, None, -1.5, -2.25]},
    {"input_ids": [9, 10, 11], "loss_mask": [0, 1, 1], "Reward": -2.0, "logprobs": [0.0, -3.0, -1e-7]},
]


@pytest.fixture
def prepared(make_recipe, tmp_path):
    def prepared(records, container="jsonl", fields=("reward", "logprobs"), pairs=False, **more):
        recipe = make_recipe(data__sources=[save(records, container, tmp_path)], **more)
        return prepare_data(recipe, 263, pairs=pairs, fields=fields)

    return prepared


def by_target(data):
    rows = epoch(data)
    trained = rows.labels != -100
    return sorted(zip(rows.labels[trained].tolist(), *rows.numbers[trained].T.tolist(), strict=True))


@pytest.mark.parametrize("container", CONTAINERS)
def test_each_trained_token_gets_its_own_and_its_records(prepared, container):
    data = prepared(ROLLOUTS, container)
    assert by_target(data) == [(7, 0.5, -1.5), (8, 0.5, -2.25), (10, -2, -3), (11, -2, float(np.float32(-1e-7)))]
    assert "(4 tokens, reward 0.5, logprobs -2.25 to -1.5)" in "".join(describe_batch(data, [epoch(data)]))
    assert data.report["sources"][0]["unused_fields"] == []


def test_they_follow_their_tokens_across_samples_and_are_a_part_of_the_documents(prepared):
    records = [
        {"input_ids": list(range(n, n + 50)), "x": [each / 4 for each in range(n, n + 50)]} for n in (0, 60, 120)
    ]
    data = prepared(records, fields=("x",))
    assert by_target(data) == [(each, each / 4) for record in records for each in record["input_ids"][1:]]
    records[0]["x"][7] = 0
    assert prepared(records, fields=("x",)).digests != data.digests


def test_a_pair_that_is_cut_keeps_its_number(prepared):
    pairs = [{"prompt": "p", "chosen": "a" * 30 * n, "rejected": "b" * 9, "margin": n} for n in (1, 2)]
    data = prepared(
        pairs,
        fields=("margin",),
        pairs=True,
        data__seq_len=64,
        data__overlong="truncate",
        data__chat_template="{{ messages | map(attribute='content') | join }}",
    )
    assert {margin for target, margin in by_target(data) if target == ord("b")} == {1, 2}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"Reward": None}, "line 2: the field reward, which the objective reads, is missing"),
        ({"Reward": "1,5"}, "line 2: the field Reward holds 1,5; make it a number"),
        ({"Reward": 1e39}, "line 2: the field Reward is 1e.39; make it a finite number"),
        ({"logprobs": [-3.0, -1.0]}, "line 2: the field logprobs has 2 values for 3 token ids"),
        ({"logprobs": [0, None, 0]}, "line 2: the field logprobs is nan at token 1, which is trained"),
        ({"logprobs": [[0], [0], [0]]}, "line 2: the field logprobs holds"),
    ],
)
def test_a_bad_one_is_named_with_its_line(prepared, change, message):
    with pytest.raises(InputError, match=message):
        prepared([ROLLOUTS[0], ROLLOUTS[1] | change])


def test_an_objective_that_reads_none_refuses_a_reward(prepared):
    with pytest.raises(InputError, match=r"the field Reward belongs to a rollout.*objective\.kind: policy"):
        prepared(ROLLOUTS, fields=())
