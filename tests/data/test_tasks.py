"""Tasks' records as benchmarks publish them, and files of prompts."""

import csv
import json

import pyarrow as pa
import pyarrow.parquet
import pytest

from packtrain import InputError
from packtrain.data.documents.records import Conversation
from packtrain.data.tasks import encoding
from packtrain.data.tasks.prompts import read_prompts
from packtrain.data.tasks.reading import items_of
from packtrain.metrics.log import Log
from packtrain.preparation.prepared_run import PreparedRun
from packtrain.recipe.evaluation import Task

MMLU = {"question": "Two, times\nthree? ", "subject": "abstract_algebra", "choices": ["5", "6", "1", "0"], "answer": 1}
MMLU_ITEM = (
    "The following are multiple choice questions (with answers) about abstract algebra.\n\n"
    "Two, times\nthree?\nA. 5\nB. 6\nC. 1\nD. 0\nAnswer:",
    ["A", "B", "C", "D"],
    1,
)
ARC = {"id": "x", "question": "Why?", "choices": {"text": ["So", "No"], "label": ["1", "2"]}, "answerKey": "2"}
AI2 = {"question": {"stem": "Why?", "choices": [{"text": "So", "label": "A"}, {"text": "No", "label": "B"}]}}
ARC_ITEM = ("Question: Why?\nAnswer:", ["So", "No"], 1)
HELLASWAG = {"activity_label": "Home", "ctx_a": "[header] Wash [title] Soak.", "ctx_b": "then", "ctx": "", "label": "1"}
HELLASWAG |= {"endings": ["[step] dry it.", "eat it."]}
NO_YES = ["no", "yes"]
FIVE = {"question": "?", **dict(zip("ABCDE", "vwxyz", strict=True)), "answer": "E"}


def read(path, **keys):
    """Each question's prompt, its choices and the index of the right one."""
    items = items_of("evaluation.tasks.0", Task.model_validate({"path": path, **keys}), path.parent)
    return [("\n\n".join(filter(None, [it.instruction, it.prompt])), it.choices, answer) for _, it, answer, _ in items]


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
        (HELLASWAG, ("Home: Wash. Soak. Then", [" dry it.", "eat it."], 1)),
        ({"prompt": "1+1", "choices": [1, 2], "answer": 1}, ("1+1", ["1", "2"], 1)),
        ({"prompt": "Who?", "options": ["Y", "N"], "answer": "N"}, ("Who?", ["Y", "N"], 1)),
        ({"Prompt": "1+1", "Answer": 2}, ("1+1", ["2"], None)),
        ({"query": "Then", "choices": ["so", "no"], "gold": 1}, ("Then", ["so", "no"], 1)),
        ({"goal": "Dry it", "sol1": "So", "sol2": "No", "label": 1}, ("Question: Dry it\nAnswer:", ["So", "No"], 1)),
        ({"sentence": "So _ ran.", "option1": "Al", "option2": "Bo", "answer": "2"}, ("So ", ["Al", "Bo"], 1)),
        ({"passage": "It is.", "question": "is it", "answer": False}, ("It is.\nQuestion: is it?\nAnswer:", NO_YES, 0)),
        ({"passage": "It is.", "question": "is it", "label": 1}, ("It is.\nQuestion: is it?\nAnswer:", NO_YES, 1)),
        ({"question_stem": "Why", "choices": ARC["choices"], "answerKey": "2"}, ("Why", ["So", "No"], 1)),
        (ARC | {"question_concept": "cause"}, ("Question: Why?\nA. So\nB. No\nAnswer:", ["A", "B"], 1)),
        (ARC | {"passage": "It fell."}, ("It fell.\nQuestion: Why?\nAnswer:", ["So", "No"], 1)),
        ({"prompt": "Add.", "input": "1 2", "answer": "3"}, ("Add.\n\n1 2", ["3"], None)),
        (FIVE, ("?\nA. v\nB. w\nC. x\nD. y\nE. z\nAnswer:", list("ABCDE"), 4)),
        (FIVE | {"E": "", "answer": "D"}, ("?\nA. v\nB. w\nC. x\nD. y\nAnswer:", list("ABCD"), 3)),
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
    "text", ["Why?, So, No, B\n", "Why?;So;No;B;\r\n", "sep=,\nWhy?,So,No,B", "Quiz,,,\n,,,\nWhy?,So,No,B\n"]
)
def test_a_table_without_a_header_is_read_as_spreadsheets_save_it(text, tmp_path):
    (path := tmp_path / "quiz.csv").write_text(text)
    assert read(path) == [("Why?\nA. So\nB. No\nAnswer:", ["A", "B"], 1)]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": "?", "choices": ["a", "b"], "answer": 2}, "index 2, but the 2 choices count from 0"),
        ({"prompt": "?", "choices": ["a", "b"], "answer": "maybe"}, "none of the choices"),
        ({"prompt": "?", "choices": ["a"], "answer": 0}, "two or more"),
        ({"prompt": "?", "choices": ["B", "A"], "answer": "A"}, "could be a letter or a choice's text"),
        ({"prompt": "?", "option_a": "x", "option_b": "y", "answer": "A"}, "option_a looks like a choice"),
        (ARC | {"E": "Maybe"}, "the field E looks like a choice"),
        (ARC | {"image": "a.png"}, "the field image holds an image"),
        ({"question": "2+2?", "answer": "2+2 = <<2+2=4>>4\n#### 4"}, "as in GSM8K"),
        ({"prompt": "?", "answer": "y", "tools": [{"name": "add"}]}, "the chat template drops the field tools"),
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
    assert read_prompts(str(written(tmp_path, {"prompt": "Who?"}, {"messages": turn}))) == [
        "Who?",
        Conversation(turn, []),
    ]
    with pytest.raises(InputError, match="line 2: there is no prompt"):
        read_prompts(str(written(tmp_path, {"prompt": "Who?"}, {"answer": "I"})))


