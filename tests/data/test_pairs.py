import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from packtrain import InputError
from packtrain.data.order.samples import Samples
from packtrain.data.prepare import prepare_data
from packtrain.data.report import describe_batch
from tests.support.containers import CONTAINERS, save
from tests.support.prepared_data import epoch


def said(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


def shared(*texts):
    return [{"from": ("human", "gpt")[n % 2], "value": text} for n, text in enumerate(texts)]


GOOD, BAD = said("2+2?", "4"), said("2+2?", "Five")
EXPECTED = ["user: 2+2?$assistant: ⟦4$⟧", "user: 2+2?$assistant: ⟦Five$⟧"]
TRANSCRIPT = "\n\nHuman: 2+2?\n\nAssistant:"
SHAPES = {
    "TRL, text": {"prompt": "2+2?", "chosen": "4", "rejected": "Five"},
    "TRL, messages": {"prompt": GOOD[:1], "chosen": GOOD[1:], "rejected": BAD[1:]},
    "TRL, implicit": {"chosen": GOOD, "rejected": BAD},
    "UltraFeedback": {"prompt": "2+2?", "chosen": GOOD, "rejected": BAD, "messages": GOOD, "score_chosen": 8},
    "LLaMA-Factory, ShareGPT": {
        "conversations": shared("2+2?"), "chosen": shared("", "4")[1], "rejected": shared("", "Five")[1],
    },
    "LLaMA-Factory, Alpaca": {"instruction": "2+2?", "input": "", "chosen": "4", "rejected": "Five"},
    "LLaMA-Factory v1": {"chosen_messages": GOOD, "rejected_messages": BAD},
    "HH": {"chosen": f"{TRANSCRIPT} 4", "rejected": f"{TRANSCRIPT} Five"},
    "HH, explicit": {"prompt": TRANSCRIPT, "chosen": " 4", "rejected": " Five"},
    "OpenAI": {"input": {"messages": GOOD[:1]}, "preferred_output": GOOD[1:], "non_preferred_output": BAD[1:]},
    "ms-swift": {"messages": GOOD, "rejected_response": "Five"},
}  # fmt: skip


@pytest.fixture
def read(make_recipe, tmp_path):
    def read(*records, container="jsonl", columns=(), **overrides):
        source = {"path": save(records, container, tmp_path), "columns": dict(columns)}
        data = prepare_data(make_recipe(data__sources=[source], **{"data__seq_len": 300} | overrides), 263, pairs=True)
        read.lines, read.report = list(describe_batch(data, [epoch(data)])), data.report["sources"][0]
        return [line.replace("<|endoftext|>", "$") for line in read.lines if not line.startswith(("== ", "-- "))]

    return read


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("shape", SHAPES)
def test_every_usual_shape_gives_the_same_pair(read, shape, container):
    assert read(SHAPES[shape], container=container) == EXPECTED
    assert ["chosen, 24 tokens" in read.lines[1], "rejected, 27 tokens" in read.lines[3]] == [True, True]


def test_only_what_follows_the_shared_beginning_is_scored(read):
    start = "\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: 2+2?\n\nAssistant: "
    opening = "system: Be brief$user: Hi$assistant: Hello$"
    found = read({"system": "Be brief", "chosen": start + "4", "rejected": start + "Five"})
    assert found == [opening + each for each in EXPECTED]
    assert (
        read({"chosen": "The sky is blue", "rejected": "The sky is brown"})[1]
        == "user: The sky is$assistant: ⟦ brown$⟧"
    )
    columns = {"prompt": "Q", "chosen": "Good", "rejected": "Bad"}
    assert read({"Q": "2+2?", "Good": "4", "Bad": "Five"}, container="csv", columns=columns) == EXPECTED


def test_pairs_that_teach_nothing_are_counted(read):
    assert (
        read(SHAPES["HH"], {"chosen": GOOD, "rejected": GOOD}, {"prompt": "?", "chosen": "a", "rejected": ""})
        == EXPECTED
    )
    assert read.report["skipped"] == {"with equal answers": 1, "with an empty answer": 1}


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"messages": GOOD}, "no chosen and rejected answer.*columns"),
        ({"chosen": GOOD, "rejected": said("3+3?", "6")}, "differ in message 1, which is no answer"),
        ({"chosen": GOOD, "rejected": GOOD[:1]}, "has no answer of its own"),
        ({"chosen": "Yes", "rejected": "No"}, "share no beginning"),
        ({"chosen": GOOD[1:], "rejected": BAD[1:]}, "there is no prompt"),
        ({"chosen": GOOD, "rejected": BAD, "images": ["a.png"]}, "the field images holds an image"),
    ],
)
def test_what_is_no_pair_is_refused_with_its_line(read, record, message):
    with pytest.raises(InputError, match=f"records.jsonl, line 2: .*{message}"):
        read(SHAPES["HH"], record)


def test_an_overlong_pair_loses_the_ends_of_its_answers_or_is_dropped(read):
    records = [{"prompt": "?", "chosen": "a" * 50, "rejected": end} for end in ("b", "b" * 50)]
    found = read(
        *records, {"prompt": "?" * 30, "chosen": "a", "rejected": "b"}, data__seq_len=60, data__overlong="truncate"
    )
    assert sorted(line.partition("⟦")[2][:-1] for line in found) == ["a" * 11, "a" * 20, "b$", "b" * 11]
    assert (read.report["truncated"], read.report["skipped"]) == (2, {"overlong": 1})


@given(st.integers(1, 12), st.integers(0, 30), st.integers(2, 9))
def test_the_reference_is_needed_for_just_the_samples_that_the_run_draws(make_recipe, preferences, first, more, start):
    phases = [{"start": start, "set": {"data.seq_len": 150, "batch.global_size": 3}}]
    recipe = make_recipe(data={"sources": preferences, "seq_len": 190}, phases=phases, train__iterations=first + more)
    data = prepare_data(recipe, 263, pairs=True)
    samples = Samples(data.plan, data.root)
    batches = (samples.train(data.plan.phase(n).samples(n)) for n in range(first, first + more + 1))
    needed = data.plan.needed(first, first + more)
    found = {(each.packing.key, sample) for each in needed for sample in np.asarray(each.samples).tolist()}
    assert found == {sample for rows in batches for sample in rows.samples}
