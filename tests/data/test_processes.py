"""Many conversations are tokenised in several processes, with the same result as in one."""

import json
import os
import signal

import psutil
import pytest

from packtrain import InputError, RunError
from packtrain.data.cache import parts, reading
from packtrain.data.cache.processes import TokenizingProcesses
from packtrain.data.documents.records import Conversation
from packtrain.data.documents.tokenizer import load_codec
from packtrain.data.prepare import prepare_data
from tests.support.conversations import A, Q, turn


def workers():
    return [
        each for each in psutil.Process().children() if "packtrain.data.cache.processes" in " ".join(each.cmdline())
    ]


def test_the_cache_has_the_same_parts_and_no_process_stays(make_recipe, tmp_path, monkeypatch):
    records = [{"messages": [turn("user", f"{number}?"), A]} for number in range(60)]
    (path := tmp_path / "chats.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    monkeypatch.setattr(parts, "PART_BYTES", 1000)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})

    def prepared(name):
        counts = []
        recipe = make_recipe(data__sources=[path], data__cache=tmp_path / name)
        prepare_data(recipe, 263, progress=lambda *_: counts.append(len(workers())))
        return max(counts), {each.name: each.read_bytes() for each in (tmp_path / name).glob("**/parts/*.npy")}

    alone = prepared("alone")
    monkeypatch.setattr(reading, "_WORTH_PROCESSES", 0)
    assert (alone[0], len(alone[1]) > 2) == (0, True)
    assert prepared("together") == (2, alone[1])
    assert workers() == []


def test_a_workers_error_comes_back_and_a_killed_worker_is_reported(tmp_path):
    arguments = load_codec(None, "{% if %}", tmp_path), [Conversation([Q, A], [1])]
    processes = TokenizingProcesses(1)
    with pytest.raises(InputError, match=r"data\.chat_template, line 1"):
        processes.submit(*arguments).result()
    (worker,) = workers()
    os.kill(worker.pid, signal.SIGKILL)
    with pytest.raises(RunError, match="ended with status -9"):
        processes.submit(*arguments).result()
    processes.close()
