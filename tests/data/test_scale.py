"""Only what is new is read, large files are read in ranges, and tokens are read from wherever they are."""

import gc
import gzip
import json
import os
import shutil
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from packtrain import InputError
from packtrain.data.cache import parts, reading, spans
from packtrain.data.cache.checksums import DamagedCache, write_checksum
from packtrain.data.cache.pruning import list_cache, prune_cache
from packtrain.data.cache.reading import Tokenizing
from packtrain.data.cache.store import PAYLOAD, Store
from packtrain.data.cache.token_files import FETCHED, TokenFiles
from packtrain.data.documents import sources
from packtrain.data.order import samples
from packtrain.data.prepare import prepare_data
from packtrain.storage.location import Location
from tests.support.object_store import metered
from tests.support.prepared_data import epoch

TEXTS = [f"{number} é{'x' * (number * 37 % 211)}" for number in range(101)]
LINES = [json.dumps({"text": text}, ensure_ascii=False) for text in TEXTS]


class Filling(Tokenizing):
    fills_the_store = True


@pytest.fixture
def read_files(monkeypatch):
    """The name of each file, or range of one, that is parsed."""
    names, file_records = [], sources.file_records

    def noting(location, *arguments, **options):
        names.append(location.name)
        return file_records(location, *arguments, **options)

    monkeypatch.setattr(sources, "file_records", noting)
    return names


def same(one, other):
    one, other = epoch(one), epoch(other)
    return np.array_equal(one.input_ids, other.input_ids) and np.array_equal(one.labels, other.labels)


def parquet():
    pyarrow.parquet.write_table(pa.table({"text": TEXTS}), sink := pa.BufferOutputStream(), row_group_size=7)
    return sink.getvalue().to_pybytes()


