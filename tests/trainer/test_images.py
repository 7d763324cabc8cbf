"""Image-text models train on packed records as Transformers does in one process, a record at a time."""

import copy
import functools
import itertools
import json
import math

import pytest
import torch
import torch.nn.functional as F
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from torch.utils.flop_counter import FlopCounterMode

from packtrain import InputError, Recipe
from packtrain.cli.tools_text import layouts
from packtrain.metrics.log import Log
from packtrain.model.trained import trained_config
from packtrain.preparation.prepared_run import PreparedRun
from packtrain.tools.generate import generate_each
from packtrain.tools.plan.command import plan
from packtrain_models.from_transformers.processor import load_processor
from tests.support import reference
from tests.support.bare_trainer import BareTrainer
from tests.support.combinations.checks import _entry
from tests.support.combinations.on_images import image_draws
from tests.support.image_models import (
    IMAGE_MODELS,
    answer_losses,
    image_model,
    image_records,
    load_whole,
    processed,
    records_by_iteration,
    train_one_record_at_a_time,
)
from tests.support.parity import curve

slow, soak = pytest.mark.slow, pytest.mark.soak


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return functools.cache(lambda name: image_model(tmp_path_factory.mktemp(name), name))


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    return image_records(tmp_path_factory.mktemp("records"))


@pytest.fixture(scope="module")
def recipe(make_recipe, folder, records):
    def make(name, **more):
        settings = {"model": {"source": folder(name)}, "data": {"sources": [records], "seq_len": 211}}
        return make_recipe(**settings | {"batch__global_size": 3, "train__iterations": 2} | more)

    return make


def first_records(path, count=3):
    records = [json.loads(line) for line in path.read_text().splitlines()[:count]]
    return [(record["messages"], [path.parent / name for name in record["images"]]) for record in records]


@torch.no_grad()
def assert_same_answers(model, expected, folder, records):
    processor = load_processor(folder)
    for record in first_records(records):
        ours, theirs = (answer_losses(each, processor, *record) for each in (model, expected))
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


def _family(name, vision):
    is_quick = (name, vision) == ("idefics3", "all")
    is_in_ci = (vision == "all") != (name in ("mistral3", "qwen3_5", "qwen2_5_vl"))
    return pytest.param(name, vision, marks=[] if is_quick else slow if is_in_ci else soak)


@pytest.mark.parametrize(("name", "vision"), [_family(name, each) for name in IMAGE_MODELS for each in (None, "all")])
def test_a_family_trains_as_in_transformers_and_exports(bare, recipe, folder, records, name, vision, tmp_path):
    result, run = bare.run(recipe(name, model__vision=vision, parallel={"data": 2, "zero": 3 if vision else 1}))
    assert result.prepared.recipe.model.vision == (vision or "frozen")
    expected = load_whole(folder(name), vision)
    theirs = train_one_record_at_a_time(expected, folder(name), result, records)
    print(name, vision, max(abs(a / b - 1) for a, b in zip(curve(result), theirs, strict=True)))
    assert curve(result) == pytest.approx(theirs, rel=1e-4)
    out = run.export(tmp_path / "out")
    assert_same_answers(load_whole(out), expected, out, records)
    assert load_file(out / "model.safetensors").keys() == load_file(folder(name) / "model.safetensors").keys()


@pytest.mark.parametrize(
    ("name", "vision", "settings"),
    [
        pytest.param("gemma3", "frozen", {"parallel": {"tensor": 2, "pipeline": 2}}, marks=slow),
        pytest.param("gemma3", "all", {"parallel": {"tensor": 2, "sequence": True, "zero": 0}}, marks=slow),
        pytest.param("llava", "projector", {"parallel": {"pipeline": 2}, "model__freeze": "model.layers"}, marks=soak),
        pytest.param(
            "mistral3", "all", {"parallel": {"context": 2, "zero": 2}, "memory__recompute": "full"}, marks=slow
        ),
        pytest.param(
            "qwen3_vl", "all", {"parallel": {"context": 2, "zero": 3}, "memory__recompute": "full"}, marks=soak
        ),
    ],
)
def test_a_layout_changes_nothing(bare, recipe, folder, records, name, vision, settings):
    result = bare.train(recipe(name, model__vision=vision, **settings))
    expected = load_whole(folder(name), vision)
    if "model__freeze" in settings:
        expected.model.language_model.layers.requires_grad_(False)
    assert curve(result) == pytest.approx(train_one_record_at_a_time(expected, folder(name), result, records), rel=1e-4)


