"""A recipe with `rollouts` before anything is sampled: its prompts, its plan, its replay and its errors."""

import io
import json
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from packtrain import InputError, Recipe
from packtrain.cli.tools_text import layouts
from packtrain.cluster.sampler_places import SamplerPlace, places_beside
from packtrain.data.prompt_sets import prompts_of
from packtrain.data.step_source import step_source_of
from packtrain.data.steps.reading import read_rows
from packtrain.data.steps.settings import StepSettings
from packtrain.data.steps.store import StepStore
from packtrain.metrics.log import Log
from packtrain.node.calls import WeightOffer
from packtrain.preparation.prepared_run import PreparedRun
from packtrain.runs.folder import RunFolder
from packtrain.runs.stored_steps import with_the_run_to_replay
from packtrain.sampling.rollouts import advantages_of
from packtrain.storage.location import Location
from packtrain.tools.plan.command import plan
from packtrain.tracking.relay import _point


def write(path, records):
    path.write_text("".join((each if isinstance(each, str) else json.dumps(each)) + "\n" for each in records))
    return path


def sums(numbers):
    return [{"question": f"{n}+1", "answer": f"#### {n + 1}", "weight_of_it": 0.50} for n in numbers]


@pytest.fixture
def grpo(make_recipe, tmp_path):
    base = {"objective": "policy", "rollouts": {"reward": "final_number", "max_tokens": 5}, "batch": {"global_size": 3}}
    return lambda **more: make_recipe(**base | {"data__sources": [write(tmp_path / "a.jsonl", sums(range(11)))]} | more)


def prepared(recipe):
    return PreparedRun.prepare(recipe, Log(quiet=True))


def asked(recipe):
    data = prepared(recipe).data
    return [prompt for n in range(data.iterations) for prompt in prompts_of(n + 1, data.plan, data.corpora)]


def questions(recipe):
    return [each.record["question"] for each in asked(recipe)]


def test_each_epoch_has_every_prompt_once_in_an_order_that_only_the_seed_and_the_records_decide(grpo, tmp_path):
    order = questions(grpo(train__epochs=3))
    assert [len(set(order[start : start + 11])) for start in (0, 11, 22)] == [11] * 3 and len(order) == 33
    assert order[:11] != order[11:22] and order != questions(grpo(train__epochs=3, seed=1))
    write(tmp_path / "part-1.jsonl", sums(range(10, 3, -1)))
    write(tmp_path / "part-2.jsonl", sums(range(4)))
    assert questions(grpo(train__epochs=3, data__sources=[f"{tmp_path}/part-*"])) == order
    phases = [{"start": 3, "set": {"batch.global_size": 2, "data.seq_len": 41}}]
    assert questions(grpo(phases=phases)) == order[:18]


def test_sources_mix_by_their_weights(grpo, tmp_path):
    sources = [{"path": tmp_path / "a.jsonl", "weight": 3}, {"path": write(tmp_path / "b.jsonl", sums([50, 60]))}]
    counts = Counter(each.place.partition(",")[0][-7:] for each in asked(grpo(data__sources=sources)))
    assert counts == {"a.jsonl": 18, "b.jsonl": 6}


def test_the_reward_gets_the_whole_record_and_the_model_only_the_prompt(grpo, tmp_path):
    turns = [{"role": "user", "content": "2+2"}, {"role": "assistant", "content": "4"}]
    source = write(tmp_path / "chat.jsonl", [{"messages": turns, "meta": {"level": 1.5}}])
    prompt = asked(grpo(data__sources=[source]))[0]
    assert prompt.ids.tolist() == [*b"user: 2+2", 256, *b"assistant: "]
    assert prompt.record == {"messages": turns, "meta": {"level": 1.5}}
    (table := tmp_path / "table.csv").write_text("Sum,Result\n2+2,4\n")
    source = {"path": table, "columns": {"prompt": "Sum", "completion": "Result"}}
    prompt = asked(grpo(data__sources=[source], rollouts__chat=False))[0]
    assert (bytes(prompt.ids.tolist()), prompt.record["answer"], prompt.record["Sum"]) == (b"2+2", "4", "2+2")


@pytest.mark.parametrize(
    ("record", "message", "way_out"),
    [
        ({"question": "9" * 20, "answer": "1"}, "its 38 tokens and rollouts.max_tokens", {"data__overlong": "drop"}),
        ({"question": "?"}, "final_number cannot grade it: it has no answer", {"data__broken": "skip"}),
        ({"answer": "1"}, "there is no prompt", {"data__broken": "skip"}),
        ({"question": "?", "answer": "1", "image": "a.png"}, "the field image holds", {"data__broken": "skip"}),
        ('{"question": ', "", {"data__broken": "skip"}),
    ],
)
def test_a_bad_prompt_is_named_with_its_line_or_passed_over_on_request(grpo, tmp_path, record, message, way_out):
    source = write(tmp_path / "b.jsonl", [*sums(range(2)), record])
    with pytest.raises(InputError, match=rf"data\.sources\.0: .*b\.jsonl, line 3: {message}"):
        prepared(grpo(data__sources=[source]))
    (report,) = prepared(grpo(data__sources=[source], **way_out)).data.report["sources"]
    assert (report["documents"], sum(report["skipped"].values())) == (2, 1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"objective": "lm"}, "rollouts: cannot train the lm objective"),
        ({"data__sources": []}, "rollouts: takes its prompts from data.sources"),
        ({"data__validation": 0.1}, "data.validation: cannot be had with rollouts"),
        ({"train__tokens": 1000}, "train.tokens: cannot be had with rollouts"),
        ({"rollouts__group": 1}, "use 2 or more"),
        ({"rollouts__reward": "is_right"}, "must be exact_match, final_number, or package.module:function"),
        ({"rollouts__reward": lambda record, text: 1}, "no lambda"),
        ({"rollouts__reward": "no_such_module:f"}, "rollouts.reward no_such_module:f cannot be loaded"),
        ({"objective__max_tokens": 9}, "only loss: dr_grpo"),
        ({"sampler": {"replicas": [3, 1]}}, r"use \[1, 3\]"),
        ({"sampler": {"engine": "transformers", "python": "x"}}, "only vLLM uses"),
        ({"evaluation": {"tasks": [{"path": "a", "max_tokens": 3}]}}, "add score"),
        ({"model": {"preset": "tiny-moe"}, "moe": {"balance": "bias", "accept_export_without_bias": True}}, "sampler"),
    ],
)
def test_what_does_not_go_with_rollouts_is_refused_by_name(grpo, settings, message):
    with pytest.raises(InputError, match=message):
        prepared(grpo(**settings))


