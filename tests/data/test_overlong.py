"""A conversation that is longer than a sample is an error by default, wherever it is."""

import json
import re

import pytest

from packtrain import InputError
from packtrain.data.report import describe_data


def chats(path, *lengths):
    path.write_text("".join(json.dumps({"prompt": f"{path.stem}?", "completion": "a" * n}) + "\n" for n in lengths))
    return path


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        ({}, "data.seq_len"),
        ({"data__seq_len": 200, "phases": [{"start": 3, "set": {"data.seq_len": 37}}]}, "phases.0.set.data.seq_len"),
    ],
)
def test_the_error_counts_training_and_validation_and_its_length_holds_them_all(prepare, tmp_path, settings, key):
    source, settings = chats(tmp_path / "a.jsonl", 3, 50, 61), settings | {"data__validation": [tmp_path / "b.jsonl"]}
    chats(tmp_path / "b.jsonl", 5, 97)
    with pytest.raises(InputError, match=r"3 of 5 conversations are longer .* 118 tokens .*b\.jsonl, line 2") as error:
        prepare(source, **settings)
    assert re.search(r"Set (\S+) to hold", str(error.value))[1] == f"{key}=118"
    report = prepare(source, **settings, **{key: 118}).report
    assert (report["sources"][0]["documents"], report["validation"]["documents"]) == (3, 2)


@pytest.mark.parametrize(("policy", "said"), [("truncate", "1 truncated, 0 left"), ("drop", "0 truncated, 1 left")])
def test_what_validation_loses_is_counted(prepare, tmp_path, policy, said):
    source, held_out = chats(tmp_path / "a.jsonl", 3), [chats(tmp_path / "b.jsonl", 5, 97)]
    with pytest.raises(InputError, match="1 of 2 conversations is longer"):
        prepare(source, data__validation=held_out)
    report = prepare(source, data__validation=held_out, data__overlong=policy).report
    assert f"overlong records: {said}" in "\n".join(describe_data(report))