def test_an_answer_that_is_a_letter_and_a_choices_text_is_read_as_the_rest_of_its_file_is(tmp_path):
    with (path := tmp_path / "symbols.csv").open("w") as file:
        csv.writer(file).writerows([["Carbon?", "N", "C", "Ca", "A", "B"], ["Vitamin?", "C", "K", "E", "A", "A"]])
    assert [answer for *_, answer in read(path)] == [1, 0]
    doubtful = {"prompt": "Which?", "choices": ["B", "A"], "answer": "A"}
    for other, expected in (("no", [1, 1]), ("B", [0, 1])):
        path = written(tmp_path, doubtful, {"prompt": "Is it?", "choices": ["yes", "no"], "answer": other})
        assert [answer for *_, answer in read(path)] == expected


def test_columns_name_a_tasks_fields_or_pass_over_them(tmp_path):
    path = written(tmp_path, {"Frage": "Why?", "Wahl": ["So", "No"], "gut": 1, "image": "a.png"})
    columns = {"prompt": "Frage", "choices": "Wahl", "answer": "gut", "image": None}
    assert read(path, columns=columns) == [("Why?", ["So", "No"], 1)]


def scored_texts(prepared):
    (task,) = prepared.questions.tasks
    decode = prepared.data.codec.tokenizer.decode
    whole = ([*query.tokens.tolist(), int(last)] for query in task.queries for last in query.candidates[-1])
    return [decode(ids, skip_special_tokens=False) for ids in whole]


def test_tools_reach_the_template_and_any_other_field_is_named(make_recipe, tmp_path):
    record = {"id": 7, "prompt": "Add <|im_end|>", "answer": "y", "tools": [{"name": "plus"}], "system": "Be brief."}
    recipe = make_recipe(evaluation__tasks=written(tmp_path, record), data__chat_template="chatml", data__seq_len=999)
    prepared = PreparedRun.prepare(recipe, Log(quiet=True))
    (text,), (query,) = scored_texts(prepared), prepared.questions.tasks[0].queries
    assert ('"plus"' in text, "Be brief." in text, text.endswith("assistant\ny")) == (True, True, True)
    ends = query.tokens.tolist().count(prepared.data.codec.added_ids["<|im_end|>"])
    assert (text.count("<|im_end|>"), ends) == (3, 2)
    assert prepared.questions.notes() == ["task task: fields not used: id"]


@pytest.mark.parametrize(
    ("record", "texts"),
    [
        ({"sentence": "So _ ran.", "option1": "Al", "option2": "Bo", "answer": "1"}, ["So Al ran.", "So Bo ran."]),
        (HELLASWAG, ["Home: Wash. Soak. Then  dry it.", "Home: Wash. Soak. Then eat it."]),
    ],
)
def test_a_benchmark_is_spaced_as_the_harness_spaces_it(make_recipe, tmp_path, record, texts):
    prepared = PreparedRun.prepare(make_recipe(evaluation__tasks=written(tmp_path, record)), Log(quiet=True))
    assert scored_texts(prepared) == texts


def test_an_answer_that_could_be_an_index_or_a_text_is_settled_by_the_rest_of_its_file(tmp_path):
    def answers(*values):
        records = ({"prompt": "?", "choices": ["1", "2", "x"], "answer": each} for each in values)
        (path := tmp_path / "task.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))
        return [each.answer for each in items_of("task", Task(path=path), tmp_path)]

    assert (answers("1", "0"), answers("1", "x")) == ([1, 0], [0, 2])
    with pytest.raises(InputError, match="line 1: the answer could be an index or a choice's text"):
        answers("1", "2")