def test_dr_grpo_divides_by_the_longest_answer_and_the_default_loss_keeps_its_identity(grpo):
    assert prepared(grpo(objective__loss="dr_grpo")).objective.arguments["max_tokens"] == 5
    assert prepared(grpo(objective__loss="dapo")).objective.arguments.keys() == {"clip", "beta", "temperature"}


@pytest.mark.parametrize(
    ("changes", "replays"),
    [
        ({}, True),
        ({"parallel.data": 2, "train.iterations": 3, "sampler.shared": True}, True),
        ({"optim.lr": 1e-5}, False),
        ({"rollouts.group": 4}, False),
        ({"data.replay": None}, False),
    ],
)
def test_a_runs_own_recipe_replays_its_rollouts_only_while_they_are_this_models(grpo, tmp_path, changes, replays):
    recipe = grpo().anchored()
    folder = RunFolder(Location.of(recipe.run.dir))
    folder.write_recipe(recipe, None)
    folder.write_summary({"state": "finished"})
    other = Recipe.load(recipe.run.dir, {"run.dir": tmp_path / "other"} | changes)
    found = with_the_run_to_replay(other, RunFolder(Location.of(other.run.dir)), step_source_of(other))
    assert found.data.replay == (recipe.run.dir if replays else None)


def test_advantages_are_centred_in_their_group_and_scaled_as_asked():
    rewards = np.array([[0.1, 0.1, 0.1], [0, 1, 5]])
    centred = rewards - rewards.mean(1, keepdims=True)
    divisors = {"none": 1, "batch": rewards.std(ddof=1) + 1e-4, "group": rewards.std(1, ddof=1, keepdims=True) + 1e-4}
    for scale, divisor in divisors.items():
        found = advantages_of(rewards.tolist(), scale)
        assert found[0] == [0, 0, 0] and found[1] == pytest.approx((centred / divisor)[1])


def test_a_steps_settings_are_stored_with_it_and_a_step_without_any_still_opens(grpo, tmp_path):
    rows = read_rows([{"input_ids": [1, 2]}], prepared(grpo()).data.codec, None).rows
    store, settings = StepStore(Location.of(tmp_path)), StepSettings(0.0, {"metrics": {"größe": 1.5, "gap": None}})
    store.write(1, replace(rows, settings=settings))
    assert store.read(1).settings == settings
    np.savez(content := io.BytesIO(), tokens=rows.tokens, lengths=rows.lengths, rows=rows.rows, pairs=False)
    store.file(2).write(content.getvalue())
    assert store.read(2).settings == StepSettings()


def test_a_steps_metrics_reach_the_trackers_under_names_that_they_accept():
    point = _point({"iteration": 1, "time": 0.0, "reward": 0.5, "metrics": {"env/a.b": 2.0, "gap": None}})
    assert point.values == {"iteration": 1, "reward": 0.5, "metrics/env/a_b": 2}


def test_shared_samplers_get_whole_sets_of_the_gpus_of_one_node():
    offers = [WeightOffer(("", 0), b"", node, gpu) for node, gpu in ("a4", "a5", "a7", "b0", "b1", "c0")]
    assert places_beside(offers, 2) == [SamplerPlace("a", ("4", "5")), SamplerPlace("b", ("0", "1"))]
    assert places_beside([each._replace(gpu=None) for each in offers], 2) == list(map(SamplerPlace, "abc"))


@pytest.mark.slow
def test_plan_gives_the_samplers_their_devices_or_what_the_ranks_leave_of_theirs(grpo):
    recipe = grpo(model={"preset": "llama3-8b"}, lora={"rank": 16}, data__seq_len=1024, batch={"global_size": 16})
    apart = plan(recipe.override({"sampler.replicas": 2}), "H100", 1, 8, None)
    assert (apart["hardware"]["per_node"], apart["samplers"]["shared"]) == (6, False)
    assert apart["samplers"]["weight_bytes"] == pytest.approx(2 * 8.07e9, rel=0.01)
    assert apart["samplers"]["rollouts_at_once"] == apart["samplers"]["cache_bytes"] // (1024 * 2 * 32 * 8 * 128 * 2)
    assert "Samplers: 2, each on 1" in layouts(apart, 3)
    one_card = plan(recipe, "H100", 1, 1, None)["samplers"]
    assert one_card["shared"] and 0 < one_card["cache_bytes"] < apart["samplers"]["cache_bytes"] - 14e9
    assert "It does not fit" in layouts(plan(recipe, "L4", 1, 1, None), 3)
