"""Long conversations, long samples, and templates that are broken programs."""

import itertools
import random
import tracemalloc

import pytest

from packtrain import InputError
from packtrain.data.documents import chat, template
from packtrain.data.order import packing
from packtrain.data.report import describe_batch
from packtrain.tools import data
from tests.support.conversations import EACH, END, FULL, PROMPT, A, Q, call, turn

LOOPS = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"


@pytest.mark.parametrize(
    ("broken", "message"),
    [
        (LOOPS, "seems to loop"),
        ("{{ 1 // 0 }}", "by zero"),
        ("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}", "recursion"),
    ],
)
def test_a_template_that_loops_or_fails_is_refused(shown, monkeypatch, broken, message):
    monkeypatch.setattr(template, "RENDER_SECONDS", 0.5)
    with pytest.raises(InputError, match=message):
        shown({"messages": [Q, A]}, template=broken + FULL)


@pytest.mark.parametrize(
    "source",
    [
        FULL,
        None,
        FULL.replace("{{ m.role }}", "{{ loop.index }} {{ m.role }}"),
        EACH + "{{ m.role }}: {{ '!' if loop.last and m.role == 'assistant' }}{{ m.content }}" + END + PROMPT,
    ],
    ids=["with tools", "chatml", "counts the turns", "rewrites the last turn"],
)
def test_a_long_conversation_is_trained_as_if_each_answer_were_found_in_the_whole(shown, monkeypatch, source):
    draw, messages = random.Random(0), [turn("system", "Be brief.")]
    for n in range(23):
        messages.append(turn("user", f"Question {n}?"))
        if source == FULL and draw.random() < 0.3:
            messages += [turn("assistant", "", tool_calls=[call({"x": n})]), turn("tool", str(n))]
        messages.append(turn("assistant", draw.choice(["Yes.", f"Answer {n}."]), weight=int(n % 7 != 3)))
    in_stretches = shown({"messages": messages}, template=source, data__seq_len=3000)
    monkeypatch.setattr(chat, "LONG_CONVERSATION", 99)
    messages[0] = turn("system", "Be quiet.")  # or the cache would answer
    whole = shown({"messages": messages}, template=source, data__seq_len=3000)
    assert in_stretches == [each.replace("quiet", "brief") for each in whole]
    assert "".join(whole).count("⟦") >= 20


def test_a_long_sample_is_filled_as_a_short_one_would_be(monkeypatch):
    draw = random.Random(0)
    cases = [([draw.randint(1, 60) for _ in range(draw.randint(1, 11))], draw.randint(60, 300)) for _ in range(200)]
    cases += [([draw.randint(1, top) for _ in range(300)], 40 * top) for top in range(2, 200)]
    expected = [packing.fill(*case) for case in cases]
    monkeypatch.setattr(packing, "_LONG_SAMPLE", 0)
    assert [packing.fill(*case) for case in cases] == expected
    for ((first, *others), room), chosen in zip(cases[:200], expected, strict=False):
        sums = (first + sum(each) for size in range(11) for each in itertools.combinations(others, size))
        assert sum([first, *others][index] for index in chosen) == max(each for each in sums if each <= room)


def test_a_batch_of_the_longest_samples_is_shown_one_at_a_time(make_recipe):
    prepared, samples = data.global_batch(make_recipe(data__seq_len=1 << 24, batch__global_size=64), 1)
    tracemalloc.start()
    lines = list(itertools.islice(describe_batch(prepared, data.rows_of(prepared, samples)), 3))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (lines[0].startswith("== sample 0"), peak < 1 << 30) == (True, True)
    with pytest.raises(InputError, match="leave --json out"):
        data.whole_batch(prepared, samples)
