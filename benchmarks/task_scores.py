"""SmolLM2-135M's choices at TP2 x DP2 beside lm-evaluation-harness's, with its own task definitions, on the same files.

    pip install lm_eval
    python -m benchmarks.task_scores

The questions of `recipes/data/short-answers.jsonl` are written as records of each known benchmark. The wrong choices
are the answers to the questions that are worded most alike. It fails unless every item gets the same choice.
"""

import difflib
import json
import random
import sys
import tempfile
from pathlib import Path

import lm_eval
import numpy as np
from lm_eval.tasks import TaskManager

from packtrain.recipe.paths import shipped_folder
from packtrain.tools.eval import evaluate

MODEL = "HuggingFaceTB/SmolLM2-135M"
DEFINITIONS = {
    "arc": "arc/arc_easy.yaml",
    "mmlu": "mmlu/default/mmlu_global_facts.yaml",
    "hellaswag": "hellaswag/hellaswag.yaml",
    "boolq": "super_glue/boolq/default.yaml",
    "piqa": "piqa/piqa.yaml",
    "winogrande": "winogrande/default.yaml",
    "openbookqa": "openbookqa/openbookqa.yaml",
    "commonsense_qa": "commonsense_qa/default.yaml",
}


def records():
    """Each question in each benchmark's form."""
    pairs = [json.loads(line) for line in (shipped_folder() / "data/short-answers.jsonl").read_text().splitlines()]
    answers, draw = {each["prompt"]: each["chosen"] for each in pairs}, random.Random(0)
    for question, right in answers.items():
        alike = difflib.get_close_matches(question, answers, len(answers), 0)
        choices = draw.sample(list(dict.fromkeys([right, *map(answers.get, alike)]))[:4], 4)
        index, labelled = choices.index(right), {"text": choices, "label": list("ABCD")}
        story = {"activity_label": "Quiz", "ctx_a": f"[header] A quiz [title] {question}", "ctx_b": "the answer is"}
        two, side = [right, choices[index - 1]][:: -1 if index % 2 else 1], index % 2
        five = {"text": [*choices, "None of these."], "label": list("ABCDE")}
        yield {
            "arc": {"question": question, "choices": labelled, "answerKey": "ABCD"[index]},
            "mmlu": {"question": question, "subject": "global_facts", "choices": choices, "answer": index},
            "hellaswag": story | {"endings": choices, "label": str(index)},
            "boolq": {"passage": f"{question} {right}", "question": f"is it {two[1]}", "label": side},
            "piqa": {"goal": question, "sol1": two[0], "sol2": two[1], "label": side},
            "winogrande": {
                "sentence": f"_ That answers: {question}",
                "option1": two[0],
                "option2": two[1],
                "answer": str(side + 1),
            },
            "openbookqa": {"question_stem": question, "choices": labelled, "answerKey": "ABCD"[index]},
            "commonsense_qa": {
                "question": question,
                "question_concept": "quiz",
                "choices": five,
                "answerKey": "ABCD"[index],
            },
        }


def write_task(folder, name, items):
    """Write the items, and a definition that has the harness read its own task from them. Returns their file."""
    (path := folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, items)))
    local = {
        "task": f"local_{name}",
        "include": str(Path(lm_eval.tasks.__file__).parent / DEFINITIONS[name]),
        "tag": [],
    }
    local |= {"dataset_path": "json", "dataset_name": None, "dataset_kwargs": {"data_files": {"test": str(path)}}}
    local |= dict.fromkeys(("training_split", "validation_split", "fewshot_split", "test_split"), "test")
    path.with_suffix(".yaml").write_text(json.dumps(local))
    return path


def harness_scores(folder, names, batch_size):
    return lm_eval.simple_evaluate(
        "hf",
        {"pretrained": MODEL, "dtype": "float32"},
        [f"local_{name}" for name in names],
        batch_size=batch_size,
        device="cpu",
        bootstrap_iters=0,
        task_manager=TaskManager(include_path=folder, include_defaults=False),
    )


def chosen_by_the_harness(scores, name):
    samples = sorted(scores["samples"][f"local_{name}"], key=lambda each: each["doc_id"])
    return [int(np.argmax([float(score) for score, _ in each["filtered_resps"]])) for each in samples]


def main():
    with tempfile.TemporaryDirectory() as scratch:
        paths = [write_task(Path(scratch), name, [each[name] for each in records()]) for name in DEFINITIONS]
        tasks = json.dumps([{"path": str(path)} for path in paths])
        layout = "parallel.tensor=2", "parallel.data=2", "train.precision=fp32", "data.seq_len=512"
        ours = evaluate(MODEL, None, [f"evaluation.tasks={tasks}", *layout])["tasks"]
        theirs = harness_scores(scratch, DEFINITIONS, 8)
    differing = 0
    for name, scores in ours.items():
        chosen = chosen_by_the_harness(theirs, name)
        differing += (different := sum(a != b for a, b in zip(scores["chosen"], chosen, strict=True)))
        results = theirs["results"][f"local_{name}"]
        print(
            f"{name}: {different} of {len(chosen)} choices differ; accuracy {scores['accuracy']:.4f} against "
            f"{results['acc,none']:.4f}, by length {scores['accuracy_norm']:.4f} against {results.get('acc_norm,none')}"
        )
    sys.exit(f"{differing} choices differ" if differing else 0)


if __name__ == "__main__":
    main()
