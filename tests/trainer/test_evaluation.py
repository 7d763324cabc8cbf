"""Task scores and answers to prompts on the training ranks, against Transformers in one process."""

import functools
import json
import random

import pytest
import torch

from packtrain import RunError
from packtrain.checkpoint.references import Reference
from packtrain.checkpoint.state import Progress
from packtrain.node.launch import TRAIN
from packtrain.recipe.cadence import Cadence
from packtrain.recipe.running import Checkpoint
from packtrain.tools.eval import evaluate
from packtrain.trainer.saving.policy import is_due
from packtrain.trainer.step.progress import validated
from tests.support import reference
from tests.support.exact_runs import EXACT, bits
from tests.support.sampling import plain_greedy
from tests.support.tiny_models import MODELS

PROMPTS = ["pack", "a much longer prompt than the others are", "größe?"]
TILES = "tests.support.entries:in_small_pieces"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    def make(name):
        return reference.make_model(tmp_path_factory.mktemp(name), MODELS[name] | {"initializer_range": 0.3})

    return functools.cache(make)


def greedy(model, text, count):
    ids = torch.tensor([list(text.encode())])
    found = model.generate(ids, max_new_tokens=count, do_sample=False, eos_token_id=256, pad_token_id=256)
    return found[0, ids.shape[1] :].tolist()


@pytest.fixture(scope="module")
def items():
    draw = random.Random(0)

    def words(most):
        return " ".join(draw.choices(["pack", "train", "a", "größe", "b"], k=draw.randint(1, most)))

    def choices(n):
        return ["A", "B", "C"] if n % 3 == 0 else [f"{words(3)}{each}" for each in range(draw.randint(2, 5))]

    return [{"prompt": words(9), "choices": choices(n), "answer": n % 2} for n in range(13)]


@pytest.fixture(scope="module")
def task(items, tmp_path_factory):
    path = tmp_path_factory.mktemp("task") / "facts.jsonl"
    path.write_text("".join(json.dumps(each) + "\n" for each in items))
    return path


@pytest.fixture(scope="module")
def recipe(make_recipe, folder, task):
    def make(name, **more):
        usual = {"model": {"source": folder(name), "tokenizer": "bytes"}, "train__iterations": 1}
        return make_recipe(**usual | {"evaluation": {"tasks": task, "prompts": PROMPTS, "max_tokens": 6}} | more)

    return make


@torch.no_grad()
def plain_scores(model, items):
    chosen, by_length, loss, tokens = [], [], 0, 0
    for item in items:
        sums = []
        for choice in item["choices"]:
            ids, count = torch.tensor(list(f"{item['prompt']} {choice}".encode())), len(choice.encode()) + 1
            log_probs = model(ids[None, :-1]).logits[0, -count:].log_softmax(1)
            sums.append(log_probs.gather(1, ids[-count:, None]).sum())
        chosen.append(int(torch.stack(sums).argmax()))
        by_length.append(int((torch.stack(sums) / torch.tensor(list(map(len, item["choices"])))).argmax()))
        loss -= sums[item["answer"]].item()
        tokens += len(item["choices"][item["answer"]].encode()) + 1
    accuracy, norm = (
        sum(n == it["answer"] for n, it in zip(each, items, strict=True)) / 13 for each in (chosen, by_length)
    )
    return {"accuracy": accuracy, "accuracy_norm": norm, "answer_loss": loss / tokens, "items": 13}, chosen


slow, soak = pytest.mark.slow, pytest.mark.soak


@pytest.mark.parametrize(
    ("name", "parallel", "entry"),
    [
        ("llama", {"tensor": 2, "data": 2, "zero": 3, "sequence": True}, TRAIN),
        ("smollm2", {"pipeline": 2}, TRAIN),
        pytest.param("qwen3_moe", {"data": 2, "expert": 2, "context": 2}, TILES, marks=slow),
        pytest.param("gemma2", {"data": 3, "zero": 3}, TILES, marks=soak),
        pytest.param("phi3", {"tensor": 3, "pipeline": 2}, TILES, marks=soak),
        pytest.param("gpt_oss", {"data": 2, "expert": 2, "zero": 2}, TRAIN, marks=soak),
    ],
)
def test_scores_and_greedy_answers_are_those_of_transformers(bare, recipe, items, name, parallel, entry, tmp_path):
    result, run = bare.run(recipe(name, parallel=parallel, memory__recompute="full"), entry=entry)
    model, (record,) = reference.load(run.export(tmp_path / "out")), result.records
    assert record["tasks"] == {"facts": pytest.approx(plain_scores(model, items)[0], rel=1e-4)}
    model.config.use_cache = model.generation_config.use_cache = name != "phi3"  # its cache outlasts a change of RoPE
    assert [each["token_ids"] for each in record["completions"]] == [greedy(model, text, 6) for text in PROMPTS]
    assert [each["prompt"] for each in record["completions"]] == PROMPTS


def test_eval_gives_each_items_choice_and_scores_fixed_answers_token_by_token(folder, items, task, tmp_path):
    model = reference.load(folder("llama"))
    fixed = []
    for prompt in (f"question {n}\n" for n in range(60)):
        ids = greedy(model, prompt[:-1], 3)
        if all(32 < each < 127 for each in ids[1:]) and ids[0] < 127:
            fixed.append({"prompt": prompt[:-1], "answer": bytes(ids).decode()})
    fixed = [{"prompt": [{"role": "user", "content": each["prompt"]}], "answer": each["answer"]} for each in fixed]
    right = fixed[0]
    wrong = right | {"answer": right["answer"][:-1] + "\t"}
    (tmp_path / "fixed.json").write_text(json.dumps([right, wrong, *fixed[1:]]))
    overrides = [f"evaluation.tasks=[{task}, {tmp_path / 'fixed.json'}]", "model.tokenizer=bytes", "parallel.tensor=2"]
    found = evaluate(str(folder("llama")), None, [*overrides, "data.chat_template='{{ messages[0].content }}'"])[
        "tasks"
    ]
    assert found["facts"]["chosen"] == plain_scores(model, items)[1]
    assert found["fixed"]["chosen"] == [True, False, *[True] * len(fixed[1:])]
    assert found["fixed"]["accuracy"] == len(fixed) / (len(fixed) + 1)


