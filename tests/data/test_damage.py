"""A token cache that was damaged, and a source that changes while it is read."""

import json
import shutil

import numpy as np
import pytest

from packtrain import InputError
from packtrain.data.cache import parts
from packtrain.data.cache.checksums import DamagedCache
from packtrain.data.cache.store import BLOCK, Store
from packtrain.storage.location import Location
from tests.support.prepared_data import epoch


def zero(path):
    size = path.stat().st_size
    with path.open("r+b") as file:
        file.seek(size // 2)
        file.write(bytes(size // 4))


@pytest.mark.parametrize(
    "files", ["parts/*.npy", "parts/*.npz", "corpora/*/entries", "packings/*/entries", "packings/*/starts"]
)
@pytest.mark.parametrize("released", [False, True])
def test_zeroed_bytes_are_noticed_and_the_cache_is_built_again(prepare, corpus, tmp_path, files, released):
    data = prepare(corpus, data__cache=tmp_path)
    expected = epoch(data).input_ids
    for path in tmp_path.rglob("*.sum") if released else ():  # an earlier release wrote none
        path.unlink()
    (damaged, *_) = data.root.glob(files)
    zero(damaged)
    before = damaged.read_bytes()
    assert np.array_equal(epoch(prepare(corpus, data__cache=tmp_path)).input_ids, expected)
    assert damaged.read_bytes() != before


@pytest.mark.parametrize(("damage", "word"), [(zero, "damaged"), (lambda path: shutil.rmtree(path.parent), "missing")])
def test_damage_during_a_run_names_the_file(prepare, corpus, tmp_path, damage, word):
    data = prepare(corpus, data__cache=tmp_path)
    epoch(data)
    damage(part := next(data.root.glob("parts/*.npy")))
    with pytest.raises(DamagedCache, match=f"{part} is {word}"):
        epoch(data)


def test_a_source_that_is_edited_while_it_is_read_is_not_cached(prepare, corpus, tmp_path, monkeypatch):
    source, store = shutil.copy(corpus, tmp_path / "source.jsonl"), parts.store_part

    def store_and_edit(*arguments):
        source.write_text(corpus.read_text() + json.dumps({"text": "late"}) + "\n")
        return store(*arguments)

    monkeypatch.setattr(parts, "store_part", store_and_edit)
    with pytest.raises(InputError, match=r"source\.jsonl changed while it was being read"):
        prepare(source, data__cache=tmp_path / "cache")
    assert list(tmp_path.glob("cache/*/corpora/*/description.json")) == []


def test_a_bad_read_costs_the_store_its_file_only_if_the_file_is_bad(tmp_path):
    (store := Store(Location.of(tmp_path))).put("parts/a", b"tokens" * 999)
    assert store.checked(bytes(BLOCK), "parts/a", 0, 2) == b"tokens" * 999
    (tmp_path / "parts/a").write_bytes(bytes(BLOCK))
    assert (store.get("parts/a"), store.has("parts/a")) == (None, False)