@pytest.mark.parametrize("name", [pytest.param("idefics3", marks=slow), pytest.param("qwen3_vl", marks=soak)])
def test_lora_in_the_tower_goes_in_and_out_of_pefts_format(bare, recipe, folder, records, name, tmp_path):
    projector = (
        ["connector"] if name == "idefics3" else ["merger", "deepstack_merger_list.0", "deepstack_merger_list.1"]
    )
    targets = ["q_proj", "down_proj", "fc1" if name == "idefics3" else "qkv"]
    torch.manual_seed(0)
    settings = LoraConfig(r=3, target_modules=targets, modules_to_save=projector, init_lora_weights=False)
    expected = get_peft_model(load_whole(folder(name)), settings)
    expected.save_pretrained(tmp_path / "start")
    with pytest.raises(InputError, match=r"model\.vision=frozen leaves alone; set it to all"):
        trained_config(recipe(name, model__vision="frozen", lora={"source": tmp_path / "start"}))
    result, run = bare.run(recipe(name, model__vision="all", lora={"source": tmp_path / "start"}))
    assert curve(result) == pytest.approx(train_one_record_at_a_time(expected, folder(name), result, records), rel=1e-4)
    adapted = PeftModel.from_pretrained(load_whole(folder(name)), run.export(tmp_path / "adapter", adapter=True))
    assert_same_answers(adapted, expected, folder(name), records)
    assert_same_answers(load_whole(run.export(tmp_path / "merged")), expected, folder(name), records)


@pytest.mark.parametrize("name", [pytest.param("gemma3", marks=slow), pytest.param("qwen3_vl", marks=soak)])
def test_dpo_computes_a_pairs_image_once(bare, recipe, folder, name, tmp_path):
    pairs = image_records(tmp_path, pairs=True)
    data = {"sources": [pairs], "seq_len": 331}
    result = bare.train(recipe(name, model__vision="all", objective={"kind": "dpo", "beta": 0.3}, data=data))
    assert all(record["computed_tokens"] < 0.8 * record["tokens"] for record in result.records)
    model, processor, optim = load_whole(folder(name)), load_processor(folder(name)), result.prepared.recipe.optim
    initial, adam = copy.deepcopy(model).requires_grad_(False), reference.adamw(list(model.parameters()), optim)

    def margin(model, pair, paths):
        sides = (answer_losses(model, processor, pair["prompt"] + pair[side], paths) for side in ("chosen", "rejected"))
        return -next(sides).sum() + next(sides).sum()

    for record, batch in zip(result.records, records_by_iteration(result, pairs), strict=True):
        loss = -F.logsigmoid(
            0.3 * torch.stack([margin(model, *each) - margin(initial, *each) for each in batch])
        ).mean()
        loss.backward()
        expected = [loss.item(), reference.step(adam, optim, record["lr"])]
        assert [record["loss"], record["grad_norm"]] == pytest.approx(expected, rel=1e-4)


@slow
def test_a_task_scores_each_question_with_its_own_images(bare, recipe, folder, records, tmp_path):
    asked = [(messages[:1], paths) for messages, paths in first_records(records, 6)]
    items = [{"prompt": turns[0]["content"], "images": list(map(str, paths)), "answer": "71"} for turns, paths in asked]
    (tmp_path / "task.jsonl").write_text("\n".join(map(json.dumps, items)))
    tasks = [{"name": "see", "path": tmp_path / "task.jsonl", "chat": True}]
    result, run = bare.run(recipe("gemma3", evaluation={"tasks": tasks}, train__validate_every=2))
    out = run.export(tmp_path / "out")
    model, processor, answer = load_whole(out), load_processor(out), {"role": "assistant", "content": "71"}
    losses = [answer_losses(model, processor, [*turns, answer], paths)[:-1] for turns, paths in asked]
    assert result.records[-1]["tasks"]["see"]["answer_loss"] == pytest.approx(torch.cat(losses).mean().item(), rel=1e-4)

    turns, paths = asked[2]
    inputs, start = processed(processor, [*turns, answer], paths)
    prompt = {name: values if "pixel" in name else values[:, :start] for name, values in inputs.items()}
    expected = processor.decode(model.generate(**prompt, max_new_tokens=5)[0, start:], skip_special_tokens=True)
    assert list(generate_each(str(out), [turns[0]["content"]], 5, 0, 0, False, list(map(str, paths)))) == [expected]