@pytest.mark.parametrize(
    ("name", "content", "is_cut"),
    [
        ("a.jsonl", "\n".join(LINES).encode(), True),
        ("windows.jsonl", "\r\n\r\n".join(LINES).encode("utf-8-sig"), True),
        ("a.txt", "\n".join([*TEXTS, "y" * 3000, ""]).encode(), True),
        ("a.parquet", parquet(), True),
        ("mac.txt", "\r".join(TEXTS).encode(), False),
        ("wide.jsonl", "\n".join(LINES).encode("utf-16"), False),
        ("array.json", json.dumps([{"text": text} for text in TEXTS], indent=1).encode(), False),
        ("packed.jsonl", gzip.compress("\n".join(LINES).encode(), 0), False),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_files_ranges_give_its_documents_with_their_lines(prepare, tmp_path, monkeypatch, name, content, is_cut):
    (path := tmp_path / name).write_bytes(content)
    whole = prepare(path, data__cache=tmp_path / "whole")
    monkeypatch.setattr(spans, "SPAN_BYTES", 499)
    cut = prepare(path, data__cache=tmp_path / "cut")
    assert same(whole, cut)
    assert epoch(whole).documents == epoch(cut).documents
    assert (len(list(cut.root.glob("parts/*.npy"))) > 3) == is_cut


@pytest.mark.parametrize(("bad", "problem"), [("{oops", "not valid"), ('{"prompt": "a", "completion": "b"}', "mixes")])
@pytest.mark.parametrize("at", [1, 50, 100])
def test_an_error_in_a_later_range_names_its_line(prepare, tmp_path, monkeypatch, bad, problem, at):
    monkeypatch.setattr(spans, "SPAN_BYTES", 101)
    (path := tmp_path / "a.jsonl").write_text("\n".join([*LINES[:at], bad, *LINES[at:]]))
    with pytest.raises(InputError, match=rf"a\.jsonl, line {at + 1}: .*{problem}"):
        prepare(path, data__cache=tmp_path / "cache")
    report = prepare(path, data__cache=tmp_path / "cache", data__broken="skip").report["sources"][0]
    assert (report["documents"], report["skipped"]) == (101, {"broken": 1})
    assert f"line {at + 1}: " in report["first_broken"]


def test_only_a_new_file_is_read_and_the_samples_are_those_of_a_fresh_cache(prepare, tmp_path, read_files):
    (folder := tmp_path / "files").mkdir()
    for name in "bdf":
        (folder / f"{name}.txt").write_text("\n".join(name + text for text in TEXTS))
    prepare(folder, data__cache=tmp_path / "cache")
    for name in "aeg":
        read_files.clear()
        (folder / f"{name}.txt").write_text(f"{name} is new")
        grown = prepare(folder, data__cache=tmp_path / "cache")
        assert read_files == [f"{name}.txt"]
    fresh = prepare(folder, data__cache=tmp_path / "fresh")
    assert same(grown, fresh)
    assert epoch(grown).documents == epoch(fresh).documents


def test_the_first_releases_parts_are_found_though_it_cut_them_otherwise(prepare, tmp_path, monkeypatch, read_files):
    released = Path(__file__).parents[1] / "released/1e8d51e"
    shutil.copytree(released / "cache", tmp_path / "cache")
    monkeypatch.setattr(spans, "SPAN_BYTES", 499)
    with monkeypatch.context() as patch:
        patch.setattr(reading, "tokenize", None)
        first = prepare(released / "corpus.jsonl", data__cache=tmp_path / "cache")
    assert same(first, prepare(released / "corpus.jsonl", data__cache=tmp_path / "fresh"))
    (folder := tmp_path / "more").mkdir()
    shutil.copy(released / "corpus.jsonl", folder)
    (folder / "a.txt").write_text("new")
    read_files.clear()
    prepare(folder, data__cache=tmp_path / "cache")
    assert read_files == ["a.txt"]


def test_a_large_file_is_known_by_its_times_and_an_edit_is_noticed(prepare, tmp_path, monkeypatch, read_files):
    monkeypatch.setattr(sources, "_STAMPED_ABOVE", 0)
    (path := tmp_path / "a.txt").write_text("before")
    digests = prepare(path).digests
    assert (prepare(path).digests, len(read_files)) == (digests, 1)
    assert prepare(shutil.copy(path, tmp_path / "b.txt")).digests == digests
    path.write_text("after!")
    assert prepare(path).digests != digests


def test_a_new_head_reads_no_source_and_a_node_keeps_to_its_budget(
    make_recipe, bucket, tmp_path, monkeypatch, read_files
):
    monkeypatch.setattr(parts, "PART_BYTES", 20_000)
    content = "\n".join(f"{number} {'xyz' * 900}" for number in range(41)).encode()
    (source := bucket / "text/a.txt").write(content)
    recipe = make_recipe(data__sources=str(source.parent), run__dir=str(bucket / "run"), data__seq_len=4001)

    def on_head(name, **overrides):
        return prepare_data(recipe.override({"data.cache": tmp_path / name} | overrides), 263, Filling())

    first = on_head("first")
    read_files.clear()
    source.remove()
    (source := bucket / "text/renamed.txt").write(content)
    second = on_head("second", **{"data.disk_budget_gb": 7e-5})
    assert (read_files, same(first, second), list(second.root.glob("parts/*"))) == ([], True, [])
    assert 0 < (second.root / FETCHED).stat().st_size <= 70_000
    assert on_head("third", **{"data.seq_len": 5003}).report["sources"][0]["documents"] == 41
    assert read_files == []

    damaged = first.plan.store.folder / first.files()[-1]
    damaged.write(bytes(damaged.size()))
    with pytest.raises(DamagedCache, match=r"token store's file .*\.npy is (damaged|missing)"):
        epoch(fourth := on_head("fourth"))
    fourth.withdraw()
    assert same(first, on_head("fourth"))

    source.write(content.replace(b"xyz", b"abc", 1))
    assert on_head("second").digests != first.digests


@pytest.mark.parametrize("name", ["a.txt", "a.txt.gz"])
def test_a_source_in_a_bucket_is_read_in_few_requests_and_then_not_at_all(prepare, store, tmp_path, name):
    content = "\n".join(np.random.default_rng(n).bytes(5000).hex() for n in range(300)).encode()
    (store.bucket / name).write(gzip.compress(content, 1) if name.endswith("gz") else content)
    with metered(store) as (bucket, meter):
        prepare(str(bucket / name), data__cache=tmp_path)
        requests, received = meter.requests, meter.received
        prepare(str(bucket / name), data__cache=tmp_path)
    assert (requests < 20, meter.received - received < 10_000) == (True, True)


def test_a_second_run_takes_its_tokens_from_the_store_of_the_first(make_recipe, tmp_path, read_files):
    recipe = make_recipe(data__cache=tmp_path / "cache", data__store=tmp_path / "store", data__disk_budget_gb=0)
    first = prepare_data(recipe, 263, Filling())
    assert not list(first.root.glob("parts/*"))
    read_files.clear()
    second = prepare_data(make_recipe(data__cache=tmp_path / "cache"), 263)
    assert (read_files, same(first, second)) == ([], True)


@given(st.integers(0, 3 * PAYLOAD), st.sampled_from([0, 1, PAYLOAD - 1, PAYLOAD, 2 * PAYLOAD, 9001]), st.data())
def test_any_range_of_a_stored_file_is_read_and_checked(tmp_path_factory, seed, size, data):
    store, content = Store(Location.of(tmp_path_factory.mktemp("store"))), np.random.default_rng(seed).bytes(size)
    store.put("file", content)
    files = TokenFiles(tmp_path_factory.mktemp("cache"), store, None)
    offset = data.draw(st.integers(0, size))
    length = data.draw(st.integers(0, size - offset))
    assert (store.get("file"), files.read("file", offset, length)) == (content, content[offset : offset + length])
    stored = (store.folder / "file").read()
    (store.folder / "file").write(stored[: data.draw(st.integers(0, len(stored) - 1))])
    assert store.get("file") is None


@pytest.mark.parametrize("window", [2, 5])
def test_a_samples_documents_are_found_however_uneven_their_lengths(prepare, tmp_path, monkeypatch, window):
    (path := tmp_path / "a.txt").write_text("\n".join(f"{n}{'x' * (9000 * (n % 97 == 0))}" for n in range(700)))
    data = prepare(path, data__seq_len=61)
    monkeypatch.setattr(samples, "_WINDOW", 1000)
    expected = epoch(data)
    monkeypatch.setattr(samples, "_WINDOW", window)
    assert np.array_equal(epoch(data).input_ids, expected.input_ids)


def test_pruning_spares_what_is_in_use_or_recent(prepare, tmp_path, read_files):
    for name in "ab":
        (tmp_path / f"{name}.txt").write_text("\n".join(name + text for text in TEXTS))
    cache = tmp_path / "cache"
    live = prepare(tmp_path / "a.txt", data__cache=cache)
    expected = epoch(live).input_ids
    prepare(tmp_path / "b.txt", data__cache=cache)
    gc.collect()
    assert {(Path(item.name).name, item.in_use) for item in list_cache(cache)} == {("a.txt", True), ("b.txt", False)}
    assert prune_cache(cache, 1) == ([], 0)
    removed, freed = prune_cache(cache, 0)
    assert ([Path(item.name).name for item in removed], freed > 20_000) == (["b.txt"], True)
    assert [len(list(live.root.glob(kind))) for kind in ("parts/*.npy", "packings/*/starts", "spans/*.sum")] == [1] * 3
    assert np.array_equal(epoch(live).input_ids, expected)


def test_an_earlier_runs_bucket_that_is_away_is_asked_only_once(make_recipe, bucket, tmp_path, monkeypatch):
    def recipe(number, **more):
        (path := tmp_path / f"{number}.txt").write_text(f"document {number} " * 9)
        return make_recipe(data__sources=[path], data__cache=tmp_path / "cache", **more)

    def names(location, *arguments, real=Location.names, **options):
        if location.is_local:
            return real(location, *arguments, **options)
        asked.append(location)
        raise OSError("the bucket is away")

    asked = []
    prepare_data(recipe(0, run__dir=str(bucket / "away")), 263, Filling())
    monkeypatch.setattr(Location, "names", names)
    assert [prepare_data(recipe(number), 263).iterations for number in (1, 2)] == [8, 8]
    assert len(asked) == 1


def test_a_file_that_is_damaged_between_two_reads_of_a_batch_is_not_trained_on(tmp_path):
    (path := tmp_path / "part").write_bytes(b"tokens")
    write_checksum(path)
    files = TokenFiles(tmp_path, None, None)
    assert files.read("part", 0, 3) == b"tok"
    os.utime(path)
    assert files.read("part", 3, 3) == b"ens"
    time.sleep(0.02)  # a file's times move in ticks
    path.write_bytes(bytes(6))
    with pytest.raises(DamagedCache, match="is damaged"):
        files.read("part", 3, 3)
