"""Whatever a chat record says about its training is honoured, or the record is refused with the field's name."""

import json
import random
import re

import pytest

from packtrain import InputError
from packtrain.data.report import describe_data
from tests.support.containers import CONTAINERS, save
from tests.support.conversations import AGAIN, FULL, A, B, Q, call, turn

TOOL = {"name": "add", "description": "Adds"}
LISTED = f"tools {json.dumps([{'type': 'function', 'function': TOOL}])}$"


def said(role, value):
    return {"from": role, "value": value}


LAST_ONLY = "user: 2+2?$assistant: 5$user: Sure?$assistant: ⟦4$⟧"
BOTH = "user: 2+2?$assistant: ⟦5$⟧user: Sure?$assistant: ⟦4$⟧"
CALLED = LISTED + 'user: 2+2?$assistant: ⟦add{"x": 2.5}$⟧tool: 5$assistant: ⟦5$⟧'
CASES = [
    ({"messages": [Q, A | {"weight": 0}, AGAIN, B | {"weight": 1}]}, LAST_ONLY),
    ({"messages": [Q | {"loss_weight": 0.0}, A | {"loss_weight": 0.0}, AGAIN, B]}, LAST_ONLY),
    ({"messages": [Q, A | {"loss_mask": 0}, AGAIN, B]}, LAST_ONLY),
    ({"messages": [Q, A | {"masked": True}, AGAIN, B | {"masked": False}]}, LAST_ONLY),
    ({"prompt": [Q, A, AGAIN], "completion": [B]}, LAST_ONLY),
    ({"messages": [Q, A, AGAIN], "response": "4", "label": True}, LAST_ONLY),
    ({"query": "Sure?", "response": "4", "history": [["2+2?", "5"]]}, BOTH),
    ({"system": "Sum.", "messages": [AGAIN, B], "history": [Q, A]}, "system: Sum.$" + BOTH),
    ({"conversation": [{"human": "2+2?", "assistant": "5"}, {"human": "Sure?", "assistant": "4"}]}, BOTH),
    (
        {"system": "Sum.", "conversations": [said("human", "2+2?"), said("gpt", "5")]},
        "system: Sum.$user: 2+2?$assistant: ⟦5$⟧",
    ),
    ({"input": "2+2?", "output": "5"}, "user: 2+2?$assistant: ⟦5$⟧"),
    ({"Question": "2+2?", "context": "In base 3.", "Answer": "11"}, "user: 2+2?\n\nIn base 3.$assistant: ⟦11$⟧"),
    ({"messages": [Q, A | {"reasoning_content": "Hm"}]}, "user: 2+2?$assistant: ⟦(Hm)5$⟧"),
    ({"problem": "2+2?", "thinking": "Hm", "solution": "5"}, "user: 2+2?$assistant: ⟦(Hm)5$⟧"),
    (
        {
            "messages": [
                turn("user", [{"type": "text", "value": "2+2?"}]),
                turn("assistant", [{"type": "reasoning", "value": "Hm"}, {"type": "text", "value": "5"}]),
            ]
        },
        "user: 2+2?$assistant: ⟦(Hm)5$⟧",
    ),
    (
        {
            "tools": [{"type": "function", "function": TOOL}],
            "messages": [Q, turn("assistant", None, tool_calls=[call({"x": 2.5})]), turn("tool", "5"), A],
        },
        CALLED,
    ),
    (
        {
            "tools": json.dumps([TOOL]),
            "messages": [Q, turn("assistant", "", tool_calls=[call('{"x":2.5}')]), turn("tool", "5"), A],
        },
        CALLED,
    ),
    (
        {
            "functions": [TOOL],
            "messages": [
                Q,
                turn("assistant", None, function_call=call('{"x": 2.5}')["function"]),
                turn("function", "5"),
                A,
            ],
        },
        CALLED,
    ),
    (
        {
            "tools": [TOOL],
            "conversations": [
                said("human", "2+2?"),
                said("function_call", json.dumps(call({"x": 2.5})["function"])),
                said("observation", "5"),
                said("gpt", "5"),
            ],
        },
        CALLED,
    ),
]