@pytest.mark.parametrize(
    "settings",
    [
        {"moe": {"balance": "global"}, "parallel": {"data": 2, "expert": 2}},
        pytest.param({"train__exact": False, "parallel": {"data": 2, "zero": 3}}, marks=slow),
    ],
)
def test_evaluation_changes_no_bit_of_training(bare, recipe, settings):
    settings = EXACT | {"train__iterations": 3, "train__validate_every": 1} | settings
    with_it, without = (bare.train(recipe("mixtral", **settings | more)) for more in ({}, {"evaluation": {}}))
    assert all("tasks" in record for record in with_it.records)
    assert bits(with_it) == bits(without)
    torch.testing.assert_close(with_it.weights, without.weights, rtol=0, atol=0)


def test_the_best_checkpoint_follows_a_task(bare, recipe):
    settings = {"train__iterations": 6, "train__validate_every": 1, "optim__lr": 0.03, "evaluation__prompts": []}
    result, run = bare.run(recipe("llama", checkpoint={"keep_best": 1, "best_by": "facts.accuracy_norm"}, **settings))
    accuracies = [each["facts"]["accuracy_norm"] for each in result["tasks"]]
    assert len(set(accuracies)) > 1
    assert Reference.of(f"{run.dir}@best").open().iteration == accuracies.index(max(accuracies)) + 1
    assert evaluate(f"{run.dir}@best", None)["tasks"]["facts"]["accuracy_norm"] == max(accuracies)


def test_another_criterion_forgets_the_best_so_far():
    by_loss, by_task = Checkpoint(keep_best=1), Checkpoint(keep_best=1, best_by="facts")
    tasks = {"facts": {"accuracy": 0.25, "accuracy_norm": 0.5}}
    first = validated(Progress(1), 0.1, tasks, by_loss)
    assert not is_due(validated(first, 0.2, tasks, by_loss), 0, by_loss, Cadence())
    assert is_due(changed := validated(first, 0.2, tasks, by_task), 0, by_task, Cadence())
    assert Progress.from_json(json.loads(json.dumps(vars(changed)))) == changed


SCORE = """
def share_of_the_expected(record, text):
    return record["weight"] * (text == record["expected"]) / record.get("divisor", 1)
"""


def generated_task(model, tmp_path, **more):
    """Return a task whose score shows whether each answer is the model's, with the mean that it must come to."""
    (tmp_path / "task_scores.py").write_text(SCORE)
    records = []
    for number, prompt in enumerate([*PROMPTS, "b", "train a"]):
        rendered = [*b"system: Be brief.", 256, *b"user: ", *prompt.encode(), 256, *b"assistant: "]
        answer = bytes(each for each in plain_greedy(model, rendered, 7) if each < 256).decode(errors="replace")
        records.append({"system": "Be brief.", "question": prompt, "expected": answer, "weight": 2.0**-number, **more})
    (path := tmp_path / "asked.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))
    task = {"path": str(path), "score": "task_scores:share_of_the_expected", "code_path": str(tmp_path)}
    return task | {"max_tokens": 7, "chat": True}, sum(each["weight"] for each in records) / len(records)


@pytest.mark.parametrize(
    ("settings", "entry"),
    [
        ({"parallel": {"data": 2, "zero": 3}}, TRAIN),
        pytest.param({"parallel": {"tensor": 2}}, "tests.support.entries:without_room_for_a_sampler", marks=slow),
        pytest.param({"parallel": {"pipeline": 2}, "lora": {"rank": 3}}, TRAIN, marks=soak),
    ],
)
def test_a_task_with_a_score_grades_the_answers_of_transformers(bare, recipe, folder, tmp_path, settings, entry):
    task, expected = generated_task(reference.load(folder("llama")), tmp_path)
    section = {"tasks": [task], "prompts": PROMPTS, "max_tokens": 6}
    result = bare.train(recipe("llama", evaluation=section, optim__lr=0, **settings), entry=entry)
    ((scores,),) = (each.values() for each in result["tasks"])
    assert (scores["accuracy"], scores["items"]) == (pytest.approx(expected), 5)
    model = reference.load(folder("llama"))
    assert [each["token_ids"] for each in result["completions"][0]] == [greedy(model, each, 6) for each in PROMPTS]


@slow
def test_eval_generates_too_and_names_the_record_on_which_the_score_fails(folder, tmp_path):
    task, expected = generated_task(reference.load(folder("llama")), tmp_path)
    settings = ["model.tokenizer=bytes", f"evaluation.tasks={json.dumps([task])}"]
    scores = evaluate(str(folder("llama")), None, settings)["tasks"]["asked"]
    assert (scores["accuracy"], scores["scores"][1], len(scores["answers"])) == (pytest.approx(expected), 0.5, 5)
    generated_task(reference.load(folder("llama")), tmp_path, divisor=0)
    with pytest.raises(RunError, match=r"(?s)share_of_the_expected failed on .*asked.jsonl, line 1, .*ZeroDivision"):
        evaluate(str(folder("llama")), None, settings)