@slow
def test_a_trainer_takes_paths_bytes_and_pillow_images(bare, recipe, folder, records):
    from PIL import Image

    given = first_records(records, 4)
    forms = str, lambda path: path.read_bytes(), Image.open, str
    rows = [
        {"messages": turns, "images": list(map(form, paths))}
        for (turns, paths), form in zip(given, forms[::-1], strict=True)
    ]
    model, processor = load_whole(folder("idefics3")), load_processor(folder("idefics3"))
    expected = torch.cat([answer_losses(model, processor, *each) for each in given]).mean().item()
    settings = {"model__vision": "frozen", "data": {"seq_len": 211}, "parallel": {"data": 2, "zero": 2}}
    with BareTrainer(bare, recipe("idefics3", **settings)) as trainer:
        assert trainer.step(rows)["loss"] == pytest.approx(expected, rel=1e-4)
        with pytest.raises(InputError, match=r"row 0: the image .*gone\.png' is missing"):
            trainer.step([rows[0] | {"images": ["gone.png"]}])


@pytest.mark.parametrize("number", [pytest.param(number, marks=slow if number < 2 else soak) for number in range(12)])
def test_a_draw_of_the_generator_trains_as_in_transformers(bare, recipe, folder, records, number):
    name, vision, work, settings = next(itertools.islice(image_draws(), number, None))
    drawn = recipe(name, model__vision=vision, **settings)
    result = bare.train(drawn, entry=_entry(work, drawn))
    expected = train_one_record_at_a_time(load_whole(folder(name), vision), folder(name), result, records)
    assert curve(result) == pytest.approx(expected, rel=1e-4), (name, vision, work, settings)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"parallel": {"context": 2}}, "parallel.context is 2, but this model's image tokens see later ones"),
        ({"objective": {"kind": "distill", "teacher": "org/model"}}, "objective.teacher is not implemented for images"),
        ({"model": {"preset": "tiny", "vision": "all"}}, "model.source is no image-text model"),
        ({"model__processor": {"image_seq_length": 5}}, "model_type gemma3 cannot be given images: no shrunk copy"),
    ],
)
def test_what_does_not_work_with_images_is_refused_by_name(recipe, settings, message):
    with pytest.raises(InputError, match=message):
        PreparedRun.prepare(recipe("gemma3", **settings), Log(quiet=True))


@slow
def test_the_towers_flops_are_those_that_torch_counts_and_plan_and_its_trace_count_it(recipe, folder, records):
    config = trained_config(recipe("gemma3", model__vision="frozen"))
    model = load_whole(folder("gemma3"))
    model.set_attn_implementation("eager")
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        rows = len(model.model.get_image_features(torch.zeros(1, 3, 24, 24)).pooler_output[0])
    patches = 2 * 36 * model.model.vision_tower.embeddings.patch_embedding.weight.numel()  # which the count leaves out
    assert rows * config.image_token_flops == pytest.approx(counter.get_total_flops() - patches, rel=0.01)

    both = (
        recipe("gemma3", model__vision=each, train__device="auto", parallel={"data": 2, "zero": 3})
        for each in ("all", "none")
    )
    with_tower, without = (plan(each, "H100", 1, 2, None, trace=True) for each in both)
    assert "The vision tower and the projector have" in layouts(with_tower, 1)
    assert with_tower["trace"]["problems"] == []
    assert all(with_tower["trace"][key] > without["trace"][key] for key in ("peak_bytes", "estimated_bytes"))


@pytest.mark.parametrize(("name", "kind"), [("smolvlm-lora", "idefics3"), ("qwen3-vl-8b-lora", "qwen3_vl")])
@slow
def test_a_shipped_recipe_runs_with_its_model_shrunk(bare, folder, name, kind, tmp_path):
    vision = Recipe.load(name).model.vision
    small = {"model": {"source": folder(kind), "vision": vision}, "data.seq_len": 211, "batch.global_size": 2}
    result = bare.train(Recipe.load(name, small | {"train.iterations": 2, "run.dir": tmp_path}))
    assert result["loss"] == pytest.approx([math.log(331)] * 2, rel=0.05)
