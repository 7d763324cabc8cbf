import errno
import json
import os

import numpy as np
import pytest
from safetensors.numpy import load_file

from packtrain import InputError
from packtrain.checkpoint.shards import StateReader, write_shard
from packtrain.checkpoint.snapshot import Slot
from packtrain.checkpoint.state import DamagedState, Progress, plan_shard
from packtrain.checkpoint.store import FORMAT_VERSION, CheckpointStore
from packtrain.storage import retries
from packtrain.storage.location import Location
from packtrain_models.boxes import Box, Slice
from tests.support.small_checkpoints import TABLE, VALUES, WHOLE, save


@pytest.fixture
def store(tmp_path):
    return CheckpointStore(Location.of(tmp_path))


def test_any_slice_is_read_back_and_shards_are_plain_safetensors(store):
    save(store, 1)
    assert np.array_equal(
        StateReader(store.open(1).state).read("w", Box(1, 6, 2, 4), "exp_avg_sq"), VALUES["exp_avg_sq"][1:6, 2:4]
    )
    assert np.array_equal(load_file(store.shard_file(1, 0, "a").path)["exp_avg/w[2:3,0:3]"], VALUES["exp_avg"][2:3, :3])


def test_only_the_newest_are_kept_and_an_unfinished_one_never_counts(store):
    for iteration in (1, 2, 3):
        save(store, iteration, keep=2)
    save(store, 4, commit=False)
    (store.folder(4) / "manifest.json.0123abcd.tmp").write(b"{")
    assert store.iterations() == [2, 3]
    assert store.remove_unfinished() == [4]
    assert len(store.root.names()) == 2


def test_weights_that_are_not_known_to_be_unfinished_are_never_removed(store):
    save(store, 1)
    (store.folder(1) / "manifest.json").remove()
    before = store.folder(1).names()
    save(store, 2, keep=1)
    assert (store.remove_unfinished(), store.unexplained(), store.folder(1).names()) == ([], [1], before)


@pytest.mark.parametrize("damage", ["missing", "short", "manifest cut", "manifest edited"])
def test_a_damaged_checkpoint_is_passed_over(store, damage):
    save(store, 1)
    save(store, 2)
    shard, manifest = store.shard_file(2, 1, "a"), store.folder(2) / "manifest.json"
    {
        "missing": shard.remove,
        "short": lambda: os.truncate(shard.path, 100),
        "manifest cut": lambda: os.truncate(manifest.path, 100),
        "manifest edited": lambda: manifest.write(manifest.read().replace(b'"iteration": 2', b'"iteration": 3')),
    }[damage]()
    passed = []
    assert next(store.newest_first(lambda iteration, _: passed.append(iteration))).iteration == 1
    assert passed == [2]


@pytest.mark.parametrize(("back", "where"), [(0, "at its end"), (1, "in w")])
def test_a_flipped_bit_fails_its_checksum(store, back, where):
    save(store, 1)
    shard = store.shard_file(1, 1, "a")
    data = bytearray(shard.read())
    data[-1 - back * store.open(1).state.shards[1].checksum_bytes] ^= 1
    shard.write(data)
    with pytest.raises(DamagedState, match=f"fails its checksum {where}"):
        StateReader(store.open(1).state).read("w", WHOLE, "exp_avg_sq")


def test_a_newer_format_is_refused_and_not_taken_for_damage(store):
    save(store, 1)
    manifest = store.folder(1) / "manifest.json"
    manifest.write(json.dumps(manifest.read_json() | {"version": FORMAT_VERSION + 1}).encode())
    with pytest.raises(InputError, match="upgrade"):
        store.open(1)


def test_a_slot_outlives_its_writer():
    slot = Slot(3)
    slot.write(0, b"abc")
    slot.stamp = 7
    adopted = Slot(3, slot.path)
    slot.close()
    assert (adopted.read(0, 3), adopted.stamp) == (b"abc", 7)


def test_a_slot_that_is_being_overwritten_gives_nothing():
    shard = plan_shard([Slice("w", WHOLE)], TABLE)
    slot = Slot(shard.size)
    slot.stamp = 7
    assert len(slot.values(shard, 7)(0, "exp_avg_sq")) == 4 * WHOLE.size
    slot.stamp = 0
    assert slot.read_if(7, 0, 3) == b""
    with pytest.raises(DamagedState, match="overwritten"):
        slot.values(shard, 7)(0, "weight")


def test_a_transient_fault_of_the_storage_is_retried_and_a_full_disk_is_not(store, monkeypatch):
    monkeypatch.setattr(retries, "RETRY_DELAYS", (0, 0))
    faults = [OSError(errno.ENOSPC, "full"), OSError(errno.EIO, "passing"), OSError("AWS Error SLOW_DOWN")]

    def values(number, kind):
        if faults and kind == "exp_avg":
            raise faults.pop(0)
        return VALUES[kind].tobytes()

    shard, file = plan_shard([Slice("w", WHOLE)], TABLE), store.shard_file(1, 0, "a")
    with pytest.raises(OSError, match="full"):
        write_shard(shard, values, file)
    assert store.folder(1).names() == []
    store.commit(Progress(1), [write_shard(shard, values, file)], {}, TABLE)
    assert np.array_equal(StateReader(store.open(1).state).read("w", WHOLE, "exp_avg"), VALUES["exp_avg"])
