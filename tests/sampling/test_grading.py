import contextlib
import os

import psutil
import pytest

from packtrain import InputError
from packtrain.plugins.graders import exact_match, final_number, load_grader
from packtrain.sampling.grading import Failed, GraderPool
from tests.support.cluster import living

REWARD = """
import os, time

def reward(record, text):
    if text == "raises":
        raise KeyError("no such tool")
    if text == "hangs":
        time.sleep(3600)
    if text == "dies":
        os._exit(3)
    if text == "meets":
        open(f"{record['folder']}/{os.getpid()}.here", "w").close()
        while sum(name.endswith(".here") for name in os.listdir(record["folder"])) < 2:
            time.sleep(0.01)
        return os.getpid()
    return {"nan": float("nan"), "none": None}.get(text, len(text))

async def later(record, text):
    return text == "yes"

def of_one(text):
    return 0
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("reward")).joinpath("rewards_under_test.py").write_text(REWARD)
    return str(folder)


def pool_of(folder, name="reward", workers=2, timeout=60.0):
    return contextlib.closing(
        GraderPool(load_grader("rollouts.reward", f"rewards_under_test:{name}", folder), workers, timeout)
    )


def test_calls_run_at_the_same_time_in_other_processes_that_end_with_the_pool(folder, tmp_path):
    with pool_of(folder) as pool:
        pids = set(map(int, pool.grade([({"folder": str(tmp_path)}, "meets")] * 2, stops_at_a_failure=True)))
        processes = list(map(psutil.Process, pids))
    assert len(pids) == 2 and os.getpid() not in pids
    assert living(processes) == []


def test_each_failure_is_reported_and_leaves_the_other_calls_alone(folder):
    with pool_of(folder, timeout=1.0) as pool:
        texts = ["raises", "ok", "hangs", "dies", "nan", "none", "fine"]
        grades = dict(zip(texts, pool.grade([({}, text) for text in texts], stops_at_a_failure=False), strict=True))
    assert (grades["ok"], grades["fine"]) == (2.0, 4.0)
    assert f'{folder}/rewards_under_test.py", line 6' in grades["raises"].problem
    assert "KeyError: 'no such tool'" in grades["raises"].problem
    assert "within 1 s; correct it, or raise rollouts.timeout" in grades["hangs"].problem
    assert "process ended" in grades["dies"].problem
    assert "returned nan" in grades["nan"].problem and "returned None" in grades["none"].problem


def test_after_a_failure_that_stops_the_run_no_further_call_is_made(folder):
    with pool_of(folder, workers=1) as pool:
        first, second = pool.grade([({}, "raises"), ({}, "hangs")], stops_at_a_failure=True)
    assert isinstance(first, Failed) and second is None


def test_a_coroutine_function_is_awaited(folder):
    with pool_of(folder, "later", workers=1) as pool:
        assert pool.grade([({}, "yes"), ({}, "no")], stops_at_a_failure=True) == [1.0, 0.0]


@pytest.mark.parametrize(
    ("name", "message"),
    [("rewards_under_test:of_one", r"def of_one\(record, text\)"), ("no_such_module:f", "beside the recipe")],
)
def test_a_function_that_cannot_be_called_is_refused_before_the_run(folder, name, message):
    with pytest.raises(InputError, match=message):
        load_grader("rollouts.reward", name, folder)


@pytest.mark.parametrize(
    ("answer", "text", "score"),
    [
        ("She has 16 - 3 = <<16-3=13>>13.\n#### 1,300", "That makes $1300.00.", 1),
        ("#### 18", "9 * 2 = 18\n#### 18\nQuestion: 5 more", 1),
        ("#### 18", "18 at first, and then 19", 0),
        ("#### -3", "It falls to -3 degrees.", 1),
        ("#### -3", "It is 5-3", 0),
        ("#### 3", "pages 1,2,3", 1),
        (0.5, "about .50", 1),
        (0, "0", 1),
        ("7", "I do not know.", 0),
    ],
)
def test_final_number_compares_the_results_and_not_their_spelling(answer, text, score):
    assert final_number({"answer": answer}, text) == score


def test_exact_match_takes_the_answer_from_a_field_a_list_or_the_last_message():
    assert [exact_match({"Answer": "Paris"}, text) for text in (" Paris\n", "paris", "Paris.")] == [1, 0, 0]
    assert exact_match({"answer": ["two", 2]}, "2") == 1
    assert exact_match({"messages": [{"role": "user", "content": "?"}, {"role": "assistant", "content": "So"}]}, "So")
    assert exact_match({"reward_model": {"ground_truth": "4"}}, "4") == 1
