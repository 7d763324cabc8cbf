"""A conversation of several documents lies in one sample, which computes its history once."""

import random
import re
from collections import Counter

import pytest

from packtrain.data.order.samples import Samples
from packtrain.data.prepare import prepare_data
from packtrain.data.report import describe_batch
from tests.support.containers import save
from tests.support.conversations import turn
from tests.support.forests import REWRITES, forest_batch


def conversation(number, turns):
    exchanges = ((turn("user", f"Is it {number}?"), turn("assistant", f"hm|#{number}#{k}#")) for k in range(turns))
    return {"messages": [each for exchange in exchanges for each in exchange]}


RECORDS = [conversation(number % 53, 1 + number % 53 % 5) for number in range(61)]  # eight of them are copies
ANSWERS = Counter((str(n % 53), str(k)) for n in range(61) for k in range(1 + n % 53 % 5))


@pytest.fixture
def packed(make_recipe, tmp_path_factory):
    def packed(seq_len, records=RECORDS, prefix_limit=0, **overrides):
        source = save(records, "jsonl", tmp_path_factory.mktemp("data"))
        recipe = make_recipe(data__sources=[source], data__seq_len=seq_len, data__chat_template=REWRITES, **overrides)
        return prepare_data(recipe, 263, prefix_limit=prefix_limit)

    return packed


def rows_of(data, samples=None):
    return Samples(data.plan, data.root).train(samples or range(data.plan.phases[0].train[0].samples))


def answers_in(data, rows):
    return Counter(re.findall(r"⟦hm\|#(\d+)#(\d)#", "".join(describe_batch(data, [rows]))))


def documents_of(rows):
    by_row = zip(rows.input_ids, rows.documents, strict=True)
    return [[ids[each.start : each.start + each.length].tolist() for each in row] for ids, row in by_row]


@pytest.mark.parametrize("seq_len", [241, 409])
def test_an_epoch_has_each_answer_once_and_no_sample_computes_more_than_seq_len(packed, seq_len):
    data = packed(seq_len)
    rows = rows_of(data)
    assert answers_in(data, rows) == ANSWERS
    assert max(len(forest_batch(documents).tokens) for documents in documents_of(rows)) <= seq_len
    report = data.report["sources"][0]
    assert (report["tokens"], report["samples"]) == (rows.tokens, len(rows.documents))
    assert 0 <= report["padding"] < 0.2
    assert report["samples"] < 0.75 * packed(seq_len, data__selection_version=2).report["sources"][0]["samples"]


def test_a_conversation_that_fits_lies_in_one_sample(packed):
    records = [{each.row for each in row} for row in rows_of(packed(409)).documents]
    assert sum(map(len, records)) == len(RECORDS)


def test_the_order_of_the_records_in_the_file_makes_no_difference(packed):
    shuffled = random.Random(0).sample(RECORDS, len(RECORDS))
    assert documents_of(rows_of(packed(241, shuffled))) == documents_of(rows_of(packed(241)))


def test_a_model_that_cannot_share_gets_the_samples_of_earlier_releases(packed):
    apart = documents_of(rows_of(packed(241, prefix_limit=None)))
    assert apart == documents_of(rows_of(packed(241, data__selection_version=2)))
    assert max(sum(map(len, documents)) for documents in apart) <= 241


def test_a_part_of_the_rows_is_as_wide_as_when_it_is_read_alone(packed):
    data = packed(241)
    rows = rows_of(data)
    for number in range(len(rows.documents)):
        assert rows.part(number, number + 1).labels.tolist() == rows_of(data, [number]).labels.tolist()


def test_a_change_of_length_loses_and_repeats_no_answer(packed):
    phases = [{"start": 4, "set": {"data.seq_len": 409}}]
    data = packed(241, phases=phases, batch={"global_size": 5}, train__iterations=20)
    rest = data.plan.phases[1].rest[0].samples
    before, after = rows_of(data, range(15)), rows_of(data, range(15, 15 + rest))
    assert answers_in(data, before) + answers_in(data, after) == ANSWERS
