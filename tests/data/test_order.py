import itertools
import json
import os
import subprocess
import sys
import zlib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from packtrain.data.cache import parts
from packtrain.data.cache.reading import Tokenizing
from packtrain.data.order.samples import Samples
from packtrain.data.order.shuffling import Mixture, shuffled
from packtrain.data.prepare import prepare_data
from packtrain.layout.ranks import micro_batches
from tests.support.cluster import eventually
from tests.support.prepared_data import epoch, texts


@pytest.fixture(scope="module")
def samples(make_recipe):
    data = prepare_data(make_recipe(), 263)
    return Samples(data.plan, data.root)


@given(st.integers(1, 700), st.integers(0, 1 << 62))
def test_a_shuffle_is_a_permutation(count, seed):
    assert sorted(shuffled(index, count, seed) for index in range(count)) == list(range(count))


def test_the_order_never_changes_between_releases_and_needs_no_table():
    assert [shuffled(index, 10, 0, 0, 0) for index in range(10)] == [6, 5, 8, 7, 1, 4, 0, 2, 3, 9]
    assert shuffled(10**15, 10**18, 1, 2, 3) == 90532814929682119


@given(st.integers(1, 13), st.integers(1, 5), st.integers(1, 4), st.integers(0, 10**9), st.data())
def test_any_layout_and_resume_point_give_the_same_batches(samples, size, replicas, micro, epoch_number, data):
    count = samples.plan.phases[0].train[0].samples
    first = epoch_number * count // size * size  # the batch in which the epoch begins
    resume = first + size * data.draw(st.integers(0, count // size))
    seen = []
    for start in range(first, (epoch_number + 1) * count, size):
        dp = replicas if start < resume else 6 - replicas
        rows = [row for replica in range(dp) for rows in micro_batches(size, dp, replica, micro) for row in rows]
        seen += [samples.locate(start + row)[1] for row in rows if (start + row) // count == epoch_number]
    assert sorted(seen) == list(range(count))
    shares = [rows for replica in range(replicas) for rows in micro_batches(size, replicas, replica, micro)]
    pieces = [samples.train(resume + row for row in rows).input_ids for rows in shares]
    assert np.array_equal(np.concatenate(pieces), samples.train(range(resume, resume + size)).input_ids)


def test_each_epoch_and_each_seed_has_its_own_order(samples, prepare, corpus):
    count, other = samples.plan.phases[0].train[0].samples, prepare(corpus, seed=1)
    orders = [[samples.locate(n * count + index) for index in range(count)] for n in (0, 1)]
    assert orders[0] != orders[1]
    assert orders[0] != [Samples(other.plan, other.root).locate(index) for index in range(count)]


def test_an_epoch_trains_every_token_once_and_never_across_documents(samples, corpus):
    rows = samples.train(range(samples.plan.phases[0].train[0].samples))
    documents = [[*json.loads(line)["text"].encode(), 256] for line in corpus.read_text().splitlines()]
    pairs = Counter(pair for document in documents for pair in itertools.pairwise(document))
    trained = rows.labels != -100
    assert Counter(zip(rows.input_ids[trained].tolist(), rows.labels[trained].tolist(), strict=True)) == pairs
    assert np.array_equal(rows.position_ids[:, 1:] == 0, rows.input_ids[:, :-1] == 256)


@given(st.lists(st.integers(0, 1000), min_size=1, max_size=9).filter(any), st.integers(0, 10**12), st.integers(1, 300))
def test_a_mixture_keeps_its_shares_over_any_window(weights, start, length):
    mixture = Mixture([weight / 10 for weight in weights])
    drawn = [mixture.locate(index) for index in range(start, start + length)]
    for source, (weight, before) in enumerate(zip(weights, mixture.counts(start), strict=True)):
        numbers = [number for other, number in drawn if other == source]
        assert numbers == list(range(before, before + len(numbers)))
        assert abs(len(numbers) - length * weight / sum(weights)) < (1 if len(weights) <= 2 else 2)


class Counting(Tokenizing):
    def __init__(self, fail_after=None):
        super().__init__()
        self.parts, self.fail_after = 0, fail_after

    def submit(self, *arguments):
        if self.parts == self.fail_after:
            raise KeyboardInterrupt
        self.parts += 1
        return super().submit(*arguments)


def test_weights_and_lengths_change_without_tokenising_again(make_recipe, corpus, tmp_path):
    (other := tmp_path / "other.txt").write_text("x" * 73)
    recipe = make_recipe(
        data__sources=[{"path": corpus, "weight": 3}, {"path": other, "weight": 1}], batch__global_size=8
    )
    shares = [(each["share"], each["epochs"]) for each in prepare_data(recipe, 263).report["sources"]]
    assert (shares[0][0], shares[1]) == (0.75, (0.25, 8.0))
    changed = recipe.override({"data.sources.1.weight": 3, "data.seq_len": 50, "train.tokens": 1000})
    data = prepare_data(changed, 263, counting := Counting())
    assert (counting.parts, data.iterations) == (0, 3)
    assert Counter(row[0].source for row in Samples(data.plan, data.root).train(range(8)).documents) == {0: 4, 1: 4}


def test_without_weights_an_epoch_holds_each_sample_of_each_source_once(prepare, corpus, tmp_path):
    (other := tmp_path / "other.txt").write_text("x" * 500)
    data = prepare(corpus, other, train__epochs=2, batch__global_size=1)
    total = sum(packing.samples for packing in data.plan.phases[0].train)
    assert data.iterations == 2 * total
    assert len({Samples(data.plan, data.root).locate(index) for index in range(total)}) == total


def test_preparing_goes_on_where_it_was_cut_off_and_two_at_once_do_it_once(make_recipe, tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "PART_BYTES", 1000)
    expected = epoch(prepare_data(make_recipe(data__cache=tmp_path / "whole"), 263, whole := Counting()))
    recipe = make_recipe(data__cache=tmp_path / "cut")
    with pytest.raises(KeyboardInterrupt):
        prepare_data(recipe, 263, Counting(fail_after=8))
    counters = Counting(), Counting()
    results = list(ThreadPoolExecutor(2).map(lambda counting: prepare_data(recipe, 263, counting), counters))
    assert sorted(counting.parts for counting in counters) == [0, whole.parts - 6]  # two were still in flight
    assert all(np.array_equal(epoch(data).input_ids, expected.input_ids) for data in results)


def test_a_killed_prepare_keeps_its_parts_and_blocks_no_other(make_recipe, tmp_path):
    (tmp_path / "big.txt").write_text("".join(f"{n} {'x' * 9999}\n" for n in range(2000)))
    recipe = make_recipe(data__sources=tmp_path / "big.txt", data__cache=tmp_path / "cache")
    (tmp_path / "recipe.yaml").write_text(recipe.to_yaml())
    with subprocess.Popen([sys.executable, "-m", "packtrain", "data", "prepare", tmp_path / "recipe.yaml"]) as process:
        eventually(lambda: list(tmp_path.glob("cache/*/parts/*.npz.sum")), "part")
        process.kill()
    done = len(list(tmp_path.glob("cache/*/parts/*.npz.sum")))  # a part counts once it has its checksums
    report = prepare_data(recipe, 263, counting := Counting()).report
    assert (process.returncode, done + counting.parts, report["sources"][0]["documents"]) == (-9, 5, 2000)


def test_an_edited_file_or_a_damaged_cache_is_never_served(prepare, tmp_path):
    (path := tmp_path / "a.txt").write_text("before")
    assert texts(epoch(prepare(path))) == ["before"]
    stat = path.stat()
    path.write_text("after!")
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    data = prepare(path)
    assert texts(epoch(data)) == ["after!"]
    for name in data.files():
        (data.root / name).write_bytes(b"")
    assert texts(epoch(prepare(path))) == ["after!"]


def test_held_out_documents_stay_held_out_as_files_are_added(prepare, tmp_path):
    splits = []
    for name in "ab":
        (tmp_path / f"{name}.txt").write_text("".join(f"{name}{n}\n" for n in range(500)))
        data = prepare(tmp_path, data__validation=0.1, data__seq_len=8192)
        splits.append((set(texts(epoch(data))), set(texts(Samples(data.plan, data.root).validation([0])))))
    (train, held), (more_train, more_held) = splits
    assert 25 < len(held) < 75
    assert (train < more_train, held < more_held, more_train & more_held) == (True, True, set())
    apart = prepare(tmp_path / "a.txt", data__validation=[tmp_path / "b.txt"]).report
    assert (apart["sources"][0]["documents"], apart["validation"]["documents"]) == (500, 500)


def test_the_packing_never_changes_between_releases(prepare, corpus, tmp_path):
    chats = (json.dumps({"prompt": str(n), "completion": "a" * (n % 23)}) for n in range(1, 99))
    (chat := tmp_path / "chat.jsonl").write_text("\n".join(chats))
    rows = epoch(prepare(corpus, chat, data__seq_len=100, data__validation=0.1))
    assert zlib.crc32(rows.input_ids.tobytes() + rows.labels.tobytes()) == 2065757906
