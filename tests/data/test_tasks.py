"""Tasks' records as benchmarks publish them, and files of prompts."""

import csv
import json

import pyarrow as pa
import pyarrow.parquet
import pytest

from packtrain import InputError
from packtrain.data.tasks import encoding
from packtrain.data.tasks.encoding import items_of
from packtrain.data.tasks.items import Item
from packtrain.data.tasks.prompts import read_prompts
from packtrain.metrics.log import Log
from packtrain.preparation.prepared_run import PreparedRun
from packtrain.recipe.evaluation import Task

MMLU = {"question": "Two, times\nthree? ", "subject": "abstract_algebra", "choices": ["5", "6", "1", "0"], "answer": 1}
MMLU_ITEM = Item(
    "Two, times\nthree?\nA. 5\nB. 6\nC. 1\nD. 0\nAnswer:",
    ["A", "B", "C", "D"],
    1,
    "The following are multiple choice questions (with answers) about abstract algebra.",
)
ARC = {"id": "x", "question": "Why?", "choices": {"text": ["So", "No"], "label": ["1", "2"]}, "answerKey": "2"}
AI2 = {"question": {"stem": "Why?", "choices": [{"text": "So", "label": "A"}, {"text": "No", "label": "B"}]}}
ARC_ITEM = Item("Question: Why?\nAnswer:", ["So", "No"], 1)
HELLASWAG = {"activity_label": "Home", "ctx_a": "[header] Wash [title] Soak.", "ctx_b": "then", "ctx": "", "label": "1"}
HELLASWAG |= {"endings": ["[step] dry it.", "eat it."]}


def read(path):
    return [item for _, item in items_of("evaluation.tasks.0", Task.model_validate(path), path.parent)]


def written(folder, *records):
    (path := folder / "task.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))
    return path


@pytest.mark.parametrize(
    ("record", "item"),
    [
        (MMLU, MMLU_ITEM),
        (MMLU | {"answer": "B"}, MMLU_ITEM),
        (ARC, ARC_ITEM),
        (AI2 | {"answerKey": "B"}, ARC_ITEM),
        (HELLASWAG, Item("Home: Wash. Soak. Then", [" dry it.", "eat it."], 1)),
        ({"prompt": "1+1", "choices": [1, 2], "answer": 1}, Item("1+1", ["1", "2"], 1)),
        ({"prompt": "Who?", "choices": ["B", "A"], "answer": "A"}, Item("Who?", ["B", "A"], 1)),
        ({"Prompt": "1+1", "Answer": 2}, Item("1+1", ["2"], None)),
    ],
)
def test_a_record_means_the_same_as_json_lines_and_as_parquet(record, item, tmp_path):
    pyarrow.parquet.write_table(pa.Table.from_pylist([record]), tmp_path / "task.parquet")
    assert read(written(tmp_path, record)) == read(tmp_path / "task.parquet") == [item]


@pytest.mark.parametrize("header", [[], [["question", "A", "B", "C", "D", "answer"]]])
def test_mmlus_own_files_have_no_header_and_their_subject_in_their_name(header, tmp_path):
    with (path := tmp_path / "abstract_algebra_test.csv").open("w", encoding="utf-8-sig") as file:
        csv.writer(file).writerows([*header, *[[MMLU["question"], *MMLU["choices"], "B"]] * 2])
    assert read(path) == [MMLU_ITEM] * 2


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": "?", "choices": ["a", "b"], "answer": 2}, "index 2, but the 2 choices count from 0"),
        ({"prompt": "?", "choices": ["1", "2"], "answer": "1"}, "could be an index or a choice's text"),
        ({"prompt": "?", "choices": ["a", "b"], "answer": "maybe"}, "none of the choices"),
        ({"prompt": "?", "choices": ["a"], "answer": 0}, "two or more"),
        ({"prompt": "?", "options": ["a", "b"], "answer": 0}, "options would be passed over"),
        (HELLASWAG | {"label": ""}, "no label; .* a split that has the answers"),
        (ARC | {"answerKey": "C"}, "none of the labels 1, 2"),
        ({"text": "?"}, "there is no prompt.* its fields are: text"),
        ({"prompt": "x" * 200, "answer": "y"}, "needs 201 tokens, and the limit is 128"),
        ({"prompt": "\ud800", "answer": "y"}, "surrogate"),
    ],
)
def test_a_bad_record_is_named_before_any_rank_starts(make_recipe, record, message, tmp_path):
    recipe = make_recipe(evaluation__tasks=written(tmp_path, ARC, record))
    with pytest.raises(InputError, match=f"evaluation.tasks.0: .*task.jsonl, line 2: .*{message}"):
        PreparedRun.prepare(recipe, Log(quiet=True))


def test_tasks_past_the_limit_are_refused(make_recipe, tmp_path, monkeypatch):
    monkeypatch.setattr(encoding, "MOST_TOKENS", 100)
    with pytest.raises(InputError, match="line 3: here the tasks pass the limit of 100 tokens"):
        PreparedRun.prepare(make_recipe(evaluation__tasks=written(tmp_path, *[ARC] * 9)), Log(quiet=True))


@pytest.mark.parametrize(
    ("chat", "prompt", "text"),
    [(False, "Why?", "Why? S"), (False, "Why?\n", "Why?\nS"), (True, "Why?", "user: Why?\0assistant: S")],
)
def test_an_answer_follows_a_space_or_the_templates_opening(make_recipe, chat, prompt, text, tmp_path):
    task = {"path": written(tmp_path, {"prompt": prompt, "choices": ["So", "Si"], "answer": 0}), "chat": chat}
    ((query,),) = (
        each.queries
        for each in PreparedRun.prepare(make_recipe(evaluation__tasks=task), Log(quiet=True)).questions.tasks
    )
    assert bytes((query.tokens % 256).tolist()).decode() == text
    assert [bytes(each) for each in query.candidates.T.tolist()] == [text[-2:].encode() + end for end in (b"o", b"i")]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"evaluation__tasks": ["a/x.jsonl", "b/x.csv"]}, "two tasks named x"),
        ({"evaluation__tasks": {"name": "a b", "path": "x"}}, "letters, digits"),
        ({"evaluation__tasks": {"hub": "cais/mmlu"}}, "needs the split"),
        ({"evaluation__tasks": "x.jsonl", "checkpoint__best_by": "y"}, "y.accuracy is no task's .* x.accuracy, x.acc"),
        ({"evaluation__prompts": "x" * 100}, "evaluation.prompts.0: its 100 tokens and evaluation.max_tokens"),
    ],
)
def test_what_cannot_be_meant_is_refused(make_recipe, settings, message):
    with pytest.raises(InputError, match=message):
        PreparedRun.prepare(make_recipe(**settings), Log(quiet=True))


def test_a_file_of_prompts_has_lines_or_records(tmp_path):
    (tmp_path / "a.txt").write_bytes("Wer?\r\n\r\nWie groß?\r\n".encode("utf-16"))
    assert read_prompts(str(tmp_path / "a.txt")) == ["Wer?", "Wie groß?"]
    turn = [{"role": "user", "content": "Hi"}]
    assert read_prompts(str(written(tmp_path, {"prompt": "Who?"}, {"messages": turn}))) == ["Who?", turn]
    with pytest.raises(InputError, match="line 2: there is no prompt"):
        read_prompts(str(written(tmp_path, {"prompt": "Who?"}, {"answer": "I"})))
