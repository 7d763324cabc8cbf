"""What `submit` finds before it sends a job."""

import json

import pytest

import packtrain
from packtrain.jobs import checks
from packtrain.runs import lock
from packtrain.storage.location import Location

NOWHERE = "http://127.0.0.1:9"  # never reached, since each of these mistakes is found first
TURNS = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]


def unchecked(recipe, accept_changes=False, has_run_before=False):
    return "\n".join(checks.check_locally(recipe.anchored(), accept_changes).unchecked(has_run_before))


@pytest.mark.parametrize(
    ("lines", "overrides", "problem"),
    [
        (['{"text": "a"}', "{oops"], {}, r"a\.jsonl, line 2: not valid JSON"),
        (['{"body": "a"}'], {}, r"a\.jsonl, line 1: .*body"),
        (['{"text": ""}'], {}, "has no documents to train on"),
        (['{"input_ids": [1, 2]}', '{"input_ids": [1, 999]}'], {}, r"a\.jsonl, line 2: token id 999"),
        (['{"text": "a"}'], {"objective": "dpo"}, r"a\.jsonl, line 1: .*chosen"),
        ([json.dumps({"messages": TURNS})], {"data.chat_template": "{{ 'x' }}"}, r"a\.jsonl, line 1: .*template"),
        (['{"text": "a"}'], {"parallel.tensor": 10}, r"parallel\.tensor is 10"),
        (['{"text": "a"}'], {"data.validation": ["missing.jsonl"]}, r"data\.validation\.0\.path: missing"),
    ],
)
def test_a_mistake_is_named_before_the_cluster_is_asked(make_recipe, tmp_path, lines, overrides, problem):
    (path := tmp_path / "a.jsonl").write_text("\n".join(lines))
    with pytest.raises(packtrain.InputError, match=problem):
        packtrain.submit(make_recipe(data__sources=path).override(overrides), NOWHERE)


def test_only_the_first_records_are_read_and_skipping_still_counts(make_recipe, tmp_path):
    (late := tmp_path / "late.jsonl").write_text('{"text": ""}\n' * 200 + "{oops")
    (early := tmp_path / "early.jsonl").write_text('{oops\n{"text": "a"}')
    assert unchecked(make_recipe(data__sources=late)) == ""
    assert unchecked(make_recipe(data__sources=early, data__broken="skip")) == ""


def test_what_only_the_cluster_has_is_named_as_unchecked(make_recipe, tmp_path):
    sources = ["/cluster/a.jsonl", {"hub": "org/set"}]
    elsewhere = {"model": {"source": "/cluster/model"}, "data.sources": sources, "run.dir": "/cluster/runs/a"}
    text = unchecked(make_recipe().override(elsewhere | {"objective": "installed.there:Loss"}))
    for name in ("/cluster/model", "/cluster/a.jsonl", "org/set", "/cluster/runs/a", "installed.there:Loss"):
        assert name in text
    assert "differs" in unchecked(make_recipe(), has_run_before=True)
    (path := tmp_path / "a.jsonl").write_text("{oops")
    with pytest.raises(packtrain.InputError, match="line 1"):  # a record's shape needs no model
        unchecked(make_recipe(model={"source": "/cluster/model"}, data__sources=path))


def test_a_changed_key_is_refused_as_the_job_would_refuse_it(bare, make_recipe):
    recipe = make_recipe(train__iterations=3, phases=[{"start": 2, "set": {"optim.clip": 2}}])
    bare.run(recipe)
    refused = {
        "optim.lr=1": r"optim\.lr: 0\.003 before, 1\.0 now.*phase from iteration 4",
        "seed=1": "seed: 0 before, 1 now.*No phase",
        "model.config.rms_norm_eps=0.1": r"model\.config\.rms_norm_eps",
        "lora={}": "its tensors do not fit",
        "phases=[{start: 3, set: {optim.lr: 1}}]": r"phases\.0 sets optim\.lr from iteration 3",
    }
    for override, problem in refused.items():
        with pytest.raises(packtrain.InputError, match=problem):
            packtrain.submit(recipe.override([override]), NOWHERE)
    future = [{"start": 2, "set": {"optim.clip": 2}}, {"start": 4, "set": {"optim.lr": 1}}]
    for allowed in ({}, {"train.iterations": 9, "parallel.data": 2, "batch.micro_size": 1}, {"phases": future}):
        assert "documents" in unchecked(recipe.override(allowed))
    assert "documents" in unchecked(recipe.override({"optim.lr": 1, "seed": 1}), accept_changes=True)


def test_a_live_driver_is_named_and_a_dead_one_on_another_host_is_not(tmp_path, monkeypatch):
    folder = Location.of(tmp_path)
    with lock.RunLock(folder) as held:
        with pytest.raises(packtrain.InputError, match=f"already running \\(process {held.holder['pid']}"):
            checks.refuse_a_live_run(folder, [])
        record = (folder / "driver.json").read_json()
    monkeypatch.setattr(lock, "LEASE_SECONDS", 0.5)
    monkeypatch.setattr(lock, "RENEW_SECONDS", 0.05)
    (folder / "driver.json").write_json(record | {"space": "elsewhere", "renewed": lock.time.time()})
    assert lock.live_driver(folder)
    checks.refuse_a_live_run(folder, [])