@pytest.mark.parametrize("container", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize(("record", "expected"), CASES)
def test_each_shape_trains_what_it_says(shown, record, expected, container):
    assert shown(record, container=container, template=FULL) == [expected]
    assert shown.report["unused_fields"] == []


@pytest.mark.parametrize("container", CONTAINERS)
def test_the_nulls_that_arrow_adds_are_not_trained_and_bad_answers_are_counted(shown, container):
    records = [{"messages": [Q, turn("assistant", "", tool_calls=[call({name: 1})])], "id": 1} for name in "xy"]
    records += [{"messages": [Q, A], "label": False}, {"prompt": "2+2?", "completion": "4", "label": True}]
    answers = [text.partition("⟦")[2] for text in shown(*records, container=container, template=FULL)]
    assert answers == ["4$⟧", 'add{"x": 1}$⟧', 'add{"y": 1}$⟧']
    assert (shown.report["skipped"], shown.report["unused_fields"]) == ({"labelled bad": 1}, ["id"])


PAIR = {"conversations": [Q, A, AGAIN], "chosen": B, "rejected": A}


@pytest.mark.parametrize("container", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize(
    ("record", "named"),
    [
        (PAIR, "chosen belongs to a preference pair"),
        ({"prompt": "2+2?", "chosen": "4", "rejected": "5"}, "columns: {completion: FIELD}"),
        ({"messages": [Q, B], "rejected_response": "5"}, "rejected_response belongs to a preference pair"),
        ({"messages": [Q, A], "images": ["sum.png"]}, "images holds an image"),
        ({"messages": [turn("user", [{"type": "image", "url": "sum.png"}])]}, "a part of the type image"),
        ({"prompt": "2+2?", "completion": "5", "reward": 0.1}, "reward belongs to a rollout"),
        ({"prompt": "2+2?", "level": 1}, "a prompt but no answer"),
        ({"messages": [Q, A | {"weight": 0.5}]}, "the weight of message 2 is 0.5"),
        ({"messages": [Q | {"weight": 1}, A]}, "message 1 has the role user and a weight of 1"),
        ({"messages": [Q, A | {"train_detail": [{"begin_offset": 0}]}]}, "has the field train_detail"),
        ({"messages": [turn("system", "Sum."), Q, A], "system": "Guess."}, "system differs from the system message"),
        ({"messages": [Q, turn("assistant", "", tool_calls=[call({"x": 1})])]}, "template drops a tool call"),
        ({"messages": [Q, A], "tools": [TOOL]}, "template drops the field tools"),
        ({"messages": [Q, A], "documents": [{"text": "4"}]}, "template drops the field documents"),
        ({"messages": [Q, A | {"thinking": "Hm"}]}, "template drops the reasoning"),
    ],
)
def test_what_cannot_be_trained_is_refused_by_name(shown, record, named, container):
    with pytest.raises(InputError, match=re.escape(named)):
        shown(record, container=container)


@pytest.mark.parametrize("container", CONTAINERS)
def test_columns_picks_fields_and_passes_over_others(shown, container):
    assert shown(PAIR, container=container, columns={"completion": "chosen"}) == [LAST_ONLY]
    record, columns = (
        {"Frage": "2+2?", "Antwort": "4", "image": "sum.png"},
        {"prompt": "frage", "completion": "Antwort"},
    )
    assert shown(record, container=container, columns=columns | {"image": None}) == ["user: 2+2?$assistant: ⟦4$⟧"]


def test_the_report_names_the_shape_and_the_fields_that_were_not_used(prepare, tmp_path):
    data = prepare(save([{"messages": [Q, A | {"mood": "glum"}], "topic": "sums"}], "jsonl", tmp_path))
    assert {"  read from: messages", "  fields not used: a message's mood, topic"} < set(describe_data(data.report))


def random_record(draw, number, shape):
    """A record, and the answers that it marks for training."""
    messages, marked = [], []
    for n in range(draw.randint(1, 3)):
        answer, wanted = turn("assistant", f"a{number}.{n}"), shape in ("pairs", "history") or draw.random() < 0.7
        if shape in ("openai", "prompt") and draw.random() < 0.4:
            answer["reasoning_content"] = f"r{number}.{n}"
        if shape == "openai" and draw.random() < 0.4:
            answer["tool_calls"] = [call({draw.choice("xyz"): number})]
        messages += [turn("user", f"q{number}.{n}"), answer]
        thought = f"({answer['reasoning_content']})" if "reasoning_content" in answer else ""
        calls = "".join("add" + json.dumps(each["function"]["arguments"]) for each in answer.get("tool_calls", ()))
        marked.append(f"{thought}{answer['content']}{calls}$" if wanted or shape == "prompt" else None)
        if not wanted and shape != "prompt":
            answer[draw.choice(("weight", "loss_mask", "train", "loss"))] = 0
    pairs = [[q["content"], a["content"]] for q, a in zip(messages[::2], messages[1::2], strict=True)]
    renamed = [
        said({"user": "human"}.get(m["role"], "gpt"), m["content"]) | dict(list(m.items())[2:]) for m in messages
    ]
    record = {
        "openai": {"messages": messages},
        "sharegpt": {"conversations": renamed},
        "pairs": {"conversation": [{"human": q, "assistant": a} for q, a in pairs]},
        "history": {"instruction": pairs[-1][0], "output": pairs[-1][1], "history": pairs[:-1]},
        "prompt": {"prompt": messages[:-1], "completion": messages[-1:]},
    }[shape]
    record |= {"system": f"s{number}"} if draw.random() < 0.3 else {}
    if draw.random() < 0.2:
        return record | {"label": False}, []
    return record, list(filter(None, marked[-1:] if shape == "prompt" else marked))


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("shape", ["openai", "sharegpt", "pairs", "history", "prompt"])
def test_every_marked_answer_is_trained_once_and_nothing_else(shown, shape, container):
    draw = random.Random(f"{shape} {container}")
    records, marked = zip(*(random_record(draw, number, shape) for number in range(40)), strict=True)
    template = draw.choice((FULL, FULL.replace("if m.reasoning_content", "if m.reasoning_content and loop.last")))
    trained = re.findall("⟦(.*?)⟧", "".join(shown(*records, container=container, template=template)))
    assert sorted(trained) == sorted(answer for answers in marked for answer in answers)
